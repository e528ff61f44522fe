"""What a moment of the story is drawn with."""

from typing import NamedTuple

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text


class Sketch(NamedTuple):
    picture: RenderableType  # For a terminal.
    line: str  # For a file or a pipe. Empty: there is nothing to say yet.


def table(*titles: str) -> Table:
    return Table(*titles, box=None, header_style="dim")


def bar(fraction: float, width: int, color: str) -> Text:
    filled = round(min(fraction, 1) * width)
    return Text.assemble(("━" * filled, color), ("─" * (width - filled), "bright_black"))
