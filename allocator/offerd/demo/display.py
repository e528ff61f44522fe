"""A live picture under the story on a terminal, and a line of figures now and then elsewhere."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from rich.console import Console
from rich.live import Live
from rich.padding import Padding
from rich.panel import Panel
from rich.text import Text

from offerd.demo.sketch import Sketch

_WIDTH = 80
_LINE_SECONDS = 1


class Display:
    def __init__(self, console: Console, live: Live | None, colors: Mapping[str, str]) -> None:
        self._console = console
        self._live = live
        self._colors = colors  # Of names, wherever the story says them.
        self._started_at = time.monotonic()
        self._last_line = ""
        self._next_line_at = 0.0

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started_at

    def heading(self, text: str) -> None:
        self._console.print(Text(f"\n{text}", style="bold"))

    def say(self, text: str, style: str = "") -> None:
        line = Text(text, style=style)
        for name, color in self._colors.items():
            line.highlight_regex(rf"\b{name}\b", color)
        for part in line.wrap(self._console, self._console.width - 3):
            part.rstrip()
            self._console.print(Padding(part, (0, 0, 0, 3), expand=False))

    def confirm(self, text: str) -> None:
        self.say(f"Seen: {text}", "green")

    def show(self, sketch: Sketch) -> None:
        if self._live:
            title = f"{self.seconds:.0f}s"
            panel = Panel(sketch.picture, title=title, title_align="right", border_style="dim")
            self._live.update(Padding(panel, (1, 0, 0, 0)), refresh=True)
        elif sketch.line not in ("", self._last_line) and self.seconds >= self._next_line_at:
            self._last_line, self._next_line_at = sketch.line, self.seconds + _LINE_SECONDS
            self._console.print(f"   {self.seconds:3.0f}s  {sketch.line}", soft_wrap=True)


@contextmanager
def open_display(colors: Mapping[str, str], quietly: bool) -> Iterator[Display]:
    console = Console(quiet=quietly, highlight=False, markup=False)
    console.width = min(console.width, _WIDTH)
    if console.is_interactive and console.encoding.startswith("utf") and not quietly:
        with Live(console=console, auto_refresh=False) as live:
            yield Display(console, live, colors)
    else:
        yield Display(console, None, colors)
