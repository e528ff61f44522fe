"""The API as other languages meet it: linted, discoverable, and closed without the token."""

import json
import subprocess

import grpc
import pytest
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2

from offerd import rpc
from offerd.v1 import agent_pb2, framework_pb2, operator_pb2
from tests.live import ROOT, program

METHODS = [
    f"/{service.full_name}/{method.name}"
    for module in (agent_pb2, framework_pb2, operator_pb2, health_pb2, reflection_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
]


def test_the_protos_are_clean_under_buf_lint():
    result = subprocess.run([program("buf"), "lint"], cwd=ROOT / "protos", capture_output=True)
    assert (result.returncode, result.stdout) == (0, b"")


@pytest.mark.parametrize("metadata", [(), (("authorization", "Bearer guess"),)])
def test_every_call_needs_the_token(running_cluster, metadata):
    with rpc.open_channel(
        running_cluster.connection.masters[0], running_cluster.connection
    ) as channel:
        for method in METHODS:
            with pytest.raises(grpc.RpcError) as refused:
                list(channel.stream_stream(method)(iter([b""]), metadata=metadata))
            assert refused.value.code() == grpc.StatusCode.UNAUTHENTICATED, method
            assert "connection.toml" in refused.value.details()


def test_grpcurl_finds_the_services_and_submits_a_job(running_cluster, client):
    connection = running_cluster.connection

    def grpcurl(verb, document=None):
        flags = ["-plaintext", "-H", f"authorization: Bearer {connection.token}"]
        flags += ["-d", json.dumps(document)] if document else []
        command = [program("grpcurl"), *flags, connection.masters[0], verb]
        return subprocess.check_output(command, text=True)

    assert "offerd.v1.FrameworkService" in grpcurl("list").split()
    assert json.loads(grpcurl("grpc.health.v1.Health/Check")) == {"status": "SERVING"}
    job = {
        "user": "ada",
        "resources": [{"name": "cpus", "scalar": 0.1}],
        "command": {"argv": ["sh", "-c", "exit 3"]},
    }
    job_id = json.loads(grpcurl("offerd.v1.OperatorService/SubmitJob", job))["job_id"]
    assert client.wait(job_id).exit_code == 3
