"""A progress bar on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from offerd.sim.engine import Observer
from offerd.sim.workload import Run


@dataclass(frozen=True, slots=True)
class _StartCounter:
    advance: Callable[[int], None]

    def started(self, run: Run) -> None:
        if not run.rank:
            self.advance(run.batch.rules.at_once)

    def ended(self, run: Run) -> None:
        pass


@contextmanager
def progress_bar(tasks: int | None) -> Iterator[Observer]:
    """Count tasks as they start."""
    with counter("Tasks started", tasks) as advance:
        yield _StartCounter(advance)


@contextmanager
def counter(label: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """It shows only on a terminal, and while it runs."""
    console = Console(stderr=True)
    with Progress(
        *(label, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()),
        console=console,
        refresh_per_second=4,
        transient=True,
        disable=not console.is_interactive,
    ) as progress:
        yield partial(progress.advance, progress.add_task("", total=total))
