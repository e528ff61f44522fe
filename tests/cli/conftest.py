import pytest

from offerd.client.blocking import Client
from tests.cli.shell import Site


@pytest.fixture
def cluster(tmp_path):
    with Site(tmp_path) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def running_cluster(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.start_master()
        cluster.start_agent()
        yield cluster


@pytest.fixture
def client(running_cluster):
    """A client of the module's cluster, which leaves nothing running for the next test."""
    with Client(running_cluster.connection) as client:
        yield client
        for job in {task.job_id for task in client.tasks().tasks if not task.state.terminal}:
            client.kill(job)
            client.wait(job)
