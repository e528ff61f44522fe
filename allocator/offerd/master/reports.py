"""An agent's load report, as the core takes it."""

from offerd.core.events import LoadReported
from offerd.core.gate.load import Contention, History, Summary
from offerd.v1.agent_pb2 import LoadReport
from offerd.wire import given_fields

_Parts = dict[str, float]  # By launch.


def decode_load(agent_id: str, report: LoadReport) -> LoadReported:
    """It runs for every report, so it reads each field once."""
    cpus: tuple[_Parts, _Parts] = {}, {}  # Of firm tasks, and of revocable ones.
    mem: tuple[_Parts, _Parts] = {}, {}
    past_cpus, past_mem = {}, {}
    for each in report.launches:
        launch_id, revocable = each.launch_id, each.revocable
        cpus[revocable][launch_id], mem[revocable][launch_id] = each.cpus, each.mem
        past_cpus[launch_id], past_mem[launch_id] = each.history_cpus, each.history_mem
    summaries = {
        name: Summary(now.capacity, now.mean, now.deviation, now.forecast, *parts)
        for name, now, parts in (("cpus", report.cpus, cpus), ("mem", report.mem, mem))
        if name in report
    }
    histories = {
        name: History(past.mean, past.deviation, past.peak, past.latest, parts)
        for name, past, parts in (
            ("cpus", report.cpus_history, past_cpus),
            ("mem", report.mem_history, past_mem),
        )
        if f"{name}_history" in report
    }
    known = given_fields(report.contention)
    contention = Contention(**known) if known else None
    return LoadReported(agent_id, summaries, contention, report.busy_gpus, histories)
