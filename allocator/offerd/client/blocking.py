"""A blocking client for scripts: run jobs, and look at the cluster."""

from __future__ import annotations

import getpass
import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import NamedTuple, Self, TypedDict, TypeVar, Unpack

import grpc

from offerd import rpc
from offerd.client import views
from offerd.connection import Connection
from offerd.core.command import Command
from offerd.core.resources import Entry, Resources, parse_entries, parse_scalar
from offerd.errors import Invalid, Unreachable
from offerd.v1 import operator_pb2 as pb
from offerd.v1.operator_pb2_grpc import OperatorServiceStub
from offerd.wire import encode_command, encode_resources

DEFAULT_SHAPE = {"cpus": "0.5", "mem": "512"}
CONNECT_SECONDS = 5.0
CALL_SECONDS = 60.0
TRANSCRIPT_BYTES = 64 * 2**20

_T = TypeVar("_T")


class Shape(TypedDict, total=False):
    """What each task needs."""

    cpus: float | str | None  # Default: 0.5.
    mem: float | str | None  # MiB, or text with a unit. Default: 512.
    resources: str  # Mesos text: "gpus:1;ports:2".


class JobOptions(Shape, total=False):
    count: int
    role: str
    name: str


class _Link(NamedTuple):
    """A channel to a master that has answered."""

    address: str
    channel: grpc.Channel
    stub: OperatorServiceStub
    cluster: views.ClusterInfo


class Client:
    """Talks to the first master of a connection that answers.

    An `id` names a job, a task or a framework, and may be cut to any unique prefix. Once a master
    has answered, `watch`, `wait`, `logs` and `run` ride out its absence for `patience_seconds`,
    and tell `on_outage` when one begins. `watch` and `logs` may run in threads of their own.
    """

    def __init__(
        self,
        connection: Connection | str | os.PathLike[str] | None = None,
        *,
        patience_seconds: float = 300,
        on_outage: Callable[[Unreachable], None] | None = None,
    ) -> None:
        if not isinstance(connection, Connection):
            connection = Connection.find(connection)
        self.connection = connection
        self._credentials = rpc.credentials(connection)
        self._patience_seconds = patience_seconds
        self._on_outage = on_outage
        self._link: _Link | None = None
        self._was_answered = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        if self._link:
            self._link.channel.close()
            self._link = None

    def cluster(self) -> views.ClusterInfo:
        """Describe the master, as it was when this client reached it."""
        return self._shared_link().cluster

    def submit(
        self,
        command: Command | Sequence[str],
        *,
        count: int = 1,
        role: str = "",
        name: str = "",
        **shape: Unpack[Shape],
    ) -> str:
        """Queue a job, and return its id."""
        if isinstance(command, str):
            raise Invalid(f"a command is a list of words, such as ['sh', '-c', {command!r}]")
        if not isinstance(command, Command):
            command = Command(tuple(command))
        if not 0 < count < 2**63:
            raise Invalid(f"a job has from 1 to 100,000,000 tasks, not {count:,}")
        with _utf8():
            request = pb.SubmitJobRequest(
                name=name,
                user=_user(),
                role=role,
                resources=encode_resources(_resources(**shape)),
                command=encode_command(command),
                count=count,
            )
        self._shared_link()
        try:  # Never twice: the first may have been stored.
            reply = self._ask_once(lambda stub, **how: stub.SubmitJob(request, **how))
        except Unreachable as error:
            raise Unreachable(f"{error} The job may have been queued: see `offerd ps`") from None
        return str(reply.job_id)

    def run(self, command: Command | Sequence[str], **options: Unpack[JobOptions]) -> views.Result:
        """Run a job to its end, and gather its output."""
        job_id = self.submit(command, **options)
        output = transcribe(self.logs(job_id, follow=True))
        return views.Result(self.wait(job_id), output)

    def watch(self, id: str) -> Generator[views.Progress, None, None]:
        """Yield progress at once, then after changes, until every task has ended."""
        with _utf8():
            request = pb.WatchRequest(id=id)

        def read(stub: OperatorServiceStub) -> Iterator[views.Progress]:
            for message in stub.Watch(request, metadata=self._credentials):
                request.id = message.id  # A prefix may not stay unique.
                yield views.Progress.decode(message)
                if message.done:
                    return
            raise Unreachable("the master stopped before the job did")

        return self._follow(read)

    def progress(self, id: str) -> views.Progress:
        with closing(self.watch(id)) as updates:
            return next(updates)

    def wait(self, id: str) -> views.Progress:
        """Return once every task has ended."""
        return next(progress for progress in self.watch(id) if progress.done)

    def logs(self, id: str, *, follow: bool = False) -> Iterator[views.Output]:
        """Yield what tasks wrote, each byte once. With `follow`, go on until all have ended."""
        with _utf8():
            request = pb.ReadLogsRequest(id=id, follow=follow)
        bookmark = _Bookmark()
        return self._follow(
            lambda stub: bookmark.skip_read(stub.ReadLogs(request, metadata=self._credentials))
        )

    def kill(self, id: str) -> views.Killed:
        """Stop a task or a job, or tear a framework down. This does not wait for the tasks."""
        reply = self._ask(lambda stub, **how: stub.Kill(pb.KillRequest(id=id), **how))
        return views.Killed(reply.id, reply.tasks)

    def tasks(self, id: str = "", *, limit: int = 0) -> views.TaskList:
        """List the tasks of `id`, or all: the live, the pending, then the latest to end."""
        pages = self._ask(
            lambda stub, **how: list(stub.ListTasks(pb.ListTasksRequest(id=id, limit=limit), **how))
        )
        tasks = (views.TaskInfo.decode(task) for page in pages for task in page.tasks)
        return views.TaskList(tuple(tasks), pages[0].total)

    def agents(self) -> list[views.AgentInfo]:
        pages = self._ask(lambda stub, **how: list(stub.ListAgents(pb.ListAgentsRequest(), **how)))
        return [views.AgentInfo.decode(agent) for page in pages for agent in page.agents]

    def frameworks(self) -> list[views.FrameworkInfo]:
        """List frameworks, the next to be served first."""
        reply = self._ask(
            lambda stub, **how: stub.ListFrameworks(pb.ListFrameworksRequest(), **how)
        )
        return list(map(views.FrameworkInfo.decode, reply.frameworks))

    def relations(self, *, framework: str = "", agent: str = "") -> views.RelationList:
        """List who was lately offered what, and who used it."""
        with _utf8():
            request = pb.ListRelationsRequest(framework=framework, agent=agent)
        pages = self._ask(lambda stub, **how: list(stub.ListRelations(request, **how)))
        relations = (views.Relation.decode(each) for page in pages for each in page.relations)
        return views.RelationList(tuple(relations), any(page.incomplete for page in pages))

    def explain(self, id: str = "", *, role: str = "", **shape: Unpack[Shape]) -> views.Explanation:
        """Say where the tasks of `id`, or one of this shape, fit, and why not elsewhere."""
        if id and (role or any(value not in (None, "") for value in shape.values())):
            raise Invalid("explain either an id, or a task's resources and role, but not both")
        resources = () if id else encode_resources(_resources(**shape))
        with _utf8():
            request = pb.ExplainRequest(id=id, resources=resources, role=role)
        return views.Explanation.decode(self._ask(lambda stub, **how: stub.Explain(request, **how)))

    def _ask(self, call: Callable[..., _T]) -> _T:
        """Make a call that is safe to repeat. The master that answered last time may be gone."""
        if self._link:
            try:
                return self._ask_once(call)
            except Unreachable:
                pass
        return self._ask_once(call)

    def _ask_once(self, call: Callable[..., _T]) -> _T:
        link = self._shared_link()
        try:
            with _utf8(), _translated(link.address):
                return call(link.stub, metadata=self._credentials, timeout=CALL_SECONDS)
        except Unreachable:
            self.close()
            raise

    def _follow(
        self, read: Callable[[OperatorServiceStub], Iterator[_T]]
    ) -> Generator[_T, None, None]:
        """Read a stream on a channel of its own, and again whenever it breaks."""
        give_up_at, delays = None, rpc.backoff_seconds(longest=1)
        while True:
            try:
                link = self._connect()
                give_up_at = None
                with link.channel, _translated(link.address):
                    yield from read(link.stub)
                return
            except Unreachable as error:
                if not self._was_answered:
                    raise
                if give_up_at is None:
                    give_up_at = time.monotonic() + self._patience_seconds
                    if self._on_outage:
                        self._on_outage(error)
                if time.monotonic() >= give_up_at:
                    raise
                time.sleep(next(delays))

    def _shared_link(self) -> _Link:
        self._link = self._link or self._connect()
        return self._link

    def _connect(self) -> _Link:
        causes = []
        for address in self.connection.masters:
            try:
                return self._greet(address)
            except Unreachable as error:
                causes.append(str(error))
        raise Unreachable("\n".join(causes))

    def _greet(self, address: str) -> _Link:
        channel = rpc.open_channel(address)
        stub = OperatorServiceStub(channel)
        try:
            with _translated(address):
                reply = stub.GetCluster(
                    pb.GetClusterRequest(), metadata=self._credentials, timeout=CONNECT_SECONDS
                )
        except BaseException:
            channel.close()
            raise
        self._was_answered = True
        return _Link(address, channel, stub, views.ClusterInfo.decode(reply))


class _Bookmark:
    """How far each task's output was read. A new stream starts every task from its beginning."""

    def __init__(self) -> None:
        self._read_bytes: Counter[tuple[str, str]] = Counter()
        self._ended: set[str] = set()

    def skip_read(self, stream: Iterable[pb.ReadLogsResponse]) -> Iterator[views.Output]:
        offsets: Counter[tuple[str, str]] = Counter()

        def unread(key: tuple[str, str], data: bytes, last: bool) -> bytes:
            fresh = data[self._read_bytes[key] - offsets[key] :]
            offsets[key] += len(data)
            self._read_bytes[key] += len(fresh)
            if last:
                del offsets[key], self._read_bytes[key]
            return fresh

        for piece in stream:
            if piece.task_id in self._ended:
                continue
            stdout = unread((piece.task_id, "stdout"), piece.stdout, piece.last)
            stderr = unread((piece.task_id, "stderr"), piece.stderr, piece.last)
            if piece.last:
                self._ended.add(piece.task_id)
            if stdout or stderr or piece.last or piece.error:
                yield views.Output(piece.task_id, stdout, stderr, piece.last, piece.error)


def transcribe(
    pieces: Iterable[views.Output], limit_bytes: int = TRANSCRIPT_BYTES
) -> tuple[views.Transcript, ...]:
    """Join each task's pieces, in the order of the tasks, keeping `limit_bytes` in all."""
    kept: dict[str, tuple[bytearray, bytearray]] = defaultdict(lambda: (bytearray(), bytearray()))
    errors: dict[str, str] = {}
    truncated: set[str] = set()
    for piece in pieces:
        for buffer, data in zip(kept[piece.task_id], (piece.stdout, piece.stderr), strict=True):
            if len(data) > limit_bytes:
                truncated.add(piece.task_id)
            buffer += data[:limit_bytes]
            limit_bytes = max(0, limit_bytes - len(data))
        if piece.error:
            errors[piece.task_id] = piece.error
    by_index = sorted(kept.items(), key=lambda item: (len(item[0]), item[0]))
    return tuple(
        views.Transcript(
            task, bytes(stdout), bytes(stderr), errors.get(task, ""), task in truncated
        )
        for task, (stdout, stderr) in by_index
    )


def _resources(
    cpus: float | str | None = None, mem: float | str | None = None, resources: str = ""
) -> Resources:
    entries = parse_entries(resources)
    named = {entry.name for entry in entries}
    for name, amount in (("cpus", cpus), ("mem", mem)):
        if name not in named:
            text = DEFAULT_SHAPE[name] if amount is None else str(amount)
            entries.append(Entry(name, parse_scalar(name, text)))
        elif amount is not None:
            raise Invalid(f"{name} is given twice: as {amount}, and in {resources!r}")
    return Resources.of(entries)


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # Containers often run as a user who has no name.
        return str(os.getuid())


@contextmanager
def _translated(address: str) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise rpc.translate(error, address) from None


@contextmanager
def _utf8() -> Iterator[None]:
    """Protobuf strings hold only Unicode, while a command line may hold any bytes."""
    try:
        yield
    except UnicodeEncodeError as error:
        raise Invalid(f"{os.fsencode(error.object[:80])!r} is not valid UTF-8 text") from None
