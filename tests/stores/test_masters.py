"""Real masters, through the loss of a leader, of etcd and of disk space."""

import asyncio
import os
import signal
import subprocess
from contextlib import ExitStack, suppress
from dataclasses import replace

import grpc
import pytest

from offerd import Client, Framework
from offerd.errors import Unreachable
from offerd.rpc import credentials, open_channel, translate
from offerd.v1 import operator_pb2, operator_pb2_grpc
from tests.etcd import Etcd
from tests.live import PATIENCE_SECONDS, Cluster, missing, wait_until
from tests.sdk.support import SMALL

ANY_PORTS = "--listen", "127.0.0.1:0", "--http", "127.0.0.1:0"


def config_for(endpoints, prefix="/offerd"):
    return f"[etcd]\nendpoints = {list(endpoints)}\nprefix = {prefix!r}\n"


def refusal_of(connection):
    """Ask just the file's first master, with no search for the leader. Empty: it serves."""
    with open_channel(address := connection.masters[0], connection) as channel:
        stub = operator_pb2_grpc.OperatorServiceStub(channel)
        try:
            list(stub.ListRoles(operator_pb2.ListRolesRequest(), metadata=credentials(connection)))
        except grpc.RpcError as error:
            return str(translate(error, address))
    return ""


def leader_among(masters):
    return wait_until(lambda: [each for each in masters if not refusal_of(each.connection)])[0]


def submit(connection, command=("true",)):
    def attempt():
        with suppress(Unreachable), Client(connection) as client:
            return client.submit(command)

    return wait_until(attempt, "a job to be accepted")


def waiting(connection, job_id):
    with Client(connection) as client:
        return not client.progress(job_id).done


def test_three_masters_outlast_a_frozen_and_a_killed_leader(tmp_path_factory, settings):
    with ExitStack() as stack:
        masters = [Cluster(tmp_path_factory.mktemp("master")) for _ in range(3)]
        for each in masters:
            stack.callback(each.stop)
            each.start_master(config_for(settings.endpoints, settings.prefix))
        wait_until(lambda: all(len(each.connection.masters) == 3 for each in masters))
        jobs = [submit(each.connection) for each in masters]

        frozen = leader_among(masters)
        others = [each for each in masters if each is not frozen]
        with open_channel(frozen.connection.masters[0], frozen.connection) as channel:
            set_role = operator_pb2_grpc.OperatorServiceStub(channel).SetRole
            grpc.channel_ready_future(channel).result(PATIENCE_SECONDS)
            frozen.master.send_signal(signal.SIGSTOP)
            try:
                request = operator_pb2.SetRoleRequest(role="stale")
                queued = set_role.future(request, metadata=credentials(frozen.connection))
                second = leader_among(others)
            finally:
                frozen.master.send_signal(signal.SIGCONT)
            assert queued.code() is grpc.StatusCode.UNAVAILABLE
        wait_until(lambda: "is a standby" in refusal_of(frozen.connection))

        second.master.kill()
        third = leader_among([each for each in masters if each is not second])
        for each, job_id in zip(masters, jobs, strict=True):
            assert waiting(replace(third.connection, token=each.connection.token), job_id)
        with Client(third.connection) as client:
            assert "stale" not in [role.name for role in client.roles()]


async def test_peers_leave_a_frozen_leader_without_waiting_for_heartbeats(
    tmp_path_factory, settings
):
    config = "report = 1000\nheartbeat = 1000\n" + config_for(settings.endpoints, settings.prefix)
    with ExitStack() as stack:
        masters = [Cluster(tmp_path_factory.mktemp("master")) for _ in range(2)]
        for each in masters:
            stack.callback(each.stop)
            each.start_master(config)
        leader = leader_among(masters)
        lone = replace(leader.connection, masters=leader.connection.masters[:1])
        lone.write(file := leader.directory / "lone.toml")  # Peers must learn of the other.
        leader.start_agent("a1", "cpus:1;mem:1024", "--connection", file)
        wait_until(lambda: "registered" in leader.log("a1"))
        async with Framework("f", connection=lone) as framework, asyncio.timeout(PATIENCE_SECONDS):
            leader.master.send_signal(signal.SIGSTOP)
            stack.callback(leader.master.send_signal, signal.SIGCONT)
            await asyncio.to_thread(submit, replace(lone, masters=leader.connection.masters))
            assert (await framework.launch(["true"], SMALL)).exit_code == 0


def test_a_cluster_moves_to_etcd_while_a_task_runs(cluster, settings, tmp_path):
    cluster.start_master()
    cluster.start_agent()
    before, home, file = cluster.connection, tmp_path / "master", tmp_path / "backup.json"
    script = f"echo ran >> {tmp_path}/runs; until [ -e {tmp_path}/go ]; do sleep 0.1; done"
    job_id = submit(before, ["sh", "-c", script])
    wait_until((tmp_path / "runs").exists)
    assert (
        "1 agent, 1 framework, 1 job"
        in cluster.cli("state", "export", file, "--data-dir", home).stderr
    )
    cluster.master.terminate()
    cluster.master.wait()

    (config := tmp_path / "etcd.toml").write_text(config_for(settings.endpoints, settings.prefix))
    early = cluster.cli("master", "--data-dir", home, "--config", config, *ANY_PORTS)
    assert "offerd state import" in early.stderr
    assert cluster.cli("state", "import", file, "--config", config).returncode == 0
    cluster.start_master(config.read_text())
    (tmp_path / "go").touch()
    assert cluster.connection.token == before.token
    assert cluster.cli("wait", job_id).returncode == 0
    assert (tmp_path / "runs").read_text() == "ran\n"

    cluster.master.terminate()
    cluster.master.wait()
    assert "state is in etcd" in cluster.cli("master", "--data-dir", home, *ANY_PORTS).stderr


def test_without_etcd_the_master_refuses_and_then_recovers(cluster, tmp_path):
    with Etcd(tmp_path / "etcd") as etcd:
        cluster.start_master(config_for(etcd.endpoints))
        job_id = submit(cluster.connection)
        etcd.stop()
        wait_until(lambda: "cannot reach etcd" in refusal_of(cluster.connection))
        etcd.start()
        leader_among([cluster])
        assert waiting(cluster.connection, job_id)


@pytest.fixture
def small_disk(tmp_path):
    (home := tmp_path / "master").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "offerd-test", home]).returncode:
        missing("the right to mount a tmpfs")
    yield home
    subprocess.run(["umount", home], check=True)


def test_on_a_full_disk_the_master_refuses_and_then_recovers(small_disk, cluster):
    cluster.start_master()
    first = submit(cluster.connection)
    with (small_disk / "filler").open("wb", buffering=0) as filler:
        filler.write(bytes(2**21))
    assert os.statvfs(small_disk).f_bavail == 0
    with pytest.raises(Unreachable, match="disk is full"), Client(cluster.connection) as client:
        client.submit(["true", "x" * 100_000])
    (small_disk / "filler").unlink()
    second = submit(cluster.connection)
    assert waiting(cluster.connection, first)
    assert waiting(cluster.connection, second)
