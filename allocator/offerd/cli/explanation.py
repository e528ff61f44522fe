"""Words the answer to "why is it waiting?"."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from offerd.cli.text import amounts, plural, printable

if TYPE_CHECKING:
    from offerd.client.views import Explanation


def explain_fully(explanation: Explanation) -> str:
    lines = [explanation.summary]
    if explanation.resources:
        need = f"Each task needs {amounts(explanation.resources)}, in role {explanation.role}"
        waiting = f"; {explanation.pending:,} pending" if explanation.pending else ""
        lines.append(f"{need}{waiting}.")
    sections = {
        "Fits on:": [
            f"{place.agent}: {plural(place.fits, 'task')}, score {place.score:.2f}"
            for place in explanation.placements
        ],
        "Rejected by:": list(_rejections(explanation)),
        "What would help:": list(explanation.advice),
    }
    for title, entries in sections.items():
        if entries:
            lines += ["", title, *(f"  {entry}" for entry in entries)]
    return "\n".join(map(printable, lines))


def explain_briefly(explanation: Explanation) -> str:
    details = [*_rejections(explanation), *explanation.advice]
    return "\n  ".join(map(printable, [explanation.summary, *details]))


def _rejections(explanation: Explanation) -> Iterator[str]:
    for predicate, agents in explanation.rejected.items():
        for rejection in explanation.rejections:
            if rejection.predicate == predicate:
                unnamed = rejection.agents - len(rejection.examples)
                names = ", ".join(rejection.examples) + (
                    f" and {unnamed:,} more" if unnamed else ""
                )
                yield f"{predicate} ({names}): {rejection.message}"
                agents -= rejection.agents
        if agents > 0:
            yield f"{predicate}: {plural(agents, 'other agent')}"
