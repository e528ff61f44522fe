"""Each framework's share, and each agent's tasks and load."""

from rich.console import Group
from rich.table import Table
from rich.text import Text

from offerd.demo.sharing_stage import AGENT_CPUS, HEAVY, LIGHT, SLOTS, AgentScene, SharingScene
from offerd.demo.sketch import Sketch, bar, table

COLORS = {HEAVY: "cyan", LIGHT: "magenta"}


def sketch_sharing(scene: SharingScene) -> Sketch:
    picture = Group(_frameworks(scene), "", _agents(scene))
    return Sketch(picture, _line(scene) if scene.frameworks else "")


def _line(scene: SharingScene) -> str:
    known = {name: each.dominant_share for name, each in scene.frameworks.items()}
    shares = (f"{name} {known.get(name, 0):4.0%}" for name in COLORS)
    agents = (
        f"{agent.name} {agent.booked}/{AGENT_CPUS}{' GATED' if agent.gate_reason else ''}"
        for agent in scene.agents.values()
    )
    return "  ".join([*shares, "|", *agents])


def _frameworks(scene: SharingScene) -> Table:
    rows = table("framework", "weight", "share", "", "running", "waiting")
    for name, color in COLORS.items():
        if each := scene.frameworks.get(name):
            rows.add_row(
                Text(name, color),
                f"{each.weight:g}",
                bar(each.dominant_share, SLOTS, color),
                f"{each.dominant_share:4.0%}",
                str(each.running),
                str(each.pending),
            )
    return rows


def _agents(scene: SharingScene) -> Table:
    rows = table("agent    ", "tasks", "measured CPU load", "", "new work")
    for agent in scene.agents.values():
        color = "red" if agent.gate_reason else "green"
        rows.add_row(
            agent.name,
            _slots(agent),
            bar(agent.load or 0, 17, color),
            "   ?" if agent.load is None else f"{agent.load:4.0%}",
            Text("turned away" if agent.gate_reason else "welcome", color),
        )
    return rows


def _slots(agent: AgentScene) -> Text:
    taken = [("■ " * agent.tasks[name], color) for name, color in COLORS.items()]
    return Text.assemble(*taken, ("· " * (AGENT_CPUS - agent.tasks.total()), "dim"))
