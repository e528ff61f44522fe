"""Unmodified Mesos clients against real masters and agents, where only loopback exists."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import pytest

from tests import live
from tests.etcd import Etcd
from tests.live import ROOT, Cluster, missing, shared, wait_until
from tests.netns import loopback_only

HERE = Path(__file__).parent
CLIENTS = ROOT / ".tools" / "mesos" / "bin"
MESOS = "127.0.0.1:5050"  # The namespace has every port free.
SETTINGS = '[mesos]\nlisten = "{}"\nanonymous = "guests"\n'


class SecludedCluster(Cluster):
    def agent_states(self):
        """Only the commands run in the namespace."""
        return {agent["name"]: agent["state"] for agent in self.json("agents")}


@contextmanager
def secluded(directory):
    """Yield a cluster with nothing started, and the way into its namespace."""
    if not (CLIENTS / "toil").exists():
        missing("the clients' environment (tests/mesos/install-clients)")
    with loopback_only() as enter, pytest.MonkeyPatch.context() as patch:
        patch.setattr(live, "OFFERD", (*enter, *live.OFFERD))
        cluster = SecludedCluster(directory)
        cluster.env["PATH"] = os.pathsep.join([str(CLIENTS), cluster.env["PATH"]])
        try:
            yield cluster, enter
        finally:
            cluster.stop()


@pytest.fixture(scope="class")
def running(tmp_path_factory):
    with secluded(tmp_path_factory.mktemp("mesos")) as (cluster, enter):
        cluster.start_master(SETTINGS.format(MESOS))
        cluster.start_agent("a1", "cpus:4;mem:4096;disk:4096", "--hostname", "localhost")
        yield cluster, enter


class TestDrivers:
    @pytest.mark.parametrize(
        "driver",
        ["pymesos", "pymesos_executor", "mesoshttp", "mesoshttp --avmesos", "toil"],
    )
    def test_it_passes_and_leaves_nothing_running(self, running, driver):
        (cluster, enter), (name, *flags) = running, driver.split()
        command = [*enter, CLIENTS / "python", shared(f"mesos/drive_{name}.py"), MESOS, *flags]
        result = subprocess.run(command, capture_output=True, text=True, env=cluster.env)
        assert result.returncode == 0, result.stdout + result.stderr
        wait_until(lambda: not task_processes(cluster), "the end of its processes")


def task_processes(cluster):
    below = psutil.Process(cluster.agents["a1"].pid).children()
    return {task.pid for launcher in below for task in launcher.children(recursive=True)}


def test_pymesos_gets_half_and_keeps_it_through_a_restart_and_an_election(tmp_path):
    with ExitStack() as stack:
        cluster, enter = stack.enter_context(secluded(tmp_path))
        etcd = stack.enter_context(Etcd(tmp_path / "etcd", wrappers=[enter]))
        settings = f"[etcd]\nendpoints = {json.dumps(etcd.endpoints)}\n{SETTINGS}"
        cluster.start_master(settings.format(MESOS))

        def start(name, *command):
            log = stack.enter_context((tmp_path / f"{name}.log").open("w"))
            process = subprocess.Popen([*enter, *command], stdout=log, env=cluster.env)
            stack.enter_context(process)
            stack.callback(process.kill)
            wait_until(lambda: "subscribed" in cluster.log(name), name)

        def reports():
            """The tasks that pymesos has heard of since it last subscribed."""
            lines = cluster.log("pymesos").rpartition("subscribed\n")[2].splitlines()
            return {line.split()[0] for line in lines if line.endswith("TASK_RUNNING")}

        def check_after(change):
            subscriptions = cluster.log("pymesos").count("subscribed")
            change()
            wait_until(lambda: cluster.log("pymesos").count("subscribed") > subscriptions)
            wait_until(lambda: cluster.agent_states() == {"a1": "active"})
            wait_until(lambda: reports() == half, "pymesos to hear of its tasks")
            assert task_processes(cluster) == pids

        def restart():
            cluster.master.kill()
            cluster.master.wait()
            cluster.start_master(settings.format(MESOS))

        def elect_another():
            other = Cluster(tmp_path / "other")
            other.directory.mkdir()
            stack.callback(other.stop)
            other.start_master(settings.format("127.0.0.1:5051"))
            cluster.master.kill()
            cluster.master.wait()
            wait_until(lambda: other.cli("agents").returncode == 0, "the new leader")
            cluster.start_master(settings.format(MESOS))  # A standby, which redirects pymesos.

        start("pymesos", CLIENTS / "python", HERE / "greedy_pymesos.py", MESOS)
        start("native", sys.executable, HERE / "greedy_native.py")
        cluster.start_agent("a1", "cpus:8;mem:1024")
        wait_until(lambda: len(task_processes(cluster)) == 8, "a full cluster")
        wait_until(lambda: len(reports()) >= 4, "pymesos's share")
        pids, half = task_processes(cluster), reports()
        owners = [psutil.Process(pid).environ()["OFFERD_FRAMEWORK_ID"] for pid in pids]
        assert [owners.count(owner) for owner in set(owners)] == [4, 4]
        check_after(restart)
        check_after(elect_another)
        assert all(
            line.endswith(("subscribed", "RUNNING")) for line in cluster.log("pymesos").splitlines()
        )
