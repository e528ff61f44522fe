"""The page of a usage replay."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from offerd.sim.report import plots
from offerd.sim.report.page import page, section
from offerd.sim.timeline import Floats
from offerd.sim.traces.usage import STEP_MS
from offerd.sim.usage.cluster import Course
from offerd.sim.usage.score import Score


def render_usage_page(title: str, course: Course, score: Score) -> str:
    edges_ms = np.arange(len(course.running) + 1.0) * STEP_MS

    def plot(series: Mapping[str, Floats]) -> str:
        return plots.svg(partial(plots.utilization, edges_ms, series))

    def by_resource(parts: Floats) -> str:
        return plot({"cpus": parts[:, 0], "mem": parts[:, 1]})

    revoked = course.evictions.cumsum() / np.maximum(course.launches.cumsum(), 1)
    sections = [
        section("Booked", "Requests, as a part of the cluster.", by_resource(course.booked)),
        section("Used", "The mean over all agents.", by_resource(course.used.mean(axis=1))),
        section("Fullest agent", "Before it evicts.", by_resource(course.used.max(axis=1))),
        section("Revoked", "Evictions over launches so far.", plot({"revoked": revoked})),
    ]
    return page(title, " ".join([*score.sentences, "The first day is not scored."]), sections)
