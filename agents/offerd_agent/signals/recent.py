"""The signals over the window, as a report carries them. Time is an argument."""

from collections import deque
from collections.abc import Callable, Mapping
from statistics import fmean

from offerd.v1.agent_pb2 import Contention

_SHORTEST_SECONDS = 0.2  # Idle time comes in ticks.


class RecentSignals:
    def __init__(self, idle_clock: Callable[[], float], cores: float, parts: int) -> None:
        """An agent with `cores`, one of `parts` that split the host, has its part of the idling."""
        self._idle_clock = idle_clock
        self._cores = cores
        self._parts = parts
        self._idle: deque[tuple[float, float]] = deque()  # (at, idle seconds so far)
        self._figures: deque[tuple[float, Mapping[str, float]]] = deque()

    def add(self, now: float, figures: Mapping[str, float], span_seconds: float) -> None:
        self._figures.append((now, figures))
        try:
            self._idle.append((now, self._idle_clock()))
        except OSError:  # A core went offline.
            self._idle.clear()
        for series in (self._figures, self._idle):
            while series and series[0][0] < now - span_seconds:
                series.popleft()

    def contention(self) -> Contention:
        """A figure that the collector does not give now is unknown, whatever it gave before."""
        known = {
            name: fmean(figures[name] for _, figures in self._figures if name in figures)
            for name in (self._figures[-1][1] if self._figures else ())
        }
        if "idle" not in known and self._idle:
            (start, before), (end, after) = self._idle[0], self._idle[-1]
            if end - start >= _SHORTEST_SECONDS and after >= before:
                known["idle"] = min((after - before) / (end - start) / self._parts, self._cores)
        return Contention(**known)
