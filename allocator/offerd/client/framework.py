"""A framework: a program that is offered resources, and launches tasks on them."""

import asyncio
import os
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Self

from offerd.client.backlog import MAX_ACCEPT_BYTES, REQUEST_PREFIX, Order
from offerd.client.events import Event, Offer, Update
from offerd.client.link import Link
from offerd.client.session import Session
from offerd.client.tasks import (
    CommandLike,
    ResourcesLike,
    Task,
    TaskSpec,
    as_command,
    as_resources,
    as_shape,
)
from offerd.connection import Connection
from offerd.core.names import DEFAULT_ROLE, check_name, check_role
from offerd.core.resources import MILLI
from offerd.core.status import TaskState
from offerd.errors import Invalid, NotFound, OfferdError, Unreachable, suggest
from offerd.v1 import framework_pb2 as pb
from offerd.wire import encode_command, encode_resources

DEFAULT_RESOURCES = "cpus:0.5;mem:512"
LEAVE_SECONDS = 10.0


class Framework:
    """Use it in `async with`. Either `launch` tasks and await them, or iterate over its events.

    No method waits: the calls of one wake-up of the event loop go to the master as one message.
    """

    def __init__(
        self,
        name: str,
        *,
        role: str | Sequence[str] = DEFAULT_ROLE,
        weight: float = 1.0,
        classic: bool = False,
        minimum_offer: ResourcesLike | None = None,
        keep_tasks: bool = False,
        resume: str = "",
        failover_seconds: float | None = None,
        connection: Connection | str | os.PathLike[str] | None = None,
    ) -> None:
        """
        role: one or several. Calls that name none mean the first.
        weight: its share against the other frameworks of the same role.
        classic: get all that is free on an agent, instead of what was requested.
        minimum_offer: a classic offer must hold at least one of these amounts.
        keep_tasks: leaving the block leaves the framework and its tasks in place.
        resume: the `id` of a framework to take over.
        failover_seconds: how long its tasks outlive its connection. Default: an hour.
        connection: a `connection.toml`. Default: the one that the command line would use.
        """
        roles = [role] if isinstance(role, str) else role or [DEFAULT_ROLE]
        self._roles = list(map(check_role, roles))
        hello = pb.Hello(
            framework_id=resume,
            name=check_name("framework name", name),
            roles=self._roles,
            weight=weight,
            failover_seconds=failover_seconds,
            minimum_offer=None if minimum_offer is None else _encode_minimum(minimum_offer),
            declares_requests=not classic,
        )
        if not isinstance(connection, Connection):
            connection = Connection.find(connection)
        self._keep_tasks = keep_tasks
        self._session = Session(hello, keep_tasks)
        self._link = Link(connection, self._session, self._session.outbox.due)
        self._runner: asyncio.Task[None] | None = None
        self._closed = False
        self._error: OfferdError | None = None
        self._last_event: Event | None = None

    @property
    def id(self) -> str:
        """What `resume` takes."""
        return self._session.hello.framework_id

    @property
    def connected(self) -> bool:
        return self._link.connected

    @property
    def tasks(self) -> Mapping[str, Task]:
        """The tasks whose outcome has yet to be handed over, those of an earlier process too."""
        return MappingProxyType(self._session.ledger.tasks)

    def launch(
        self,
        command: CommandLike,
        resources: ResourcesLike = DEFAULT_RESOURCES,
        *,
        role: str = "",
        id: str = "",
    ) -> Task:
        """Queue a task, to run once as soon as there is room. It makes no events: await it."""
        session = self._declaring()
        role, shape = self._role(role), as_shape(resources)
        [task_id] = session.ledger.free_ids([id])
        spec = _encode_task(task_id, command, "")
        task = session.ledger.add(task_id, TaskState.PENDING)
        session.launch(Order(task, spec, role, shape))
        return task

    def request(self, id: str, resources: ResourcesLike, total: int, *, role: str = "") -> None:
        """Ask for offers for `total` tasks in all, those already launched included. 0 cancels."""
        if check_name("request id", id).startswith(REQUEST_PREFIX):
            raise Invalid(f"request ids that start with {REQUEST_PREFIX!r} belong to `launch`")
        if not isinstance(total, int) or not 0 <= total < 2**63:
            raise Invalid(f"the total must be a whole number from 0 to 2**63 - 1, not {total!r}")
        self._declaring().requests.declare(id, self._role(role), as_shape(resources), total)

    def accept(
        self, offers: Offer | Iterable[Offer], tasks: Iterable[TaskSpec], refuse_seconds: float = 0
    ) -> list[Task]:
        """Launch all of `tasks` or none. What they leave of the offers is declined."""
        session, offers, specs = self._open(), _listed(offers), list(tasks)
        ids = session.ledger.free_ids([spec.id for spec in specs])
        message = pb.Accept(offer_ids=[offer.id for offer in offers], refuse_seconds=refuse_seconds)
        for task_id, spec in zip(ids, specs, strict=True):
            message.tasks.append(_encode_task(task_id, spec.command, spec.resources))
        if (size := message.ByteSize()) > MAX_ACCEPT_BYTES:
            raise Invalid(f"these tasks take {size} bytes; one call's limit is {MAX_ACCEPT_BYTES}")
        launched = [session.ledger.add(task_id, TaskState.STAGING) for task_id in ids]
        session.accept(message, launched, offers)
        return launched

    def decline(self, offers: Offer | Iterable[Offer], refuse_seconds: float = 5) -> None:
        """Return offers, and keep their agents away for a while unless more comes free there."""
        session, ids = self._open(), [offer.id for offer in _listed(offers)]
        decline = pb.Decline(offer_ids=ids, refuse_seconds=refuse_seconds)
        for offer_id in ids:
            session.inbox.offers.pop(offer_id, None)
        session.outbox.send(pb.Call(decline=decline))

    def suppress(self, *roles: str) -> None:
        """Stop classic offers, in these roles or in all."""
        session, chosen = self._open(), list(map(self._role, roles or self._roles))
        session.suppressed.update(chosen)
        session.outbox.send(pb.Call(suppress=pb.Suppress(roles=chosen)))

    def revive(self, *roles: str) -> None:
        """End suppression and clear the filters that `decline` set, in these roles or in all."""
        session, chosen = self._open(), list(map(self._role, roles or self._roles))
        session.suppressed.difference_update(chosen)
        session.revived.update(chosen)
        session.outbox.send(pb.Call(revive=pb.Revive(roles=chosen)))

    def kill(self, task_id: str) -> None:
        """Stop one of `tasks`, like `Task.kill`."""
        tasks = self._open().ledger.tasks
        if task_id not in tasks:
            raise NotFound(f"this framework has no task {task_id!r}{suggest(task_id, tasks)}")
        tasks[task_id].kill()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        """Asking for an event says that the one before it has been dealt with."""
        if self._runner is None:
            self._open()
        self._finish_last_event()
        event = self._last_event = await self._session.inbox.get()
        return event

    async def __aenter__(self) -> Self:
        if self._runner:
            raise Invalid("a Framework is entered once; make another, with `resume` if need be")
        self._runner = asyncio.create_task(self._run())
        try:
            await self._session.synced.wait()
        except BaseException:
            await self._stop(self._runner)
            raise
        self._open()
        return self

    async def __aexit__(self, failure: type[BaseException] | None, *_: object) -> None:
        assert self._runner
        if self._closed:
            return
        self._closed = True
        if not failure:
            self._finish_last_event()
        self._session.leave(teardown=not self._keep_tasks)
        try:
            async with asyncio.timeout(LEAVE_SECONDS):
                if self._keep_tasks:
                    await self._session.synced.wait()
                else:
                    await asyncio.wait([self._runner])
        except TimeoutError:
            self._error = Unreachable(
                f"no master heard framework {self.id} leave, so its tasks run on until its "
                f"failover timeout; to stop them: offerd kill {self.id}"
            )
        finally:
            await self._stop(self._runner)
        if self._error and not failure:
            raise self._error

    async def _run(self) -> None:
        try:
            await self._link.run()
        except OfferdError as error:
            # After a teardown whose answer was lost, the master no longer knows the framework.
            if not (self._session.tearing_down and isinstance(error, NotFound)):
                self._error = error
        except Exception as error:
            self._error = OfferdError(f"the framework stopped on a bug in offerd: {error!r}")
            self._error.__cause__ = error
        finally:
            self._closed = True
            self._session.end(self._error)
            self._session.synced.set()

    async def _stop(self, runner: asyncio.Task[None]) -> None:
        runner.cancel()
        await asyncio.wait([runner])

    def _finish_last_event(self) -> None:
        event, self._last_event = self._last_event, None
        if isinstance(event, Update) and event.status.state.terminal:
            self._session.ledger.handed(event.task)

    def _open(self) -> Session:
        if self._runner is None or self._closed:
            raise self._error or Invalid("a Framework works only inside its `async with` block")
        return self._session

    def _declaring(self) -> Session:
        if not self._session.hello.declares_requests:
            raise Invalid("a framework with classic=True declares nothing: `accept` its offers")
        return self._open()

    def _role(self, role: str) -> str:
        if role and role not in self._roles:
            raise Invalid(f"this framework is not in role {role!r}{suggest(role, self._roles)}")
        return role or self._roles[0]


def _listed(offers: Offer | Iterable[Offer]) -> list[Offer]:
    return [offers] if isinstance(offers, Offer) else list(offers)


def _encode_minimum(minimum: ResourcesLike) -> pb.MinimumOffer:
    amounts = as_resources(minimum).counts
    return pb.MinimumOffer(any_of={name: milli / MILLI for name, milli in amounts.items()})


def _encode_task(task_id: str, command: CommandLike, resources: ResourcesLike) -> pb.TaskSpec:
    try:
        encoded = encode_command(as_command(command))
    except UnicodeError as error:
        raise Invalid(f"the command or its environment is not valid text: {error}") from None
    needs = encode_resources(as_resources(resources))
    return pb.TaskSpec(task_id=task_id, resources=needs, command=encoded)
