"""Frameworks declare what they want."""

from dataclasses import replace

from offerd.core.books.parties import Framework
from offerd.core.books.records import Request
from offerd.core.effects import Forget, Save
from offerd.core.events import RequestSet
from offerd.core.handlers import offers
from offerd.core.names import check_name
from offerd.core.resources import check_shape
from offerd.core.state import State
from offerd.errors import Invalid

MAX_REQUESTS = 1000
MAX_TOTAL = 10**15


def set_request(state: State, event: RequestSet) -> None:
    framework = state.framework(event.framework_id)
    request = framework.requests.get(event.name)
    if event.total:
        _check(state, framework, request, event)
        request = request or _add(state, framework, event)
    if request is None:
        return
    request.total = event.total
    if request.offered and request.unplaced < 0:
        for offer in reversed(list(framework.offers.values())):
            if offer.request is request and request.unplaced < 0:
                offers.rescind(state, offer, "its request was lowered")
                offers.count_decline(state, offer)
    offers.queue(state, framework.seats[request.role], request)
    if event.total:
        state.emit(Save(request))
    else:
        del framework.requests[event.name]
        state.emit(Forget(request))


def _check(state: State, framework: Framework, request: Request | None, event: RequestSet) -> None:
    check_name("request id", event.name)
    check_shape(event.shape)
    role = state.seat(framework, event.role).role
    if not 0 < event.total <= MAX_TOTAL:
        raise Invalid(f"a request's total must be from 0 to {MAX_TOTAL:.0e}")
    if request and (request.shape, request.role) != (event.shape, role):
        raise Invalid(
            f"request {event.name!r} is for {request.shape} in role {request.role!r}; "
            "use another id for another shape"
        )
    if not request and not framework.info.runs_jobs and len(framework.requests) >= MAX_REQUESTS:
        raise Invalid(f"a framework may have {MAX_REQUESTS} requests; cancel those it is done with")


def _add(state: State, framework: Framework, event: RequestSet) -> Request:
    if not framework.info.declares_requests:
        framework.info = replace(framework.info, declares_requests=True)
        state.emit(Save(framework.info))
        for seat in framework.seats.values():
            state.update_interest(seat)
    role = state.seat(framework, event.role).role
    request = Request(framework.info.id, event.name, role, event.shape, 0, state.next_serial())
    framework.requests[event.name] = request
    return request
