"""What the demo does, and what it must see happen."""

from dataclasses import dataclass, field
from statistics import fmean

from offerd.demo import lending_stage
from offerd.demo.audience import Audience
from offerd.demo.display import Display, open_display
from offerd.demo.lending_story import LendingStory, LendingSummary
from offerd.demo.stage import AGENT_CPUS, AGENTS, LOADED_AGENT, WINDOW_SECONDS, Scene, Stage
from offerd.demo.theatre import REPORT_SECONDS, open_theatre
from offerd.demo.workload import SLEEP_SECONDS
from offerd.errors import OfferdError
from offerd.together import running

HEAVY, LIGHT = "trainer", "indexer"
WEIGHTS = {HEAVY: 2, LIGHT: 1}
SLOTS = AGENT_CPUS * len(AGENTS)

_HOLD_SECONDS = SLEEP_SECONDS[1]  # So every slot is given out again meanwhile.
_SHARE_TOLERANCE = 0.05


@dataclass(slots=True)
class Summary:
    """What was observed, filled in as the story goes."""

    ok: bool = False
    failure: str = ""
    seconds: float = 0
    weights: dict[str, int] = field(default_factory=WEIGHTS.copy)
    shares: dict[str, float] = field(default_factory=dict)  # Means, once they had converged.
    loaded_agent: str = LOADED_AGENT
    gate_reason: str = ""
    started_under_load: dict[str, int] = field(default_factory=dict)  # Tasks, by agent.
    finished: dict[str, int] = field(default_factory=dict)
    lending: LendingSummary = field(default_factory=LendingSummary)


async def tell(summary: Summary, quietly: bool) -> None:
    with open_display(WEIGHTS, quietly) as display:
        try:
            async with open_theatre(gate={"window": WINDOW_SECONDS}) as theatre:
                await Story(Stage(theatre), display, summary).play()
            async with open_theatre(**lending_stage.SETTINGS) as theatre:
                stage = lending_stage.LendingStage(theatre)
                await LendingStory(stage, display, summary.lending).play()
        except OfferdError as error:
            summary.failure = str(error)
        summary.seconds = round(display.seconds, 1)
    if not summary.failure:
        summary.ok = True
        tasks = sum(summary.finished.values()) + len(summary.lending.attempts) + 1
        display.heading(f"{tasks} tasks ran in {summary.seconds:.0f} s")
        display.say("Every process is stopped, and every file removed. For a cluster of your own:")
        display.say("offerd dev, and then offerd run -- echo hello", "bold")


class Story:
    def __init__(self, stage: Stage, display: Display, summary: Summary) -> None:
        self._stage = stage
        self._display = display
        self._summary = summary
        self._audience = Audience(stage.look, display.draw)

    async def play(self) -> None:
        await self._start_cluster()
        await self._fill_with_one()
        await self._share_between_two()
        await self._load_one_host()
        await self._unload_it()
        self._summary.finished = dict(sorted(self._stage.workload.finished.items()))

    async def _start_cluster(self) -> None:
        master = self._stage.connection.masters[0]
        self._display.heading(f"offerd: a master on {master}, and {len(AGENTS)} agents")
        self._display.say(
            f"The agents split this one machine. Each advertises {AGENT_CPUS} CPUs, and measures "
            "only its own tasks and the load that the demo puts on it. Tasks are real processes "
            f"that book 1 CPU and sleep for {SLEEP_SECONDS[0]} to {SLEEP_SECONDS[1]} s. To be "
            f"brief, load is averaged over {WINDOW_SECONDS} s instead of 30, and reported every "
            f"{REPORT_SECONDS} s instead of 5.",
            "dim",
        )
        await self._stage.start_agents()
        await self._audience.until(
            "every agent register", lambda scene: len(scene.hosts) == len(AGENTS)
        )

    async def _fill_with_one(self) -> None:
        self._display.heading("1. Nothing is left idle")
        self._display.say(f"The framework {LIGHT}, of weight {WEIGHTS[LIGHT]}, starts alone.")
        await self._stage.start_framework(LIGHT, WEIGHTS[LIGHT])
        await self._audience.until(
            f"{LIGHT} fill the cluster", lambda s: _running(s, LIGHT) == SLOTS
        )
        self._display.confirm(f"{LIGHT} holds all {SLOTS} CPUs.")
        await self._audience.watch(1)

    async def _share_between_two(self) -> None:
        self._display.heading("2. Shares follow weights")
        self._display.say(
            f"{HEAVY} joins, with weight {WEIGHTS[HEAVY]}. Nothing is killed: each CPU that comes "
            "free goes to whoever is furthest behind."
        )
        await self._stage.start_framework(HEAVY, WEIGHTS[HEAVY])
        due = {name: weight / sum(WEIGHTS.values()) for name, weight in WEIGHTS.items()}
        await self._audience.until(
            "the shares converge",
            lambda scene: all(_running(scene, name) == round(due[name] * SLOTS) for name in due),
        )
        scenes = await self._audience.watch(_HOLD_SECONDS)
        shares = self._summary.shares = {
            name: round(fmean(scene.frameworks[name].dominant_share for scene in scenes), 3)
            for name in WEIGHTS
        }
        held = f"{HEAVY} held {shares[HEAVY]:.0%} and {LIGHT} {shares[LIGHT]:.0%}"
        if any(abs(shares[name] - due[name]) > _SHARE_TOLERANCE for name in due):
            raise OfferdError(f"the shares did not follow the weights: {held}")
        self._display.confirm(f"over {_HOLD_SECONDS} s, {held}.")

    async def _load_one_host(self) -> None:
        self._display.heading("3. The gate protects a loaded host")
        self._display.say(
            f"Somebody starts a CPU burner on {LOADED_AGENT}, outside offerd. The books know "
            "nothing of it, but the agent measures it."
        )
        async with running(self._stage.burners.burn_one_core()):
            scene = await self._audience.until(
                f"the gate empty {LOADED_AGENT}", _is_emptied_by_gate
            )
            self._summary.gate_reason = scene.hosts[LOADED_AGENT].gate_reason
            self._display.say(f"Its {AGENT_CPUS} CPUs are now unbooked. `offerd explain` says why:")
            self._display.say(f"gate ({LOADED_AGENT}): {self._summary.gate_reason}", "yellow")
            before = self._stage.workload.started.copy()
            await self._audience.watch(_HOLD_SECONDS)
            started = self._stage.workload.started - before
        self._check_starts({name: started[name] for name in AGENTS})

    def _check_starts(self, started: dict[str, int]) -> None:
        self._summary.started_under_load = started
        counts = ", ".join(f"{count} on {name}" for name, count in started.items())
        if any((count == 0) != (name == LOADED_AGENT) for name, count in started.items()):
            raise OfferdError(f"work did not avoid {LOADED_AGENT} alone: tasks started {counts}")
        self._display.confirm(f"tasks started in the next {_HOLD_SECONDS} s: {counts}.")

    async def _unload_it(self) -> None:
        self._display.heading("4. The host comes back by itself")
        self._display.say("The burner stops. Work returns as its load fades from the window.")
        await self._audience.until(
            f"work return to {LOADED_AGENT}",
            lambda scene: scene.hosts[LOADED_AGENT].tasks.total() == AGENT_CPUS,
        )
        self._display.confirm(f"{LOADED_AGENT} runs {AGENT_CPUS} tasks again.")


def _running(scene: Scene, name: str) -> int:
    return scene.frameworks[name].running if name in scene.frameworks else 0


def _is_emptied_by_gate(scene: Scene) -> bool:
    host = scene.hosts[LOADED_AGENT]
    return bool(host.gate_reason) and not host.booked
