import signal
import sys

import pytest

from offerd_agent.launcher.protocol import SOCKET_NAME
from tests.agent.scripted import Daemons, agent_of, serving


@pytest.fixture(autouse=True)
def no_real_gpus(monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.fixture
async def master():
    """A scripted master with no agent yet."""
    async with serving() as master:
        yield master


@pytest.fixture
async def daemons(master, tmp_path):
    daemons = Daemons(master, tmp_path)
    yield daemons
    if daemons.agent and daemons.agent.poll() is None:
        await daemons.stop(signal.SIGTERM)
    if (daemons.work_dir / "launcher" / SOCKET_NAME).exists():
        # Take over whatever a test left running, and stop it.
        async with serving() as other, agent_of(other, daemons.work_dir):
            pass
