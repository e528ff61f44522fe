"""Which agents can go."""

from offerd.core.events import ScaleDownAdvised
from offerd.core.shrink.analysis import Analysis
from tests.core.harness import Harness


def advise(cluster):
    analysis = Analysis(cluster.state)
    for _ in analysis.steps():
        pass
    cluster.send(ScaleDownAdvised(analysis.advice))
    return analysis.advice


def test_failure_22_any_one_agent_can_go_and_two_cannot():
    cluster = Harness(scorer="spread")
    cluster.agents(3, "cpus:8")
    cluster.job("work", "cpus:1", count=12)
    advice = advise(cluster)
    ((agent, moves),) = advice.moves.items()
    assert set(moves) == set(agent.tasks.values())
    assert agent not in moves.values()
    assert len(advice.staying) == 2
