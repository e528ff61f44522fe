"""A live picture under the story on a terminal, and a line of figures now and then elsewhere."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.padding import Padding
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from offerd.core.status import TaskState
from offerd.demo.lending_stage import ADVERTISED_MIB, HOST_MIB, LOAN_ASKS_MIB, LendingScene
from offerd.demo.stage import AGENT_CPUS, AGENTS, Host, Scene

_COLORS = ("cyan", "magenta")
_WIDTH = 80
_LINE_SECONDS = 1


class Display:
    def __init__(self, console: Console, live: Live | None, weights: Mapping[str, int]) -> None:
        self._console = console
        self._live = live
        self._colors = dict(zip(weights, _COLORS, strict=True))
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

    def draw(self, scene: Scene) -> None:
        if self._live:
            self._live.update(self._picture(scene), refresh=True)
        elif scene.frameworks and self.seconds >= self._next_line_at:
            self._log(self._line(scene))

    def draw_lending(self, scene: LendingScene) -> None:
        if self._live:
            self._live.update(self._frame(_lending_table(scene)), refresh=True)
        elif self.seconds >= self._next_line_at:
            running, waiting = scene.count(TaskState.RUNNING), scene.count(TaskState.PENDING)
            self._log(
                f"firm {scene.firm_mib:3.0f} MiB  revocable {scene.loans_mib:3.0f} MiB  |  "
                f"{running} running  {waiting} waiting  {len(scene.evictions)} evicted"
            )

    def _log(self, line: str) -> None:
        if line != self._last_line:
            self._last_line, self._next_line_at = line, self.seconds + _LINE_SECONDS
            self._console.print(f"   {self.seconds:3.0f} s  {line}", soft_wrap=True)

    def _line(self, scene: Scene) -> str:
        known = {name: each.dominant_share for name, each in scene.frameworks.items()}
        shares = (f"{name} {known.get(name, 0):4.0%}" for name in self._colors)
        hosts = (
            f"{host.name} {host.booked}/{AGENT_CPUS}{' GATED' if host.gate_reason else ''}"
            for host in scene.hosts.values()
        )
        return "  ".join([*shares, "|", *hosts])

    def _picture(self, scene: Scene) -> Padding:
        frameworks = _table("framework", "weight", "dominant share", "", "running", "waiting")
        for name, color in self._colors.items():
            if each := scene.frameworks.get(name):
                frameworks.add_row(
                    Text(name, color),
                    f"{each.weight:g}",
                    _bar(each.dominant_share, AGENT_CPUS * len(AGENTS), color),
                    f"{each.dominant_share:4.0%}",
                    str(each.running),
                    str(each.pending),
                )
        agents = _table("agent    ", "tasks", "measured CPU load", "", "gate")
        for host in scene.hosts.values():
            color = "red" if host.gate_reason else "green"
            agents.add_row(
                host.name,
                self._slots(host),
                _bar(host.load or 0, 17, color),
                "   ?" if host.load is None else f"{host.load:4.0%}",
                Text("turns work away" if host.gate_reason else "open", color),
            )
        return self._frame(Group(frameworks, "", agents))

    def _frame(self, body: RenderableType) -> Padding:
        panel = Panel(body, title=f"{self.seconds:.0f} s", title_align="right", border_style="dim")
        return Padding(panel, (1, 0, 0, 0))

    def _slots(self, host: Host) -> Text:
        taken = [("■ " * host.tasks[name], color) for name, color in self._colors.items()]
        return Text.assemble(*taken, ("· " * (AGENT_CPUS - host.tasks.total()), "dim"))


def _lending_table(scene: LendingScene) -> Table:
    table = _table(
        "tasks", "booked", f"memory in use, of {HOST_MIB} MiB", "   ", "running", "evicted"
    )
    firm = int(scene.firm is not None and scene.firm.state is TaskState.RUNNING)
    loans = scene.count(TaskState.RUNNING)
    rows = (
        ("firm", "green", firm, ADVERTISED_MIB, scene.firm_mib, ""),
        ("revocable", "yellow", loans, LOAN_ASKS_MIB, scene.loans_mib, str(len(scene.evictions))),
    )
    for name, color, count, asks_mib, used_mib, evicted in rows:
        bar = _bar(used_mib / HOST_MIB, 25, color)
        booked, used = str(count * asks_mib), f"{used_mib:3.0f}"
        table.add_row(Text(name, color), booked, bar, used, str(count), evicted)
    return table


def _table(*titles: str) -> Table:
    return Table(*titles, box=None, header_style="dim")


def _bar(fraction: float, width: int, color: str) -> Text:
    filled = round(min(fraction, 1) * width)
    return Text.assemble(("━" * filled, color), ("─" * (width - filled), "bright_black"))


@contextmanager
def open_display(weights: Mapping[str, int], quietly: bool) -> Iterator[Display]:
    console = Console(quiet=quietly, highlight=False, markup=False)
    console.width = min(console.width, _WIDTH)
    if console.is_interactive and console.encoding.startswith("utf") and not quietly:
        with Live(console=console, auto_refresh=False) as live:
            yield Display(console, live, weights)
    else:
        yield Display(console, None, weights)
