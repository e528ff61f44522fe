"""The tasks whose outcome the user has yet to be handed, and their acknowledgements."""

import itertools
import secrets
from collections import OrderedDict
from collections.abc import Callable, Sequence

from offerd.client.backlog import Order
from offerd.client.events import Update
from offerd.client.inbox import Inbox
from offerd.client.link import Outbox
from offerd.client.tasks import Task
from offerd.core.names import check_name
from offerd.core.status import LIVE, TRANSITIONS, Reason, Status, TaskState
from offerd.errors import Invalid, OfferdError
from offerd.v1 import framework_pb2 as pb
from offerd.wire import decode_resources, decode_status, decode_usage

_ACKS_PER_CALL = 1_000  # Fewer than this wait for another call, or for the heartbeat.
_REMEMBERED_LAUNCHES = 20_000


class Ledger:
    def __init__(
        self,
        outbox: Outbox,
        inbox: Inbox,
        on_kill: Callable[[Task], None],
        requeue: Callable[[Order], bool],
        keep_outcomes: bool,
    ) -> None:
        self.tasks: dict[str, Task] = {}
        self.orders: dict[str, Order] = {}  # For the tasks of `launch`, which make no events.
        self.killing: set[str] = set()
        self._outbox = outbox
        self._inbox = inbox
        self._on_kill = on_kill
        self._requeue = requeue
        self._keep_outcomes = keep_outcomes
        self._acks: list[str] = []
        # A task id may have been used again, so a repeated outcome is known by its launch.
        self._acked_launches: OrderedDict[str, None] = OrderedDict()
        self._new_ids = map(f"{secrets.token_hex(4)}-{{}}".format, itertools.count())

    def free_ids(self, wanted: Sequence[str]) -> list[str]:
        """Check the ids that the user chose, and make up those that are empty."""
        chosen: set[str] = set()
        for task_id in filter(None, wanted):
            if check_name("task id", task_id) in self.tasks or task_id in chosen:
                raise Invalid(f"task id {task_id!r} is already in use")
            chosen.add(task_id)
        return [task_id or next(self._new_ids) for task_id in wanted]

    def add(self, task_id: str, state: TaskState) -> Task:
        task = self.tasks[task_id] = Task(task_id, self._on_kill, self.handed)
        task._move(Status(state))
        return task

    def update(self, message: pb.TaskUpdate, adopt: bool) -> Task | None:
        """Apply an update and return its task, unless that task is over and done with."""
        status = decode_status(message.status)
        task = self.tasks.get(message.task_id)
        if task is None and adopt:
            task = self.add(message.task_id, TaskState.PENDING)
        elif not task or self._is_repeat(task, message.launch_id):
            if status.state.terminal:
                self._acknowledge(message.task_id)  # The first acknowledgement was lost.
            return None
        if not task.launch_id:
            task.launch_id, task.agent = message.launch_id, message.agent
            task.hostname = message.hostname or task.hostname
            task.resources = decode_resources(message.resources)
            task.revocable = message.revocable
        if task.status.state is TaskState.PENDING or status.state in TRANSITIONS[task.status.state]:
            task.usage = decode_usage(message.usage) if status.state.terminal else None
            if not (status.reason == Reason.EVICTED and self._run_again(task)):
                self.move(task, status)
        return task

    def _run_again(self, task: Task) -> bool:
        order = self.orders.get(task.id)
        if not order or order.gang or task.id in self.killing or not self._requeue(order):
            return False
        self._settle(task)
        task.attempt += 1
        order.spec.command.env["OFFERD_ATTEMPT"] = str(task.attempt)
        task._unplace()
        task._move(Status(TaskState.PENDING))
        return True

    def move(self, task: Task, status: Status) -> None:
        task._move(status)
        if task.id not in self.orders:
            self._inbox.put(Update(task, status, task.usage))
        elif task.done and not (self._keep_outcomes and task.launch_id):
            self.handed(task)

    def handed(self, task: Task) -> None:
        """The user has the task's outcome, so the master may forget it."""
        if self.tasks.get(task.id) is not task:
            return
        del self.tasks[task.id]
        self.orders.pop(task.id, None)
        self.killing.discard(task.id)
        if task.launch_id:
            self._settle(task)

    def live(self) -> list[Task]:
        return [task for task in self.tasks.values() if task.status.state in LIVE]

    def abandon(self, error: OfferdError) -> None:
        for task in self.tasks.values():
            task._move(task.status, error)

    def restore(self) -> None:
        self._acks.clear()  # The master is about to repeat those outcomes.
        for task in self.live():
            if task.id in self.killing:
                self._outbox.send(pb.Call(kill=pb.KillTask(task_id=task.id)))

    def flush(self) -> list[pb.Call]:
        acks, self._acks = self._acks, []
        return [
            pb.Call(acknowledge=pb.Acknowledge(task_ids=acks[start : start + _ACKS_PER_CALL]))
            for start in range(0, len(acks), _ACKS_PER_CALL)
        ]

    def _is_repeat(self, task: Task, launch_id: str) -> bool:
        return task.status.state is TaskState.PENDING or launch_id in self._acked_launches

    def _settle(self, task: Task) -> None:
        self._acked_launches[task.launch_id] = None
        if len(self._acked_launches) > _REMEMBERED_LAUNCHES:
            self._acked_launches.popitem(last=False)
        self._acknowledge(task.id)

    def _acknowledge(self, task_id: str) -> None:
        self._acks.append(task_id)
        if len(self._acks) >= _ACKS_PER_CALL:
            self._outbox.due.set()
