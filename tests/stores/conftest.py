import secrets

import pytest

from offerd.master.config import EtcdSettings
from tests.etcd import Etcd


@pytest.fixture(scope="session")
def three_members(tmp_path_factory):
    with Etcd(tmp_path_factory.mktemp("etcd"), 3) as etcd:
        yield etcd


@pytest.fixture
def etcd(three_members):
    """It is shared, so members that an earlier test killed are started again."""
    if len(three_members.processes) < 3:
        three_members.start()
    return three_members


@pytest.fixture
def settings(etcd):
    """A prefix of the test's own, and a lease that a busy machine does not miss."""
    return EtcdSettings(endpoints=etcd.endpoints, prefix=f"/{secrets.token_hex(4)}", lease=30)
