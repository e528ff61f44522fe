"""A blocking client for scripts: run jobs, look at the cluster, and set its policy."""

from __future__ import annotations

import getpass
import os
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any, Self, TypeVar, Unpack

from offerd.client import views
from offerd.client.dialer import Dialer
from offerd.client.output import Bookmark, transcribe
from offerd.client.role_changes import RoleChanges, encode_changes
from offerd.client.rules import RuleOptions, Texts, as_texts, make_rules
from offerd.client.shape import Shape, make_shape
from offerd.connection import Connection
from offerd.core.command import Command
from offerd.core.resources import Resources
from offerd.core.rules import Rules
from offerd.errors import Invalid, Unreachable, suggest
from offerd.masters import Source
from offerd.v1 import access_pb2 as access
from offerd.v1 import operator_pb2 as pb
from offerd.v1.operator_pb2_grpc import OperatorServiceStub
from offerd.wire import encode_command, encode_resources, encode_rules

_T = TypeVar("_T")
_USER_DOUBT = "The change may have been made: see `offerd users`"


class TaskOptions(Shape, RuleOptions, total=False):
    """What each task needs, where it may go, and how it runs."""


class JobOptions(TaskOptions, total=False):
    count: int
    role: str
    name: str


class Client:
    """Talks to whichever master of a connection leads, and waits a little during an election.

    An `id` names a job, a task or a framework, and may be cut to any unique prefix. Once a master
    has answered, `watch`, `wait`, `logs` and `run` ride out its absence for `patience_seconds`,
    and tell `on_outage` when one begins. `watch` and `logs` may run in threads of their own.
    A connection that came from a file is read again before each reconnection.
    """

    def __init__(
        self,
        connection: Source = None,
        *,
        patience_seconds: float = 300,
        on_outage: Callable[[Unreachable], None] | None = None,
    ) -> None:
        self._dialer = Dialer(connection, patience_seconds, on_outage)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._dialer.close()

    @property
    def connection(self) -> Connection:
        return self._dialer.connection

    def cluster(self) -> views.ClusterInfo:
        """Describe the master, as it was when this client reached it."""
        return self._dialer.link().cluster

    def submit(
        self,
        command: Command | Sequence[str],
        *,
        count: int = 1,
        role: str = "",
        name: str = "",
        **options: Unpack[TaskOptions],
    ) -> str:
        """Queue a job, and return its id."""
        if isinstance(command, str):
            raise Invalid(f"a command is a list of words, such as ['sh', '-c', {command!r}]")
        if not isinstance(command, Command):
            command = Command(tuple(command))
        if not 0 < count < 2**63:
            raise Invalid(f"a job has from 1 to 100,000,000 tasks, not {count:,}")
        shape, rules = _shape_and_rules(options)
        with _utf8():
            request = pb.SubmitJobRequest(
                name=name,
                user=_user(),
                role=role,
                resources=encode_resources(shape),
                rules=encode_rules(rules),
                command=encode_command(command),
                count=count,
            )
        doubt = "The job may have been queued: see `offerd ps`"
        reply = self._ask_once(lambda stub, **how: stub.SubmitJob(request, **how), doubt)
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

        def read(stub: OperatorServiceStub, **how: Any) -> Iterator[views.Progress]:
            for message in stub.Watch(request, **how):
                request.id = message.id  # A prefix may not stay unique.
                yield views.Progress.decode(message)
                if message.done:
                    return
            raise Unreachable("the master stopped before the job did")

        return self._dialer.follow(read)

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
        bookmark = Bookmark()
        return self._dialer.follow(
            lambda stub, **how: bookmark.skip_read(stub.ReadLogs(request, **how))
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

    def drain(self, agent: str, reason: str = "") -> int:
        """Stop offering an agent, and return how many tasks run on there."""
        with _utf8():
            request = pb.DrainRequest(agent=agent, reason=reason)
        return int(self._ask(lambda stub, **how: stub.Drain(request, **how)).tasks)

    def undrain(self, agent: str) -> None:
        self._ask(lambda stub, **how: stub.Undrain(pb.UndrainRequest(agent=agent), **how))

    def remove_agent(self, agent: str) -> int:
        """Forget an agent that will not return, and say how many tasks are lost with it."""
        reply = self._ask_once(
            lambda stub, **how: stub.RemoveAgent(pb.RemoveAgentRequest(agent=agent), **how),
            "It may have been removed: see `offerd agents`",
        )
        return int(reply.lost_tasks)

    def pools(self) -> list[views.PoolInfo]:
        reply = self._ask(lambda stub, **how: stub.ListPools(pb.ListPoolsRequest(), **how))
        return list(map(views.PoolInfo.decode, reply.pools))

    def roles(self) -> list[views.RoleInfo]:
        """List the roles that are declared or in use, each followed by its children."""
        reply = self._ask(lambda stub, **how: stub.ListRoles(pb.ListRolesRequest(), **how))
        return list(map(views.RoleInfo.decode, reply.roles))

    def set_role(self, role: str, **changes: Unpack[RoleChanges]) -> views.ChangedRole:
        """Change the named settings for good, and keep the others. None unsets one."""
        reply = self._ask(lambda stub, **how: stub.SetRole(encode_changes(role, changes), **how))
        return views.ChangedRole(views.RoleInfo.decode(reply.role), tuple(reply.warnings))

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

    def explain(
        self, id: str = "", *, role: str = "", **options: Unpack[TaskOptions]
    ) -> views.Explanation:
        """Say where the tasks of `id`, or one with these options, fit, and why not elsewhere."""
        if id and (role or any(options.values())):
            raise Invalid("explain either an id, or a task's resources, rules and role; not both")
        shape, rules = _shape_and_rules(options)
        with _utf8():
            request = pb.ExplainRequest(
                id=id,
                resources=encode_resources(shape),
                role=role,
                rules=encode_rules(rules),
                user=_user(),
            )
        return views.Explanation.decode(self._ask(lambda stub, **how: stub.Explain(request, **how)))

    def users(self) -> list[views.UserInfo]:
        """List everyone who has a token: users, operators and agents."""
        request = access.ListPrincipalsRequest()
        reply = self._ask(lambda stub, **how: stub.ListPrincipals(request, **how))
        return list(map(views.UserInfo.decode, reply.principals))

    def add_user(
        self, name: str, *, roles: Texts = (), kind: str = "user", unix_user: str = ""
    ) -> views.Grant:
        """Make a "user" in exactly these roles (default: its name), an "operator" or an "agent"."""
        roles = as_texts("roles", roles) or ([name] if kind == "user" else [])
        with _utf8():
            wanted = access.Principal(name=name, kind=kind, roles=roles, unix_user=unix_user)
        request = access.AddPrincipalRequest(principal=wanted)
        reply = self._ask_once(lambda stub, **how: stub.AddPrincipal(request, **how), _USER_DOUBT)
        return self._grant(wanted, reply.token)

    def set_user(
        self, name: str, *, roles: Texts = (), unix_user: str | None = None, new_token: bool = False
    ) -> views.Grant:
        """Change what is named, and keep the rest. A new token withdraws the old one."""
        with _utf8():
            request = access.SetPrincipalRequest(
                name=name, roles=as_texts("roles", roles), unix_user=unix_user, new_token=new_token
            )
        reply = self._ask_once(lambda stub, **how: stub.SetPrincipal(request, **how), _USER_DOUBT)
        return self._grant(reply.principal, reply.token)

    def remove_user(self, name: str) -> views.RemovedUser:
        """Withdraw a token, and close its streams. Its jobs go on."""
        with _utf8():
            request = access.RemovePrincipalRequest(name=name)
        left = self._ask_once(lambda stub, **how: stub.RemovePrincipal(request, **how), _USER_DOUBT)
        return views.RemovedUser(name, left.open_jobs, left.frameworks)

    def audit(self, limit: int = 0) -> list[views.AuditEntry]:
        """List the latest changes of policy, the oldest first. With no limit, all that are kept."""
        request = access.ReadAuditRequest(limit=min(max(limit, 0), 2**32 - 1))
        pages = self._ask(lambda stub, **how: list(stub.ReadAudit(request, **how)))
        return [views.AuditEntry.decode(entry) for page in pages for entry in page.entries]

    def _grant(self, principal: access.Principal, token: str) -> views.Grant:
        masters = tuple(dict.fromkeys([*self.connection.masters, *self.cluster().masters]))
        connection = replace(self.connection, masters=masters, token=token) if token else None
        return views.Grant(views.UserInfo.decode(principal), connection)

    def _ask(self, call: Callable[..., _T]) -> _T:
        with _utf8():
            return self._dialer.ask(call)

    def _ask_once(self, call: Callable[..., _T], doubt: str) -> _T:
        with _utf8():
            return self._dialer.ask_once(call, doubt)


def _shape_and_rules(options: Mapping[str, Any]) -> tuple[Resources, Rules]:
    known = [*Shape.__annotations__, *RuleOptions.__annotations__]
    for name in options:
        if name not in known:
            raise Invalid(f"a task has no option {name!r}{suggest(name, known)}")
    shape = {name: options[name] for name in options if name in Shape.__annotations__}
    rules = {name: options[name] for name in options if name not in shape}
    return make_shape(**shape), make_rules(**rules)


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # Containers often run as a user who has no name.
        return str(os.getuid())


@contextmanager
def _utf8() -> Iterator[None]:
    """Protobuf strings hold only Unicode, while a command line may hold any bytes."""
    try:
        yield
    except UnicodeEncodeError as error:
        raise Invalid(f"{os.fsencode(error.object[:80])!r} is not valid UTF-8 text") from None
