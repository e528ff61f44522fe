"""What a framework believes, kept in step with the master over any number of streams."""

import asyncio
import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import repeat

from offerd.client.backlog import REQUEST_PREFIX, Backlog, Order, Queue
from offerd.client.events import (
    GangOffer,
    Offer,
    Refusal,
    decode_drain,
    decode_offer,
    decode_refusal,
    join_gang,
    parts_of,
)
from offerd.client.inbox import Inbox
from offerd.client.ledger import Ledger
from offerd.client.link import Outbox
from offerd.client.requests import Requests
from offerd.client.tasks import Task
from offerd.core.status import Reason, Status, TaskState
from offerd.errors import OfferdError
from offerd.v1 import framework_pb2 as pb

_PENDING = Status(TaskState.PENDING)
_STAGING = Status(TaskState.STAGING)
_NEVER_RAN = Status(TaskState.KILLED, None, Reason.KILLED, "it was killed before it was placed")
_TORN_DOWN = Status(TaskState.KILLED, None, Reason.KILLED, "its framework was torn down")
_UNKNOWN = Status(TaskState.LOST, None, Reason.UNKNOWN_TASK, "the master does not know this task")


@dataclass(frozen=True, slots=True)
class _Accept:
    """An Accept that may still be refused."""

    tasks: Sequence[Task]
    offers: Sequence[Offer]
    queue: Queue | None = None  # Where the tasks came from, if from `launch`.
    held: Mapping[str, Offer | GangOffer] = field(default_factory=dict)  # Taken from the inbox.


class Session:
    def __init__(self, hello: pb.Hello, keep_tasks: bool) -> None:
        self.hello = hello
        self.outbox = Outbox()
        self.inbox = Inbox()
        self.ledger = Ledger(self.outbox, self.inbox, self.kill, self._requeue, keep_tasks)
        self.requests = Requests(self.outbox)
        self.backlog = Backlog(self.requests)
        self.suppressed: set[str] = set()
        self.revived: set[str] = set()
        self.offer_constraints: dict[str, pb.ConstrainOffers] = {}  # By role.
        self.synced = asyncio.Event()  # The master has answered all up to the last marker.
        self.tearing_down = False
        self._leaving = False
        self._adopting = True
        self._marker = ""
        self._unheard: dict[str, Task] = {}  # Believed live, and not yet named on this stream.
        self._gang_parts: dict[str, list[Offer]] = {}  # A gang's offers may span messages.
        self._accepts: dict[int, _Accept] = {}
        self._accept_ids: dict[str, int] = {}

    # What the user asks for.

    def launch(self, order: Order) -> None:
        self.ledger.orders[order.task.id] = order
        self.backlog.add(order)

    def accept(self, message: pb.Accept, tasks: Sequence[Task], offers: Sequence[Offer]) -> None:
        if gone := [offer.id for offer in offers if offer.id not in self.inbox.offers]:
            refusal = Refusal(f"offer {gone[0]} was rescinded or already answered", stale=True)
            self._accept_refused(_Accept(tasks, ()), refusal)
            return
        held = {each: self.inbox.offers.pop(each) for each in set(message.offer_ids)}
        self._send_accept(message, _Accept(tasks, offers, held=held))

    def kill(self, task: Task) -> None:
        if task.done or task.id in self.ledger.killing:
            return
        if task.status.state is TaskState.PENDING:
            for member in self.ledger.orders[task.id].gang or [task]:
                self.backlog.remove(self.ledger.orders[member.id])
                self.ledger.move(member, _NEVER_RAN)
        else:
            self.ledger.killing.add(task.id)
            self.outbox.send(pb.Call(kill=pb.KillTask(task_id=task.id)))

    def leave(self, teardown: bool) -> None:
        self._leaving, self.tearing_down = True, teardown
        for request_id in list(self.backlog.queues):
            for order in self.backlog.close(request_id):
                self.ledger.move(order.task, _NEVER_RAN)
        self._send_marker()

    def end(self, error: OfferdError | None) -> None:
        """The last stream has closed: release whoever waits."""
        if self.tearing_down and not error:
            for task in self.ledger.live():
                self.ledger.move(task, _TORN_DOWN)
        self.ledger.abandon(error or OfferdError("the framework was closed before the task ended"))
        self.inbox.close(error)

    # What the link asks for.

    def assume_role(self, role: str) -> None:
        if not self.hello.roles:
            self.hello.roles.append(role)

    def greet(self) -> list[pb.Call]:
        self.outbox.take()
        self._unheard = {task.id: task for task in self.ledger.live()}
        self.hello.suppressed_roles[:] = self.suppressed
        del self.hello.offer_constraints[:]
        self.hello.offer_constraints.extend(self.offer_constraints.values())
        self.outbox.send(pb.Call(hello=self.hello))
        self.ledger.restore()
        self.requests.restore()
        self.backlog.restore()
        if roles := self.revived - self.suppressed:
            self.outbox.send(pb.Call(revive=pb.Revive(roles=roles)))
        self._send_marker()
        return self.flush()

    def flush(self) -> list[pb.Call]:
        # An acknowledgement frees an id for an Accept; a lower total must not rescind its offer.
        calls = [*self.ledger.flush(), *self.outbox.take(), *self.requests.flush()]
        return [*calls, pb.Call(teardown=pb.Teardown())] if self.tearing_down else calls

    def receive(self, event: pb.Event) -> None:
        match event.WhichOneof("kind"):
            case "update":
                self._updated(event.update)
            case "offer":
                self._offered(event.offer)
            case "rescind":
                self.inbox.rescind(event.rescind.offer_id, event.rescind.reason)
            case "refusal":
                self._refused(event.refusal.call_id, decode_refusal(event.refusal))
            case "drain":
                self.inbox.put_notice(decode_drain(event.drain))
            case "subscribed":
                self.hello.framework_id = event.subscribed.framework_id

    def disconnected(self) -> None:
        self._gang_parts.clear()
        self._accepts.clear()
        self._accept_ids.clear()
        self.inbox.rescind_all("the connection to the master was lost")

    # Launching.

    def _offered(self, message: pb.Offer) -> None:
        part = decode_offer(message)
        offer: Offer | GangOffer = part
        if part.gang_id:
            parts = self._gang_parts.setdefault(part.gang_id, [])
            parts.append(part)
            if len(parts) < message.gang_offers:
                return
            offer = join_gang(self._gang_parts.pop(part.gang_id))
        if offer.request_id.startswith(REQUEST_PREFIX):
            self._launch_queued(offer)
        else:
            self.inbox.put(offer)

    def _launch_queued(self, offer: Offer | GangOffer) -> None:
        queue = self.backlog.queues.get(offer.request_id)
        if queue is None:
            self.requests.cancel(offer.request_id)  # An earlier process left it behind.
            return
        orders, parts = queue.take(offer.task_count), parts_of(offer)
        offer_ids = [part.id for part in parts]
        for order in orders:
            self.ledger.move(order.task, _STAGING)
        if orders:
            message = pb.Accept(offer_ids=offer_ids, tasks=[each.spec for each in orders])
            self._send_accept(message, _Accept([each.task for each in orders], parts, queue))
        else:
            self._give_back(offer_ids)

    def _requeue(self, order: Order) -> bool:
        """Put an evicted task at the head of its queue, unless the queues have closed."""
        if not self._leaving:
            self.backlog.add(order, first=True)
        return not self._leaving

    def _send_accept(self, message: pb.Accept, accept: _Accept) -> None:
        for task, hostname in zip(accept.tasks, _hostnames(accept.offers), strict=False):
            task.hostname = hostname
        call_id = self.outbox.new_call_id()
        if accept.tasks:
            self._accepts[call_id] = accept
            self._accept_ids[accept.tasks[0].id] = call_id
        self.outbox.send(pb.Call(id=call_id, accept=message))

    def _give_back(self, offer_ids: Sequence[str]) -> None:
        self.outbox.send(pb.Call(decline=pb.Decline(offer_ids=offer_ids, refuse_seconds=0)))

    def _refused(self, call_id: int, refusal: Refusal) -> None:
        if accept := self._accepts.pop(call_id, None):
            del self._accept_ids[accept.tasks[0].id]
            self._accept_refused(accept, refusal)
        elif (request_id := self.requests.sent_by(call_id)) in self.backlog.queues:
            for order in self.backlog.close(request_id):
                self.ledger.move(order.task, _refused_status(refusal))
        elif not self._leaving:
            self.inbox.put(refusal)

    def _accept_refused(self, accept: _Accept, refusal: Refusal) -> None:
        if accept.queue:
            self.backlog.uncount(accept.queue, len(accept.tasks))
            self._give_back([offer.id for offer in accept.offers])
        else:
            if not refusal.stale:
                self.inbox.offers.update(accept.held)
            self.inbox.put(refusal)
        self._not_launched(accept.tasks, _refused_status(refusal))

    def _not_launched(self, tasks: Sequence[Task], status: Status) -> None:
        """Queue again what was only unlucky, in its old place. The rest ends with `status`."""
        again = []
        unwanted = {task.id for task in tasks} & self.ledger.killing
        # To kill one of a gang is to kill them all.
        for gang in {
            self.ledger.orders[each].gang for each in unwanted & self.ledger.orders.keys()
        }:
            unwanted.update(member.id for member in gang)
        for task in tasks:
            order = self.ledger.orders.get(task.id)
            if task.launch_id:
                self.ledger.move(task, status)
                continue
            task.hostname = ""
            if task.id in unwanted or self._leaving:
                self.ledger.move(task, _NEVER_RAN)
            elif order and status.state is TaskState.LOST:
                self.ledger.move(task, _PENDING)
                again.append(order)
            else:
                self.ledger.move(task, status)
        for order in reversed(again):
            self.backlog.add(order, first=True)

    # Reconciling.

    def _send_marker(self) -> None:
        """Ask after a task that never was. Its answer follows those to all earlier calls."""
        self._marker = f"marker-{secrets.token_hex(8)}"
        self.synced.clear()
        self.outbox.send(pb.Call(reconcile=pb.Reconcile(task_ids=[self._marker])))

    def _updated(self, update: pb.TaskUpdate) -> None:
        if update.task_id == self._marker:
            # The master has named every task that it knows by now.
            self._not_launched(list(self._unheard.values()), _UNKNOWN)
            self._unheard.clear()
            self._adopting = False
            self.synced.set()
        elif update.status.reason == Reason.UNKNOWN_TASK and not update.launch_id:
            pass  # The answer to a kill. A refusal or the marker settles such a task, and once.
        elif task := self.ledger.update(update, self._adopting):
            self._unheard.pop(task.id, None)
            self._accepts.pop(self._accept_ids.pop(task.id, 0), None)


def _hostnames(offers: Sequence[Offer]) -> Iterator[str]:
    """Each task's host: a gang fills its offers in order, and other offers are of one agent."""
    for offer in offers:
        yield from (
            repeat(offer.hostname, offer.task_count) if offer.gang_id else repeat(offer.hostname)
        )


def _refused_status(refusal: Refusal) -> Status:
    if refusal.stale:
        return Status(TaskState.LOST, None, "stale_offer", refusal.message)
    return Status(TaskState.FAILED, None, "refused", refusal.message)
