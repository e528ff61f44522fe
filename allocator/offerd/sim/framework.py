"""A simulated framework, which declares what it has queued and accepts every offer at once."""

from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

from offerd.core.books.parties import Offer
from offerd.core.command import Command
from offerd.core.events import Accepted, Event, RequestSet, TaskSpec
from offerd.core.handlers.requests import MAX_REQUESTS
from offerd.core.resources import Resources
from offerd.sim.workload import Batch

_NEVER_RUN = Command(("true",))


@dataclass(slots=True)
class _Queue:
    """The batches of one shape, first in first out, behind one request."""

    request: str
    shape: Resources
    total: int = 0
    batches: deque[Batch] = field(default_factory=deque)
    taken_from_first: int = 0

    def take(self) -> Batch:
        batch = self.batches[0]
        self.taken_from_first += 1
        if self.taken_from_first == batch.count:
            self.batches.popleft()
            self.taken_from_first = 0
        return batch


class SimulatedFramework:
    def __init__(self, name: str, send: Callable[[Event], None]) -> None:
        self.accepted: dict[str, Batch] = {}  # By task name, until the launch is seen.
        self._name = name
        self._send = send
        self._serials = count()
        self._declared: dict[Resources, _Queue] = {}
        self._held_back: OrderedDict[Resources, _Queue] = OrderedDict()  # Past `MAX_REQUESTS`.

    def submit(self, batch: Batch) -> None:
        shape = batch.shape
        queues = self._declared
        if shape not in queues and len(queues) == MAX_REQUESTS:
            queues = self._held_back
        if shape not in queues:
            queues[shape] = _Queue(str(next(self._serials)), shape)
        queue = queues[shape]
        queue.batches.append(batch)
        queue.total += batch.count
        if queues is self._declared:
            self._declare(queue, queue.total)

    def accept(self, offer: Offer) -> None:
        assert offer.request
        queue = self._declared[offer.request.shape]
        names = [str(next(self._serials)) for _ in range(offer.task_count)]
        self.accepted.update((name, queue.take()) for name in names)
        self._send(Accepted(self._name, [offer.id], [TaskSpec(name, _NEVER_RUN) for name in names]))
        if not queue.batches:
            self._retire(queue)

    def _retire(self, queue: _Queue) -> None:
        """Cancel a request that is met, so that the shape's next task joins the back."""
        self._declare(self._declared.pop(queue.shape), 0)
        if self._held_back:
            shape, successor = self._held_back.popitem(last=False)
            self._declared[shape] = successor
            self._declare(successor, successor.total)

    def _declare(self, queue: _Queue, total: int) -> None:
        self._send(RequestSet(self._name, queue.request, queue.shape, total))
