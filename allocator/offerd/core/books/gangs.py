"""Tasks that were launched together, and stand or fall together."""

from dataclasses import dataclass, field

from offerd.core.books.records import Task


@dataclass(eq=False, slots=True)
class Gang:
    members: list[Task] = field(default_factory=list)  # By rank.
    live: int = 0
    failed: bool = False
    env: dict[str, str] = field(default_factory=dict)  # What all are told, once it is worked out.
