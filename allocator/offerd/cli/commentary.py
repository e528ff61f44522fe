"""Tells the user how a job is going: its progress, why it waits, and how it ended."""

from __future__ import annotations

import re
import time
from typing import TYPE_CHECKING

from offerd.cli.explanation import explain_briefly
from offerd.cli.screen import Screen
from offerd.cli.sizing import memory_advice, sizing_advice
from offerd.cli.text import duration, plural
from offerd.core.rules import MAX_GANG
from offerd.core.status import Reason
from offerd.errors import OfferdError

if TYPE_CHECKING:
    from offerd.client.blocking import Client
    from offerd.views import Explanation, Progress

FIRST_EXPLAIN_SECONDS = 1.0
LONGEST_EXPLAIN_SECONDS = 5.0
BAR_SECONDS = 0.1
BAR_CELLS = 20
LINE_SECONDS = 5.0  # Without a terminal: the least time between two lines of progress,
LINE_STEPS = 20  # and the most lines in all.
ATTEMPT_SECONDS = 1.0  # The least time between two looks for retries and evictions,
ATTEMPT_TASKS = 100  # and the largest job in which each is told.
STOPPED_BY_OFFERD = (Reason.TIME_LIMIT, Reason.GANG_FAILED, Reason.DEPENDENCY_FAILED)

_FIGURE = re.compile(r"[\d.,]+( [MG]iB)?")


class Commentary:
    def __init__(self, client: Client, screen: Screen) -> None:
        self._client = client
        self._screen = screen
        self._started_at = self._shown_at = time.monotonic()
        self._shown_step = 0
        self._pending: int | None = None
        self._explain_seconds = FIRST_EXPLAIN_SECONDS
        self._explain_at = 0.0
        self._reason: object = None
        self._examined: Progress | None = None
        self._examine_at = self._started_at + ATTEMPT_SECONDS
        self._told_attempts: dict[str, int] = {}

    def update(self, progress: Progress) -> None:
        """Call this on any news, and now and then without."""
        now = time.monotonic()
        if progress is not self._examined and now >= self._examine_at:
            self._examined, self._examine_at = progress, now + ATTEMPT_SECONDS
            self._tell_of_attempts(progress)
        if progress.pending != self._pending:  # The queue moves, so nothing is stuck yet.
            if self._reason and progress.total == 1 and progress.running:
                self._screen.say(f"{progress.id} starts, after {self._elapsed()}")
            self._pending = progress.pending
            self._explain_at = now + self._explain_seconds
        elif progress.pending and now >= self._explain_at:
            self._explain(progress)
            self._explain_seconds = min(2 * self._explain_seconds, LONGEST_EXPLAIN_SECONDS)
            self._explain_at = now + self._explain_seconds
        if progress.total > 1:
            self._show(progress, now)

    def conclude(self, progress: Progress, output_was_read: bool) -> None:
        self._tell_of_attempts(progress)
        self._tell_of_outcome(progress, output_was_read)
        failure = progress.first_failure
        if failure and failure.reason == Reason.OUT_OF_MEMORY:
            self._screen.say(f"{progress.id} ran out of memory: {memory_advice(progress)}")
        elif self._screen.is_watched and (advice := sizing_advice(progress)):
            self._screen.say(advice)

    def _tell_of_attempts(self, progress: Progress) -> None:
        if progress.total > ATTEMPT_TASKS:
            return
        try:
            tasks = self._client.tasks(progress.id).tasks
        except OfferdError:
            return  # The watch will report it.
        for task in tasks:
            for run in task.earlier:
                if run.number > self._told_attempts.get(task.id, 0):
                    self._told_attempts[task.id] = run.number
                    cause = run.status.message or run.status.reason or run.status.state
                    self._screen.say(
                        f"{task.id} on {run.agent}: {cause}; "
                        f"it runs again, as attempt {run.number + 1}"
                    )

    def _tell_of_outcome(self, progress: Progress, output_was_read: bool) -> None:
        failure = progress.first_failure
        # An exit code is the task's own word, and the agent puts a failed start in its stderr.
        self_evident = (Reason.EXITED, Reason.START_FAILED) if output_was_read else (Reason.EXITED,)
        if progress.total > 1:
            self._screen.say(f"{progress.id}: {_counts(progress)}, in {self._elapsed()}")
            if failure and progress.failed + progress.lost:
                more = f"`offerd ps {progress.id}` lists them all"
                self._screen.say(f"the first failure: {failure.message}; {more}")
            if progress.killed:
                self._tell_of_stops(progress)
        elif failure and failure.reason in STOPPED_BY_OFFERD:
            self._screen.say(f"{progress.id} was killed: {failure.message}")
        elif progress.killed:
            self._screen.say(f"{progress.id} was killed")
        elif failure and failure.reason not in self_evident:
            verb = "was lost" if progress.lost else "failed"
            self._screen.say(f"{progress.id} {verb}: {failure.message}")

    def _tell_of_stops(self, progress: Progress) -> None:
        """Name the tasks that nobody asked to kill, once for each cause."""
        try:
            tasks = self._client.tasks(progress.id, limit=MAX_GANG).tasks
        except OfferdError:
            return  # The outcome is known, and matters more than its causes.
        for reason in STOPPED_BY_OFFERD:
            if stopped := [task for task in tasks if task.reason == reason]:
                others = " and others" if stopped[1:] else ""
                self._screen.say(f"{stopped[0].id}{others}: {stopped[0].message}")

    def _explain(self, progress: Progress) -> None:
        if why := held_back(self._client, progress.id):
            self._tell_of_wait(progress, _FIGURE.sub("", why), why)
            return
        try:
            explanation = self._client.explain(progress.id)
        except OfferdError:
            return  # The job or the master is gone, which the watch will report.
        if explanation.pending and not explanation.fits:
            self._tell_of_wait(progress, _gist(explanation), explain_briefly(explanation))

    def _tell_of_wait(self, progress: Progress, gist: object, why: str) -> None:
        if gist != self._reason:
            self._reason = gist
            waiting = f"has {plural(progress.pending, 'task')}" if progress.total > 1 else "is"
            self._screen.say(f"{progress.id} {waiting} waiting: {why}")

    def _show(self, progress: Progress, now: float) -> None:
        tally = f"{progress.ended:,}/{progress.total:,}"
        step = LINE_STEPS * progress.ended // progress.total
        if self._screen.has_bar:
            if now >= self._shown_at + BAR_SECONDS:
                bar = ("#" * (BAR_CELLS * progress.ended // progress.total)).ljust(BAR_CELLS, ".")
                self._screen.draw_bar(f"[{bar}] {tally} {self._elapsed()}  {_counts(progress)}")
                self._shown_at = now
        elif step > self._shown_step and now >= self._shown_at + LINE_SECONDS and not progress.done:
            self._screen.say(f"{progress.id}: {tally} ended ({_counts(progress)})")
            self._shown_at, self._shown_step = now, step

    def _elapsed(self) -> str:
        return duration(time.monotonic() - self._started_at)


def held_back(client: Client, id: str) -> str:
    """Why the job of this id, or of this task, asks for no room. Empty if it does ask."""
    try:
        return client.jobs(id.partition(".")[0]).jobs[0].held_back
    except OfferdError:
        return ""  # It is a framework's task; or it is gone, which other calls will report.


def _gist(explanation: Explanation) -> tuple[str, frozenset[str]]:
    """The reason without its figures, which change with every load report."""
    messages = [f"{r.predicate} {d.message}" for r in explanation.rejections for d in r.details]
    messages += [bound.message for bound in explanation.bounds]
    return "agents" if explanation.agents else "none", frozenset(
        _FIGURE.sub("", m) for m in messages
    )


def _counts(progress: Progress) -> str:
    states = ("finished", "failed", "killed", "lost", "running", "pending")
    counts = {state: getattr(progress, state) for state in states}
    return ", ".join(f"{count:,} {state}" for state, count in counts.items() if count)
