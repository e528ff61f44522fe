"""Hosts on a network of their own, made of namespaces. The machine's own network is not touched."""

import secrets
import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from tests.live import missing, program


def ip(*arguments):
    subprocess.run([program("ip"), *arguments], check=True)


@dataclass(frozen=True)
class Host:
    name: str
    address: str
    namespace: str
    switch: str

    @property
    def enter(self):
        """Put this before a command to run it on the host, under the same process id."""
        return (program("ip"), "netns", "exec", self.namespace)

    def cut_off(self):
        """Its link stays up and its packets vanish, so neither end is told."""
        ip("-n", self.switch, "link", "set", self.name, "nomaster")

    def connect(self):
        ip("-n", self.switch, "link", "set", self.name, "master", "switch", "up")


@contextmanager
def network(*names):
    """Yield a host for each name, all on one switch."""
    prefix = f"offerd-test-{secrets.token_hex(4)}"
    with ExitStack() as stack:
        switch = stack.enter_context(_namespace(prefix))
        ip("-n", switch, "link", "add", "switch", "up", "type", "bridge")
        hosts = [
            Host(name, f"192.0.2.{at}", stack.enter_context(_namespace(f"{prefix}-{name}")), switch)
            for at, name in enumerate(names, start=1)
        ]
        for host in hosts:
            _plug_in(host)
        yield hosts


@contextmanager
def _namespace(name):
    if subprocess.run([program("ip"), "netns", "add", name], capture_output=True).returncode:
        missing("the right to make network namespaces")
    try:
        yield name
    finally:
        ip("netns", "delete", name)


def _plug_in(host):
    far_end = ("peer", "name", "eth0", "netns", host.namespace)
    ip("-n", host.switch, "link", "add", "name", host.name, "type", "veth", *far_end)
    ip("-n", host.namespace, "address", "add", f"{host.address}/24", "dev", "eth0")
    for link in ("lo", "eth0"):
        ip("-n", host.namespace, "link", "set", link, "up")
    host.connect()


@contextmanager
def loopback_only():
    """Yield what to put before a command to run it where there is no other network."""
    with _namespace(f"offerd-test-{secrets.token_hex(4)}") as name:
        ip("-n", name, "link", "set", "lo", "up")
        yield (program("ip"), "netns", "exec", name)
