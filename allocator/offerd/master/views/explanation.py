"""Puts the question "why is it waiting?" to the core's placement."""

from dataclasses import asdict

from offerd import wire
from offerd.core.books.parties import Framework, Seat
from offerd.core.books.records import Job, Task
from offerd.core.handlers.jobs import runner_id
from offerd.core.handlers.requests import check_wish
from offerd.core.names import DEFAULT_ROLE, check_role
from offerd.core.placement.ask import Ask
from offerd.core.placement.explain import explain
from offerd.core.resources import Resources
from offerd.core.state import State
from offerd.errors import Invalid
from offerd.master.lookup import Subject, Unplaced
from offerd.v1 import operator_pb2

_NOT_WAITING = "nothing is waiting; of one more such task, "


def explain_subject(state: State, subject: Subject) -> operator_pb2.ExplainResponse:
    match subject:
        case (Job() as job) | Unplaced(job):
            runner = state.frameworks[runner_id(job.user, job.role)]
            ask = Ask(
                job.shape, job.role, runner.seats[job.role], job.rules, runner.requests.get(job.id)
            )
            return explain_ask(state, ask, job.pending, "" if job.pending else _NOT_WAITING)
        case Task():
            shape = Resources(dict(subject.resources.counts))
            preface = f"the task is {subject.status.state}; of one more like it, "
            return explain_ask(state, Ask(shape, subject.role), preface=preface)
        case Framework():
            seats = list(subject.seats.values())
            return _explain_seat(state, next((each for each in seats if each.waiting), seats[0]))


def explain_hypothetical(
    state: State, request: operator_pb2.ExplainRequest
) -> operator_pb2.ExplainResponse:
    shape, rules = wire.decode_resources(request.resources), wire.decode_rules(request.rules)
    role = check_role(request.role or DEFAULT_ROLE)
    check_wish(state, shape, role, rules)
    runner = state.frameworks.get(runner_id(request.user, role))
    return explain_ask(state, Ask(shape, role, runner.seats[role] if runner else None, rules))


def _explain_seat(state: State, seat: Seat) -> operator_pb2.ExplainResponse:
    framework = seat.framework
    preface = "" if framework.connected else "the framework is disconnected; otherwise, "
    if seat.waiting:
        return explain_ask(state, Ask.of(seat, seat.waiting[0]), seat.pending, preface)
    if framework.info.declares_requests:
        raise Invalid(f"framework {framework.info.name!r} has no request that waits for an offer")
    if seat.suppressed:
        preface = "the framework has suppressed its offers; otherwise, "
    # A classic framework names no shape, so ask about the least that it could be offered.
    least = framework.info.minimum_offer or state.settings.minimum_offer or Resources({"cpus": 1})
    return explain_ask(state, Ask(least, seat.role, seat), preface=preface)


def explain_ask(
    state: State, ask: Ask, pending: int = 0, preface: str = ""
) -> operator_pb2.ExplainResponse:
    fields = asdict(explain(state, ask))
    fields["summary"] = preface + fields["summary"]
    return operator_pb2.ExplainResponse(
        resources=wire.encode_resources(ask.shape),
        role=ask.role,
        rules=wire.encode_rules(ask.rules),
        pending=pending,
        **fields,
    )
