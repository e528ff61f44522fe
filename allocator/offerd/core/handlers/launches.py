"""Turns offers into tasks."""

from collections.abc import Sequence

from offerd.core.books.parties import Framework, Offer
from offerd.core.books.records import Task
from offerd.core.effects import Save
from offerd.core.events import Accepted, Declined, TaskSpec
from offerd.core.handlers import offers, tasks
from offerd.core.names import check_name
from offerd.core.resources import EMPTY, Resources, take
from offerd.core.state import State
from offerd.errors import Invalid, StaleOffer

LAUNCH_ID_DIGITS = 16


def accept(state: State, event: Accepted) -> None:
    for task in book_tasks(state, event):
        tasks.launch(state, task)


def book_tasks(state: State, event: Accepted) -> list[Task]:
    """Check an accept, and put its tasks on the books. They have yet to be launched."""
    framework = state.framework(event.framework_id)
    held = _offers_to_combine(state, event)
    if not event.tasks:
        offers.decline(state, Declined(event.framework_id, event.offer_ids, event.refuse_ms))
        return []
    _check_names(framework, event.tasks)
    cuts, left = _cut(held, event.tasks)

    newest = max(held, key=lambda offer: offer.made_ms)
    seat, agent, request = newest.seat, newest.agent, newest.request
    if request:
        request.launched += len(cuts)
        state.emit(Save(request))
    used = unassigned = sum(cuts, EMPTY)
    for offer in held:
        kept = offer.resources.without(offer.resources.without(unassigned))
        offers.close(state, offer, offers.Outcome.ACCEPTED, kept)
        unassigned -= kept
    seat.forget_declines(agent)
    if left:
        offers.add_filter(state, seat, agent, newest.books.without(used), event.refuse_ms)
        state.cool(agent)
    return [
        _book_task(state, newest, spec, cut) for spec, cut in zip(event.tasks, cuts, strict=True)
    ]


def _offers_to_combine(state: State, event: Accepted) -> list[Offer]:
    held = offers.held_offers(state, event.framework_id, event.offer_ids)
    for offer_id in event.offer_ids:
        if offer_id not in state.offers:
            raise StaleOffer(f"offer {offer_id!r} has expired, or was rescinded or answered")
    if not held:
        raise Invalid("an accept must name an offer")
    if len({(offer.agent, offer.seat, offer.request) for offer in held}) > 1:
        raise Invalid("offers can be combined only within one agent, one role and one request")
    return held


def _check_names(framework: Framework, specs: Sequence[TaskSpec]) -> None:
    seen = set()
    for spec in specs:
        if check_name("task id", spec.name) in seen or spec.name in framework.tasks:
            raise Invalid(f"duplicate task id {spec.name!r}: another task still has it")
        seen.add(spec.name)


def _cut(held: Sequence[Offer], specs: Sequence[TaskSpec]) -> tuple[list[Resources], Resources]:
    """Return each task's resources, and what is left."""
    request = held[0].request
    if request and len(specs) > (room := sum(offer.task_count for offer in held)):
        raise Invalid(f"{len(specs)} tasks are beyond the offer, which is for {room}")
    left = sum((offer.resources for offer in held), EMPTY)
    cuts = []
    for spec in specs:
        shape = spec.resources or (request.shape if request else EMPTY)
        if not shape.scalars:
            raise Invalid(f"task {spec.name!r} must ask for some amount, such as 'cpus:0.5'")
        cut = take(left, shape)
        if cut is None:
            raise Invalid(
                f"task {spec.name!r} is beyond its offer: it needs {shape}, "
                f"and the offer has {left or 'nothing'} left"
            )
        cuts.append(cut)
        left -= cut
    return cuts, left


def _book_task(state: State, offer: Offer, spec: TaskSpec, resources: Resources) -> Task:
    framework, agent = offer.seat.framework, offer.agent
    task = Task(
        id=state.new_id(LAUNCH_ID_DIGITS, state.tasks),
        name=spec.name,
        framework_id=framework.info.id,
        framework_name=framework.info.name,
        role=offer.seat.role,
        agent_id=agent.info.id,
        agent_name=agent.info.name,
        resources=resources,
        launched_ms=state.now_ms,
        command=spec.command,
    )
    tasks.enter(state, task)
    state.used.record(framework, agent, resources.quantities, state.now_ms)
    state.emit(Save(task))
    return task
