"""What must hold, checked against the store and against the processes that really run."""

from collections import Counter

from offerd.core.books.records import Job, Task
from offerd.core.resources import MILLI
from offerd.core.status import Reason, TaskState
from offerd.master.stores import codec
from tests.faults.master import CONFIG

CPUS = 4  # Of each host.


class Judge:
    def __init__(self, world):
        self.tasks, self.jobs = {}, {}  # As stored.
        self.runs = {}  # By launch id.
        self._world = world
        self._started_names = set()

    def stored(self, master, changes, silences):
        """`silences`: how long the master had not heard each host when it made these changes."""
        for key, value in changes.items():
            self._require(
                value or not key.startswith(("job/", "task/")), "lost record", f"{key} is deleted"
            )
            match value and codec.decode(key, value):
                case Job() as job:
                    self.jobs[job.id] = job
                case Task() as task:
                    self._task_stored(master, task, silences[task.agent_name])
        booked = Counter()
        for task in self.tasks.values():
            if not task.status.state.terminal:
                booked[task.agent_name] += task.resources.quantities["cpus"] / MILLI
        for name, cpus in booked.items():
            self._require(cpus <= CPUS, "overbooking", f"{cpus:g} cpus are booked on {name}")

    def started(self, run):
        task = self.tasks.get(run.id)
        if not self._require(task, "launch before its commit", run.id):
            return
        self._require(task.name not in self._started_names, "double launch", task.name)
        self._started_names.add(task.name)
        self.runs[run.id] = run
        self._check_not_a_ghost(task)
        self._require(
            run.host.name == task.agent_name, "misplaced launch", f"{task.name} on {run.host.name}"
        )
        running = [each for each in self.runs.values() if each.alive and each.host is run.host]
        cpus = sum(each.cpus for each in running)
        self._require(cpus <= CPUS, "overbooking", f"{cpus} cpus run on {run.host.name}")

    def killed(self, run):
        task = self.tasks[run.id]
        self._require(task.kill_requested or task.status.state.terminal, "needless kill", task.name)

    def job_acknowledged(self, job_id):
        self._require(job_id in self.jobs, "lost job", f"{job_id} is acknowledged, and not stored")

    def outcome_told(self, launch_id, status):
        task = self.tasks.get(launch_id)
        self._require(
            task and task.status == status, "lost outcome", f"{status.state} is told, not stored"
        )

    def unfinished(self, framework):
        """What has yet to happen."""
        waiting = [f"job {job.id}" for job in self.jobs.values() if job.ended_ms is None]
        waiting += [f"task {task.name}" for task in self.tasks.values() if not task.acknowledged]
        waiting += [f"process {run.id}" for run in self.runs.values() if run.alive]
        if len(framework.outcomes) < framework.TASKS:
            waiting.append("the framework's outcomes")
        return waiting

    def check_totals(self, framework):
        self._require(len(framework.outcomes) == framework.TASKS, "double launch", "of a request")
        for job in self.jobs.values():
            tasks = [task for task in self.tasks.values() if task.job_id == job.id]
            indexes = sorted(task.index for task in tasks)
            whole = indexes == list(range(job.count - job.cancelled))
            counted = Counter(task.status.state for task in tasks) == job.outcomes
            self._require(whole and counted, "lost outcome", f"job {job.id} does not add up")

    def _task_stored(self, master, task, silent_seconds):
        before, self.tasks[task.id] = self.tasks.get(task.id), task
        status = task.status
        if before and before.status == status:
            return
        once = " (at most once)" * task.at_most_once
        what = f"{task.name} ({task.id}){once} on {task.agent_name}"
        self._world.tell(f"{master} stores {what}: {status.state} {status.message}")
        self._require(not (before and before.status.state.terminal), "changed outcome", task.name)
        if status.state.terminal:
            self._world.seen[f"task {status.state}: {status.reason}"] += 1
            self._check_not_a_ghost(task)
            true = self._is_true(task, silent_ms=1000 * silent_seconds + 1)
            self._require(true, "lost outcome", f"{task.name}: {status}")

    def _check_not_a_ghost(self, task):
        run = self.runs.get(task.id)
        ghost = task.at_most_once and task.status.state.terminal and run and run.alive
        self._require(not ghost, "at-most-once task alive after its end", task.name)

    def _is_true(self, task, silent_ms):
        run, status = self.runs.get(task.id), task.status
        if status.state is TaskState.KILLED:
            return task.kill_requested and (run is None or run.killed or run.wiped)
        if status.state is not TaskState.LOST:
            return run and not run.alive and status.exit_code == run.exit_code
        if self._was_given_up(task):
            return silent_ms >= CONFIG.agent_timeout_ms
        if status.reason == Reason.LEASE_EXPIRED:
            outlasted = run is None or run.expired or silent_ms >= CONFIG.silence_ms
            return task.at_most_once and outlasted
        return run is None or run.wiped or run.expired

    @staticmethod
    def _was_given_up(task):
        return task.status.state is TaskState.LOST and " is gone: " in task.status.message

    def _require(self, holds, rule, details):
        if not holds:
            self._world.fail(rule, details)
        return holds
