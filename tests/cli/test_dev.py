"""What `offerd dev` tells a newcomer."""

import re

import pytest

from offerd import Connection
from tests.cli.shell import background, refusal

ANY_PORTS = ("--listen", "127.0.0.1:0", "--http", "127.0.0.1:0")


@pytest.fixture
def home(cluster, tmp_path):
    """A user with no cluster yet."""
    del cluster.env["OFFERD_CONNECTION"]
    cluster.env |= {"XDG_CONFIG_HOME": f"{tmp_path}/config", "XDG_STATE_HOME": f"{tmp_path}/state"}
    return cluster


def test_a_plain_dev_is_found_unaided_and_runs_once(home, tmp_path):
    flags = ("--agents", 0, "--mesos-listen", "127.0.0.1:0")
    with background(home, tmp_path, "dev", *ANY_PORTS, *flags) as dev:
        dev.await_text("offerd run")
        connection = Connection.read(tmp_path / "state/offerd/dev/connection.toml")
        assert "export" not in dev.stdout
        assert f"Mesos API: {connection.mesos}\n" in dev.stdout
        assert home.json("agents") == []
        second = home.process("dev", "--listen", connection.masters[0], "--http", "127.0.0.1:0")
        assert "is running already" in refusal(second)


def test_beside_a_real_clusters_file_it_says_how_to_reach_its_own(home, tmp_path):
    (tmp_path / "config/offerd").mkdir(parents=True)
    Connection(("127.0.0.1:1",), "token").write(tmp_path / "config/offerd/connection.toml")
    flags = ("--resources", "cpus:1;mem:1G")
    with background(home, tmp_path, "dev", *ANY_PORTS, *flags) as dev:
        dev.await_text("offerd run")
        assert "It has 1 agent, with cpus:1;mem:1G each." in dev.stdout
        [file] = re.findall("export OFFERD_CONNECTION=(.*)", dev.stdout)
        assert home.cli("frameworks", "--connection", file).returncode == 0
