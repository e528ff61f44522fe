import pytest

from offerd import Client


@pytest.fixture
def client(running_cluster):
    with Client(running_cluster.connection) as client:
        yield client
