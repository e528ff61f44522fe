"""Jobs, and views of the cluster."""

import asyncio
import logging
from itertools import islice
from pathlib import PurePosixPath

from offerd import wire
from offerd.core import events
from offerd.core.books.parties import Framework
from offerd.core.books.records import Job, Task
from offerd.core.handlers.jobs import JOB_ID_DIGITS, runner_id
from offerd.core.names import MAX_NAME_LENGTH
from offerd.errors import Invalid
from offerd.master.access.records import Kind
from offerd.master.access.rules import check_owner, owns, permitted_role
from offerd.master.lookup import Subject, Unplaced, find, find_agent, find_work, id_of, owner_of
from offerd.master.services.guard import Call, Service, rpc
from offerd.master.services.paging import pages
from offerd.master.views import explanation, parties, relations, roles, work
from offerd.v1 import operator_pb2 as api
from offerd.v1 import operator_pb2_grpc
from offerd.version import VERSION

log = logging.getLogger(__name__)

MAX_LISTED = 250_000
_PROGRESS_SECONDS = 0.05  # An array's progress is sent no more often than this.


class OperatorService(Service, operator_pb2_grpc.OperatorServiceServicer):
    @rpc
    async def GetCluster(self, _: object, call: Call) -> api.GetClusterResponse:
        config, principal = call.shell.config, call.principal
        return api.GetClusterResponse(
            version=VERSION,
            shared_paths=config.shared_paths,
            gate_mode=config.gate.mode,
            masters=call.shell.masters,
            principal=principal.id,
            kind=principal.kind,
            roles=principal.roles,
        )

    @rpc
    async def SubmitJob(self, request: api.SubmitJobRequest, call: Call) -> api.SubmitJobResponse:
        state, command = call.shell.state, wire.decode_command(request.command)
        program = "".join(filter(str.isprintable, PurePosixPath(command.argv[0]).name))
        job = Job(
            id=state.new_id(JOB_ID_DIGITS, state.jobs),
            name=request.name or program[:MAX_NAME_LENGTH] or "job",
            user=_user(call, request.user),
            role=permitted_role(call.principal, request.role),
            shape=wire.decode_resources(request.resources),
            command=command,
            count=request.count if request.HasField("count") else 1,
            rules=wire.decode_rules(request.rules),
            principal=call.principal.id,
        )
        call.shell.apply(events.JobSubmitted(job))
        log.info("job submitted", extra={"job": job.id, "user": job.user, "tasks": job.count})
        return api.SubmitJobResponse(job_id=job.id)

    @rpc
    async def Watch(self, request: api.WatchRequest, call: Call) -> None:
        shell = call.shell
        subject = find_work(shell.state, request.id)
        full_id = id_of(subject)
        with shell.watching(_record_id(subject)) as changed:
            sent = None
            while not (sent and sent.done):
                if sent:
                    await changed.wait()
                changed.clear()
                progress = work.progress(shell.state, find_work(shell.state, full_id))
                if progress != sent:
                    await call.write(sent := progress)
                if progress.total > 1 and not progress.done:
                    await asyncio.sleep(_PROGRESS_SECONDS)

    @rpc
    async def Kill(self, request: api.KillRequest, call: Call) -> api.KillResponse:
        subject = find(call.shell.state, request.id)
        check_owner(call.principal, owner := owner_of(subject), id_of(subject))
        stopped = _kill(call, subject)
        if owner != call.principal.id:
            call.audit("kill", id_of(subject), f"{stopped} tasks of {owner}")
        log.info("killed on request", extra={"id": id_of(subject), "tasks": stopped})
        return api.KillResponse(id=id_of(subject), tasks=stopped)

    @rpc
    async def ReadLogs(self, request: api.ReadLogsRequest, call: Call) -> None:
        subject = find_work(call.shell.state, request.id)
        check_owner(call.principal, owner_of(subject), id_of(subject))
        try:
            await call.shell.relay.relay(subject, request.follow, call.context.write)
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    @rpc
    async def ListTasks(self, request: api.ListTasksRequest, call: Call) -> None:
        state = call.shell.state
        total, tasks = work.list_tasks(state, find(state, request.id) if request.id else None)
        limit = min(request.limit or total, total)
        if limit > MAX_LISTED:
            raise Invalid(
                f"{total:,} tasks match, and a listing holds at most {MAX_LISTED:,}: "
                "set a limit, or name one job or task"
            )
        for page in pages(work.describe_task(state, task) for task in islice(tasks, limit)):
            await call.write(api.ListTasksResponse(tasks=page, total=total))

    @rpc
    async def ListAgents(self, _: object, call: Call) -> None:
        await call.shell.catch_up()
        state = call.shell.state
        agents = sorted(state.agents, key=lambda agent: agent.info.name)
        for page in pages(parties.describe_agent(state, agent) for agent in agents):
            await call.write(api.ListAgentsResponse(agents=page))

    @rpc
    async def ListFrameworks(self, _: object, call: Call) -> api.ListFrameworksResponse:
        state = call.shell.state
        seats = state.sorter.order(inactive_too=True)
        return api.ListFrameworksResponse(
            frameworks=[parties.describe_seat(state, seat) for seat in seats]
        )

    @rpc
    async def ListRelations(self, request: api.ListRelationsRequest, call: Call) -> None:
        await call.shell.catch_up()
        found = relations.list_relations(call.shell.state, request.framework, request.agent)
        for page in pages(found.rows):
            await call.write(api.ListRelationsResponse(relations=page, incomplete=found.incomplete))

    @rpc
    async def Explain(self, request: api.ExplainRequest, call: Call) -> api.ExplainResponse:
        await call.shell.catch_up()
        state = call.shell.state
        if request.id:
            return explanation.explain_subject(state, find(state, request.id))
        request.role = request.role or permitted_role(call.principal, "")
        request.user = _user(call, request.user)
        return explanation.explain_hypothetical(state, request)

    @rpc
    async def ListRoles(self, _: object, call: Call) -> api.ListRolesResponse:
        given = (role for each in call.shell.registry.principals.values() for role in each.roles)
        return api.ListRolesResponse(roles=roles.list_roles(call.shell.state, given))

    @rpc
    async def SetRole(self, request: api.SetRoleRequest, call: Call) -> api.SetRoleResponse:
        shell = call.shell
        role = roles.changed_settings(shell.state, request)
        shell.apply(events.RoleSet(role))
        call.audit("set role", role.name, role.model_dump_json(exclude_defaults=True))
        return api.SetRoleResponse(
            role=roles.describe_roles(shell.state, [role.name])[0],
            warnings=roles.warnings(shell.state, role),
        )

    @rpc
    async def ListPools(self, _: object, call: Call) -> api.ListPoolsResponse:
        return api.ListPoolsResponse(pools=parties.describe_pools(call.shell.state))

    @rpc
    async def Drain(self, request: api.DrainRequest, call: Call) -> api.DrainResponse:
        agent = find_agent(call.shell.state, request.agent)
        call.shell.apply(events.Drained(agent.info.id, request.reason))
        call.audit("drain", agent.info.name, request.reason)
        return api.DrainResponse(tasks=len(agent.tasks))

    @rpc
    async def Undrain(self, request: api.UndrainRequest, call: Call) -> api.UndrainResponse:
        agent = find_agent(call.shell.state, request.agent)
        call.shell.apply(events.Undrained(agent.info.id))
        call.audit("undrain", agent.info.name)
        return api.UndrainResponse()

    @rpc
    async def RemoveAgent(
        self, request: api.RemoveAgentRequest, call: Call
    ) -> api.RemoveAgentResponse:
        agent = find_agent(call.shell.state, request.agent)
        lost = len(agent.tasks)
        call.shell.apply(events.AgentRemoved(agent.info.id, "an operator removed it"))
        call.audit("remove agent", agent.info.name, f"{lost} tasks lost")
        return api.RemoveAgentResponse(lost_tasks=lost)


def _user(call: Call, claimed: str) -> str:
    """Operators may share one token, and so say who they are."""
    return claimed if claimed and call.principal.kind is Kind.OPERATOR else call.principal.id


def _kill(call: Call, subject: Subject) -> int:
    """Return how many tasks were pending or live."""
    shell = call.shell
    match subject:
        case Job():
            stopped = subject.pending + subject.live
            shell.apply(events.JobKilled(subject.id))
        case Task() if subject.job_id:
            stopped = int(subject.requeued or not subject.status.state.terminal)
            shell.apply(events.JobKilled(subject.job_id, subject.index))
        case Task():
            stopped = int(not subject.status.state.terminal)
            if stopped and subject.framework_id in shell.state.frameworks:
                shell.apply(events.KillAsked(subject.framework_id, subject.name))
        case Unplaced(job) if job.count > 1:
            raise Invalid(f"task {id_of(subject)} has not started; kill job {job.id} instead")
        case Unplaced(job):
            stopped = _kill(call, job)
        case Framework() if subject.info.runs_jobs:
            jobs = [
                job
                for job in shell.state.jobs.values()
                if job.ended_ms is None and runner_id(job.user, job.role) == subject.info.id
            ]
            stopped = sum(_kill(call, job) for job in jobs if owns(call.principal, job.principal))
        case Framework():
            stopped = sum(not task.status.state.terminal for task in subject.tasks.values())
            shell.apply(events.TornDown(subject.info.id, f"{call.principal.id} removed it"))
    return stopped


def _record_id(subject: Job | Task | Unplaced) -> str:
    """The record that changes whenever `subject` starts or ends."""
    if isinstance(subject, Task):
        return subject.job_id or subject.id
    return subject.job.id if isinstance(subject, Unplaced) else subject.id
