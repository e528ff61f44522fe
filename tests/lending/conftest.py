import pytest

from tests.agent.scripted import agent_of, serving
from tests.lending.support import TERMS


@pytest.fixture
async def master(tmp_path):
    """A scripted master that lends."""
    async with serving() as master:
        master.terms.lending.CopyFrom(TERMS)
        yield master
    if (tmp_path / "lasting").exists():  # Take over whatever a test left running, and stop it.
        async with serving() as other, agent_of(other, tmp_path / "lasting"):
            pass
