import pytest

from offerd import Client
from tests.etcd import Etcd
from tests.live import Cluster
from tests.master.emulated import await_absence


@pytest.fixture
def client(running_cluster):
    with Client(running_cluster.connection) as client:
        yield client


@pytest.fixture(autouse=True)
def _spare_the_heap(monkeypatch):
    """A master in this process would freeze all of pytest's objects."""
    monkeypatch.setattr("offerd.master.server.tune_garbage_collector", lambda: None)


@pytest.fixture
def etcd(tmp_path):
    """It holds a hundredth of the usual quota."""
    with Etcd(tmp_path / "etcd", flags=[f"--quota-backend-bytes={2**31 // 100}"]) as etcd:
        yield etcd


@pytest.fixture(scope="module")
def shared_master(request, tmp_path_factory):
    """It has the module's `CONFIG`, the gate on, and no real agent."""
    with Cluster(tmp_path_factory.mktemp("shared")) as cluster:
        cluster.start_master(request.module.CONFIG, gate="on")
        yield cluster


@pytest.fixture
def admin(shared_master):
    """A client of the shared master, which each test finds without agents."""
    with Client(shared_master.connection) as client:
        yield client
        names = [agent.name for agent in client.agents()]
        await_absence(client, *names)
        for name in names:
            client.remove_agent(name)
