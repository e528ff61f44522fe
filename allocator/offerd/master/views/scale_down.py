"""The latest advice on which agents could go."""

from offerd.core.books.parties import Agent
from offerd.core.durations import format_duration
from offerd.core.state import State
from offerd.master.lookup import id_of
from offerd.v1.operator_pb2 import Verdict


def removable(state: State, unneeded_ms: int) -> list[Agent]:
    since = state.unneeded.since_ms
    return [agent for agent in since if state.now_ms - since[agent] >= unneeded_ms]


def verdicts(state: State, unneeded_ms: int) -> list[Verdict]:
    advice, ready = state.unneeded.advice, set(removable(state, unneeded_ms))
    rows = [
        Verdict(agent=agent.info.name, cause=cause, message=message)
        for agent, (cause, message) in advice.staying.items()
    ]
    for agent, moves in advice.moves.items():
        since_ms = state.unneeded.since_ms.get(agent, state.now_ms)
        row = Verdict(
            agent=agent.info.name,
            removable=agent in ready,
            unneeded_since=since_ms / 1000,
            moves={id_of(task): destination.info.name for task, destination in moves.items()},
            revocable_tasks=len(agent.loans),
        )
        if not row.removable:
            so_far = format_duration((state.now_ms - since_ms) // 1000 * 1000)
            row.cause = "too soon"
            row.message = f"it has been unneeded for {so_far} of {format_duration(unneeded_ms)}"
        rows.append(row)
    return sorted(rows, key=lambda row: (not row.removable, row.agent))
