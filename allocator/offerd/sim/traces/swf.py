"""The Standard Workload Format of the Parallel Workloads Archive: a parallel job a line."""

import re
from collections import Counter
from pathlib import Path

from offerd.core.books.records import AgentInfo, FrameworkInfo
from offerd.core.resources import parse_resources
from offerd.core.rules import MAX_GANG, Rules
from offerd.core.settings import Settings
from offerd.errors import Invalid
from offerd.sim.replay import Trace
from offerd.sim.traces.rows import Row, number, open_text, whole_number
from offerd.sim.workload import MAX_AGENTS, MAX_FRAMEWORKS, Batch, Workload

MAX_JOBS = 1_000_000

_FIELDS = (
    *("job number", "submit time", "wait time", "run time", "allocated processors", "CPU time"),
    *("used memory", "requested processors", "requested time", "requested memory", "status"),
    *("user", "group", "executable", "queue", "partition", "preceding job", "think time"),
)
_PROCESSOR = parse_resources("cpus:1")
_SIZE = re.compile(r"[;\s]*(?P<key>MaxProcs|MaxNodes)\s*:\s*(?P<value>\S+)", re.IGNORECASE)
_UNKNOWN = re.compile(r"-1(\.0*)?")
_PART_OF_A_JOB = (2, 3, 4)  # Statuses. Another line sums up the whole job.
_CANCELLED = 5
_LATEST_SECONDS = 1e10


def read_swf(log: Path, settings: Settings, processors: int | None = None) -> Trace:
    if processors is not None and not 1 <= processors <= MAX_AGENTS:
        raise Invalid(f"the processors must be from 1 to {MAX_AGENTS:,}, not {processors:,}")
    reader = _Reader()
    with open_text(log) as text:
        for line_number, line in enumerate(text, 1):
            try:
                reader.take_line(line.strip())
            except Invalid as error:
                raise Invalid(f"{log}, line {line_number}: {error}") from None
    if not reader.jobs:
        skipped = "".join(f"; skipped {n:,} {why}" for why, n in reader.skipped.items())
        raise Invalid(f"{log} has no job to replay{skipped}")
    return reader.trace(settings, processors)


class _Reader:
    def __init__(self) -> None:
        self.jobs: dict[int, Batch] = {}
        self.skipped: Counter[str] = Counter()
        self._sizes: dict[str, int] = {}  # What the header says of the machine.
        self._users: dict[int, str] = {}
        self._limits_raised = 0

    def take_line(self, line: str) -> None:
        if line.startswith(";"):
            if size := _SIZE.match(line):
                self._take_size(size["key"], size["value"])
        elif line:
            cells = line.partition(";")[0].split()
            if len(cells) != len(_FIELDS):
                raise Invalid(
                    f"a job has {len(_FIELDS)} fields with spaces between them, and this line has "
                    f"{len(cells)}; a comment starts with ';'"
                )
            self._take_job(dict(zip(_FIELDS, cells, strict=True)))

    def trace(self, settings: Settings, processors: int | None) -> Trace:
        """Job numbers settle every tie, so the order of the lines does not matter."""
        notes = []
        processors = processors or self._sizes.get("maxprocs") or self._sizes.get("maxnodes")
        if not processors:
            processors = max(job.count for job in self.jobs.values())
            notes.append(f"With no MaxProcs, the widest job sets the processors: {processors:,}")
        if self._limits_raised:
            notes.append(f"Jobs that get more time than they requested: {self._limits_raised:,}")
        agents = (f"p{index}" for index in range(1, processors + 1))
        users = (self._users[user] for user in sorted(self._users))
        workload = Workload(
            settings,
            agents=[AgentInfo(name, name, _PROCESSOR) for name in agents],
            frameworks=[FrameworkInfo(name, name, declares_requests=True) for name in users],
            batches=[self.jobs[job] for job in sorted(self.jobs)],
        )
        return Trace(workload, self.skipped, notes)

    def _take_size(self, key: str, value: str) -> None:
        if size := _count({key: value}, key, MAX_AGENTS):
            self._sizes[key.lower()] = size

    def _take_job(self, row: Row) -> None:
        job, status = whole_number(row, "job number"), _count(row, "status")
        submit_ms, run_ms = _time_ms(row, "submit time"), _time_ms(row, "run time")
        size = _count(row, "allocated processors") or _count(row, "requested processors")
        if status in _PART_OF_A_JOB:
            self.skipped["lines for a part of a job"] += 1
        elif status == _CANCELLED and not (run_ms and size):
            self.skipped["jobs cancelled before they ran"] += 1
        elif submit_ms is None or run_ms is None or not size:
            self.skipped["jobs with no submit time, run time or processors"] += 1
        elif size > MAX_GANG:
            self.skipped[f"jobs wider than a gang may be ({MAX_GANG:,})"] += 1
        elif job in self.jobs:
            raise Invalid(f"job {job} is listed twice")
        elif len(self.jobs) == MAX_JOBS:
            raise Invalid(f"the limit is {MAX_JOBS:,} jobs")
        else:
            requested_ms = _time_ms(row, "requested time") or run_ms
            self._limits_raised += requested_ms < run_ms
            rules = Rules(gang=size, time_limit_ms=max(requested_ms, run_ms, 1))
            self.jobs[job] = Batch(self._user(row), _PROCESSOR, size, submit_ms, run_ms, rules)

    def _user(self, row: Row) -> str:
        user = _count(row, "user")
        key, name = (-1, "unknown") if user is None else (user, f"user-{user}")
        name = self._users.setdefault(key, name)
        if len(self._users) > MAX_FRAMEWORKS:
            raise Invalid(f"the limit is {MAX_FRAMEWORKS:,} users")
        return name


def _count(row: Row, field: str, most: float = 1e12) -> int | None:
    return None if _UNKNOWN.fullmatch(row[field]) else whole_number(row, field, most)


def _time_ms(row: Row, field: str) -> int | None:
    if _UNKNOWN.fullmatch(row[field]):
        return None
    return round(number(row, field, _LATEST_SECONDS) * 1000)
