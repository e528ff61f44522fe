import pytest

from tests.live import Cluster


@pytest.fixture(scope="module")
def module_cluster(tmp_path_factory):
    """A cluster that the tests of a module share, with nothing started yet."""
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster
