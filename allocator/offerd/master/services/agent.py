"""The agents' stream."""

import logging
from functools import partial

from offerd import wire
from offerd.core import events
from offerd.core.books.records import AgentInfo
from offerd.core.gate.load import GATED, Contention, Summary
from offerd.core.status import Reason, TaskState
from offerd.errors import Invalid
from offerd.master.output import OutputRelay
from offerd.master.services.guard import Context, rpc
from offerd.master.shell import Shell
from offerd.v1 import agent_pb2, agent_pb2_grpc
from offerd.version import VERSION

log = logging.getLogger(__name__)


class AgentService(agent_pb2_grpc.AgentServiceServicer):
    def __init__(self, shell: Shell, relay: OutputRelay) -> None:
        self._shell = shell
        self._relay = relay

    @rpc
    async def Connect(self, _: object, context: Context) -> None:
        first = await context.read()
        if not isinstance(first, agent_pb2.ConnectRequest) or not first.HasField("register"):
            raise Invalid("an agent's first message must hold its registration")
        shell, info = self._shell, _decode_info(first.register)
        shell.apply(events.AgentRegistered(info, first.register.launch_ids))
        stream = shell.agents.attach(info.id)
        log.info("agent connected", extra={"agent": info.name, "resources": str(info.resources)})
        try:
            shell.agents.draft(info.id).registered.CopyFrom(self._terms())
            self._receive(info.id, first)
            await stream.run(context, partial(self._receive, info.id))
        finally:
            stream.close(None)
            if shell.agents.detach(info.id, stream):
                self._part(info, first.register.transient)

    def _part(self, info: AgentInfo, transient: bool) -> None:
        shell = self._shell
        shell.apply(events.AgentDisconnected(info.id))
        if transient and not shell.state.agents.by_id[info.id].tasks:
            shell.apply(events.AgentRemoved(info.id, "it stopped"))
            log.info("agent left", extra={"agent": info.name})
        else:
            log.warning("agent disconnected", extra={"agent": info.name})

    def _terms(self) -> agent_pb2.Registered:
        shell = self._shell
        return agent_pb2.Registered(
            epoch=shell.state.epoch,
            version=VERSION,
            report_seconds=shell.config.report_ms / 1000,
            heartbeat_seconds=shell.agents.heartbeat_seconds,
            window_seconds=shell.config.gate.window_ms / 1000,
        )

    def _receive(self, agent_id: str, message: agent_pb2.ConnectRequest) -> None:
        for update in message.updates:
            event = events.LaunchUpdated(
                agent_id, update.launch_id, wire.decode_status(update.status)
            )
            self._time_launch(event)
            self._shell.apply(event)
        if message.HasField("load"):
            self._shell.apply(_decode_load(agent_id, message.load))
        for chunk in message.output:
            self._relay.receive(agent_id, chunk)

    def _time_launch(self, event: events.LaunchUpdated) -> None:
        """A short task's first update may be its last."""
        task, status = self._shell.state.tasks.get(event.launch_id), event.status
        started = status.state is TaskState.RUNNING or status.reason == Reason.EXITED
        if task and task.status.state is TaskState.STAGING and started:
            waited_ms = self._shell.now_ms() - task.launched_ms
            self._shell.metrics.launch_seconds.observe(waited_ms / 1000)


def _decode_info(message: agent_pb2.Register) -> AgentInfo:
    return AgentInfo(
        id=message.agent_id,
        name=message.name,
        resources=wire.decode_resources(message.resources),
        hostname=message.hostname,
        attributes=dict(message.attributes),
        version=message.version,
    )


def _decode_load(agent_id: str, report: agent_pb2.LoadReport) -> events.LoadReported:
    summaries = {}
    for name in GATED:
        if report.HasField(name):
            each = getattr(report, name)
            by_task = {launch.launch_id: getattr(launch, name) for launch in report.launches}
            summaries[name] = Summary(
                each.capacity, each.mean, each.deviation, each.forecast, by_task
            )
    known = {field.name: value for field, value in report.contention.ListFields()}
    contention = Contention(**known) if known else None
    return events.LoadReported(agent_id, summaries, contention, report.busy_gpus)
