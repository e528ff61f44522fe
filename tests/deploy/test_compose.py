"""Compose's command lines, run without containers: only paths, hosts and ports are replaced."""

import json
import re
import socket
import subprocess
import sys
import urllib.request
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from tests.live import PATIENCE_SECONDS, ROOT, program, wait_until


@pytest.fixture(scope="module")
def services():
    command = [program("docker-compose"), "config", "--format", "json"]
    return json.loads(subprocess.check_output(command, cwd=ROOT))["services"]


def free_ports(count):
    with ExitStack() as held:
        servers = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in servers]


class Host:
    """Stands in for the engine: volumes are directories, and every container is loopback."""

    def __init__(self, services, directory):
        self.services = services
        self.directory = directory
        inside = [port["target"] for each in services.values() for port in each.get("ports", ())]
        self.ports = dict(zip(inside, free_ports(len(inside)), strict=True))

    def on_loopback(self, text):
        return re.sub(
            r"(?:0\.0\.0\.0|127\.0\.0\.1|master):(\d+)",
            lambda address: f"127.0.0.1:{self.ports[int(address[1])]}",
            text,
        )

    def localize(self, name, text):
        for volume in self.services[name]["volumes"]:
            local = self.directory / Path(volume["source"]).name
            if volume["type"] == "bind":
                local.write_text(self.on_loopback(Path(volume["source"]).read_text()))
            else:
                local.mkdir(exist_ok=True)
            text = re.sub(rf"(?<![^=]){re.escape(volume['target'])}", str(local), text)
        return self.on_loopback(text)

    def popen(self, name, command, **options):
        command = [self.localize(name, word) for word in command]
        if "--advertise" in command:
            host_at = command.index("--advertise") + 1
            assert command[host_at] == name  # The only name that other containers can resolve.
            command[host_at] = "localhost"
        variables = self.services[name].get("environment", {})
        env = {key: self.localize(name, value) for key, value in variables.items()}
        env["PATH"] = f"{Path(sys.executable).parent}:/usr/bin:/bin"
        return subprocess.Popen(command, env=env, cwd=self.directory, text=True, **options)

    def up(self, name, stack, *extra_flags):
        service = self.services[name]
        process = self.popen(name, [*entrypoint(service), *service["command"], *extra_flags])
        stack.callback(process.wait, PATIENCE_SECONDS)
        stack.callback(process.terminate)
        return process

    def execute(self, name, *command):
        """Return the output, or None on failure."""
        process = self.popen(name, command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        try:
            output, _ = process.communicate(timeout=PATIENCE_SECONDS)
        finally:
            process.kill()
        return None if process.returncode else output


def entrypoint(service):
    if "build" not in service:
        return [program("prometheus")]
    return json.loads(re.search(r"^ENTRYPOINT (.*)", (ROOT / "Dockerfile").read_text(), re.M)[1])


def scrape_succeeded(port):
    with (
        suppress(OSError),
        urllib.request.urlopen(f"http://127.0.0.1:{port}/api/v1/targets") as page,
    ):
        return [target["health"] for target in json.load(page)["data"]["activeTargets"]] == ["up"]
    return False


def test_ports_are_published_on_loopback_only(services):
    ports = [port for service in services.values() for port in service.get("ports", ())]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}


def test_agents_wait_for_the_master_and_cannot_write_its_state(services):
    for name in ("agent-1", "agent-2"):
        assert services[name]["depends_on"]["master"]["condition"] == "service_healthy"
        [state] = [volume for volume in services[name]["volumes"] if volume["source"] == "master"]
        assert state["read_only"]


def test_the_command_lines_make_a_cluster_that_runs_a_job(services, tmp_path):
    host = Host(services, tmp_path)

    def active_agents():
        agents = json.loads(host.execute("master", "offerd", "agents", "--json"))
        return [agent["name"] for agent in agents if agent["state"] == "active"]

    with ExitStack() as stack:
        master = host.up("master", stack, "--gate", "off")  # This host may be busy.
        host.up("prometheus", stack)
        _, *check = services["master"]["healthcheck"]["test"]
        wait_until(lambda: master.poll() is not None or host.execute("master", *check) is not None)
        assert master.poll() is None
        host.up("agent-1", stack)
        host.up("agent-2", stack)
        wait_until(lambda: active_agents() == ["agent-1", "agent-2"], "both agents")
        wait_until(lambda: scrape_succeeded(host.ports[9090]), "a scrape")
        assert host.execute("master", "offerd", "run", "--", "echo", "hello") == "hello\n"
