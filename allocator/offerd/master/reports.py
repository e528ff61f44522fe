"""An agent's load report, as the core takes it."""

from offerd.core.events import LoadReported
from offerd.core.gate.load import GATED, Contention, History, Summary
from offerd.v1.agent_pb2 import LoadReport
from offerd.wire import given_fields


def decode_load(agent_id: str, report: LoadReport) -> LoadReported:
    summaries, histories = {}, {}
    launches = list(report.launches)
    for name in GATED:
        if report.HasField(name):
            now = getattr(report, name)
            firm = {each.launch_id: getattr(each, name) for each in launches if not each.revocable}
            loans = {each.launch_id: getattr(each, name) for each in launches if each.revocable}
            summaries[name] = Summary(
                now.capacity, now.mean, now.deviation, now.forecast, firm, loans
            )
        if report.HasField("cpus_history" if name == "cpus" else "mem_history"):
            past = getattr(report, f"{name}_history")
            parts = {each.launch_id: getattr(each, f"history_{name}") for each in launches}
            histories[name] = History(past.mean, past.deviation, past.peak, past.latest, parts)
    known = given_fields(report.contention)
    contention = Contention(**known) if known else None
    return LoadReported(agent_id, summaries, contention, report.busy_gpus, histories)
