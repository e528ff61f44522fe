"""Jobs, and views of the cluster."""

import asyncio
import logging
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import PurePosixPath
from typing import TypeVar

from offerd import wire
from offerd.core import events
from offerd.core.books.parties import Framework
from offerd.core.books.records import Job, Task
from offerd.core.handlers.jobs import JOB_ID_DIGITS, runner_id
from offerd.core.names import DEFAULT_ROLE, MAX_NAME_LENGTH
from offerd.errors import Invalid
from offerd.master.lookup import Subject, Unplaced, find, find_agent, find_work, id_of
from offerd.master.output import OutputRelay
from offerd.master.services.guard import Context, rpc
from offerd.master.shell import Shell
from offerd.master.views import explanation, parties, relations, roles, work
from offerd.v1 import operator_pb2 as api
from offerd.v1 import operator_pb2_grpc
from offerd.version import VERSION

log = logging.getLogger(__name__)

Row = TypeVar("Row")
MAX_LISTED = 250_000
_PAGE_ROWS = 500  # The loop serves others between two pages.
_PROGRESS_SECONDS = 0.05  # An array's progress is sent no more often than this.


class OperatorService(operator_pb2_grpc.OperatorServiceServicer):
    def __init__(self, shell: Shell, relay: OutputRelay) -> None:
        self._shell = shell
        self._relay = relay

    @rpc
    async def GetCluster(self, _: api.GetClusterRequest, __: Context) -> api.GetClusterResponse:
        config = self._shell.config
        return api.GetClusterResponse(
            version=VERSION, shared_paths=config.shared_paths, gate_mode=config.gate.mode
        )

    @rpc
    async def SubmitJob(self, request: api.SubmitJobRequest, _: Context) -> api.SubmitJobResponse:
        state, command = self._shell.state, wire.decode_command(request.command)
        program = "".join(filter(str.isprintable, PurePosixPath(command.argv[0]).name))
        job = Job(
            id=state.new_id(JOB_ID_DIGITS, state.jobs),
            name=request.name or program[:MAX_NAME_LENGTH] or "job",
            user=request.user,
            role=request.role or DEFAULT_ROLE,
            shape=wire.decode_resources(request.resources),
            command=command,
            count=request.count if request.HasField("count") else 1,
            rules=wire.decode_rules(request.rules),
        )
        self._shell.apply(events.JobSubmitted(job))
        await self._shell.committed()
        log.info("job submitted", extra={"job": job.id, "user": job.user, "tasks": job.count})
        return api.SubmitJobResponse(job_id=job.id)

    @rpc
    async def Watch(self, request: api.WatchRequest, context: Context) -> None:
        shell = self._shell
        subject = find_work(shell.state, request.id)
        full_id = id_of(subject)
        with shell.watching(_record_id(subject)) as changed:
            sent = None
            while not (sent and sent.done):
                if sent:
                    await changed.wait()
                changed.clear()
                progress = work.progress(find_work(shell.state, full_id))
                await shell.committed()
                if progress != sent:
                    await context.write(sent := progress)
                if progress.total > 1 and not progress.done:
                    await asyncio.sleep(_PROGRESS_SECONDS)

    @rpc
    async def Kill(self, request: api.KillRequest, _: Context) -> api.KillResponse:
        subject = find(self._shell.state, request.id)
        stopped = self._kill(subject)
        await self._shell.committed()
        log.info("killed on request", extra={"id": id_of(subject), "tasks": stopped})
        return api.KillResponse(id=id_of(subject), tasks=stopped)

    def _kill(self, subject: Subject) -> int:
        """Return how many tasks were pending or live."""
        shell = self._shell
        match subject:
            case Job():
                stopped = subject.pending + subject.live
                shell.apply(events.JobKilled(subject.id))
            case Task():
                stopped = int(not subject.status.state.terminal)
                if stopped and subject.framework_id in shell.state.frameworks:
                    shell.apply(events.KillAsked(subject.framework_id, subject.name))
            case Unplaced(job) if job.count > 1:
                raise Invalid(f"task {id_of(subject)} has not started; kill job {job.id} instead")
            case Unplaced(job):
                stopped = self._kill(job)
            case Framework() if subject.info.runs_jobs:
                jobs = [
                    j
                    for j in shell.state.jobs.values()
                    if runner_id(j.user, j.role) == subject.info.id
                ]
                stopped = sum(self._kill(job) for job in jobs if job.ended_ms is None)
            case Framework():
                stopped = sum(not task.status.state.terminal for task in subject.tasks.values())
                shell.apply(events.TornDown(subject.info.id, "an operator removed it"))
        return stopped

    @rpc
    async def ReadLogs(self, request: api.ReadLogsRequest, context: Context) -> None:
        subject = find_work(self._shell.state, request.id)
        try:
            await self._relay.relay(subject, request.follow, context.write)
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    @rpc
    async def ListTasks(self, request: api.ListTasksRequest, context: Context) -> None:
        await self._shell.committed()
        state = self._shell.state
        total, tasks = work.list_tasks(state, find(state, request.id) if request.id else None)
        limit = min(request.limit or total, total)
        if limit > MAX_LISTED:
            raise Invalid(
                f"{total:,} tasks match, and a listing holds at most {MAX_LISTED:,}: "
                "set a limit, or name one job or task"
            )
        for page in _pages(work.describe_task(state, task) for task in islice(tasks, limit)):
            await context.write(api.ListTasksResponse(tasks=page, total=total))

    @rpc
    async def ListAgents(self, _: api.ListAgentsRequest, context: Context) -> None:
        await self._shell.catch_up()
        state = self._shell.state
        agents = sorted(state.agents, key=lambda agent: agent.info.name)
        for page in _pages(parties.describe_agent(state, agent) for agent in agents):
            await context.write(api.ListAgentsResponse(agents=page))

    @rpc
    async def ListFrameworks(self, _: object, __: Context) -> api.ListFrameworksResponse:
        await self._shell.committed()
        state = self._shell.state
        seats = state.sorter.order(inactive_too=True)
        return api.ListFrameworksResponse(
            frameworks=[parties.describe_seat(state, seat) for seat in seats]
        )

    @rpc
    async def ListRelations(self, request: api.ListRelationsRequest, context: Context) -> None:
        await self._shell.catch_up()
        found = relations.list_relations(self._shell.state, request.framework, request.agent)
        for page in _pages(found.rows):
            response = api.ListRelationsResponse(relations=page, incomplete=found.incomplete)
            await context.write(response)

    @rpc
    async def Explain(self, request: api.ExplainRequest, _: Context) -> api.ExplainResponse:
        await self._shell.catch_up()
        state = self._shell.state
        if request.id:
            return explanation.explain_subject(state, find(state, request.id))
        return explanation.explain_hypothetical(state, request)

    @rpc
    async def ListRoles(self, _: api.ListRolesRequest, __: Context) -> api.ListRolesResponse:
        await self._shell.committed()
        return api.ListRolesResponse(roles=roles.list_roles(self._shell.state))

    @rpc
    async def SetRole(self, request: api.SetRoleRequest, _: Context) -> api.SetRoleResponse:
        shell = self._shell
        role = roles.changed_settings(shell.state, request)
        shell.apply(events.RoleSet(role))
        await shell.committed()
        log.info("role set", extra={"role": role.model_dump(exclude_defaults=True)})
        return api.SetRoleResponse(
            role=roles.describe_roles(shell.state, [role.name])[0],
            warnings=roles.warnings(shell.state, role),
        )

    @rpc
    async def ListPools(self, _: api.ListPoolsRequest, __: Context) -> api.ListPoolsResponse:
        await self._shell.committed()
        return api.ListPoolsResponse(pools=parties.describe_pools(self._shell.state))

    @rpc
    async def Drain(self, request: api.DrainRequest, _: Context) -> api.DrainResponse:
        agent = find_agent(self._shell.state, request.agent)
        self._shell.apply(events.Drained(agent.info.id, request.reason))
        await self._shell.committed()
        log.info("agent drained", extra={"agent": agent.info.name, "reason": request.reason})
        return api.DrainResponse(tasks=len(agent.tasks))

    @rpc
    async def Undrain(self, request: api.UndrainRequest, _: Context) -> api.UndrainResponse:
        agent = find_agent(self._shell.state, request.agent)
        self._shell.apply(events.Undrained(agent.info.id))
        await self._shell.committed()
        log.info("agent undrained", extra={"agent": agent.info.name})
        return api.UndrainResponse()


def _record_id(subject: Job | Task | Unplaced) -> str:
    """The record that changes whenever `subject` starts or ends."""
    return subject.job.id if isinstance(subject, Unplaced) else subject.id


def _pages(rows: Iterable[Row]) -> Iterator[list[Row]]:
    """Always at least one page, though it be empty."""
    remaining = iter(rows)
    yield list(islice(remaining, _PAGE_ROWS))
    while page := list(islice(remaining, _PAGE_ROWS)):
        yield page
