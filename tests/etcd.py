"""A real etcd, of one member or several, each in a process of its own."""

import json
import signal
import subprocess

from tests.live import PATIENCE_SECONDS, free_ports, program, wait_until

# A lone member has nobody to hear from, and yet waits out a timeout before it leads.
_LONE = ("--heartbeat-interval=50", "--election-timeout=250")


class Etcd:
    """`with Etcd(directory, 3) as etcd:` starts it. Members go by their index.

    `hosts` gives each member's address, and `wrappers` what goes before its command, such as
    `["ip", "netns", "exec", NAME]`. `flags` go to every member, and `ctl_flags` to etcdctl.
    """

    def __init__(
        self, directory, size=1, *, hosts=None, wrappers=None, scheme="http", flags=(), ctl_flags=()
    ):
        hosts = hosts or ["127.0.0.1"] * size
        ports = free_ports(2 * len(hosts))
        self.directory = directory
        self.endpoints = [f"{scheme}://{host}:{ports.pop()}" for host in hosts]
        self.ctl_flags = list(ctl_flags)
        self.processes = {}
        self._peers = [f"http://{host}:{ports.pop()}" for host in hosts]
        self._wrappers = wrappers or [()] * len(hosts)
        self._flags = (*flags, *_LONE) if len(hosts) == 1 else flags

    @property
    def urls(self):
        """For `--etcd`."""
        return ",".join(self.endpoints)

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        """Start every member that is not running, and wait until they have a leader."""
        for index in range(len(self.endpoints)):
            if index not in self.processes:
                self.restart(index)
        self.leader()

    def stop(self):
        for index in list(self.processes):
            self.kill(index)

    def kill(self, index):
        if process := self.processes.pop(index, None):
            process.kill()
            process.wait(PATIENCE_SECONDS)

    def freeze(self, index):
        self.processes[index].send_signal(signal.SIGSTOP)

    def thaw(self, index):
        self.processes[index].send_signal(signal.SIGCONT)

    def restart(self, index):
        """Start a member on its old data, killing it first if need be. This does not wait."""
        self.kill(index)
        self.directory.mkdir(parents=True, exist_ok=True)
        url, peer = self.endpoints[index], self._peers[index]
        command = [
            *(*self._wrappers[index], program("etcd"), "--name", f"e{index}"),
            *("--data-dir", self.directory / f"e{index}", "--logger", "zap"),
            *("--listen-client-urls", url, "--advertise-client-urls", url),
            *("--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer),
            *("--initial-cluster", ",".join(f"e{n}={at}" for n, at in enumerate(self._peers))),
            *self._flags,
        ]
        with self._log(index).open("ab") as log:
            self.processes[index] = subprocess.Popen(command, stdout=log, stderr=log)

    def leader(self):
        """The index of the member that leads, as soon as one does."""
        return wait_until(lambda: [*filter(self._leads, self.processes)], "etcd's leader")[0]

    def ctl(self, *arguments):
        """Run etcdctl, and return what it prints."""
        result = self._ctl(next(iter(self.processes)), *arguments)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def _leads(self, index):
        assert self.processes[index].poll() is None, self._log(index).read_text()[-2000:]
        quickly = "--dial-timeout=1s", "--command-timeout=1s"
        result = self._ctl(index, "endpoint", "status", "--write-out=json", *quickly)
        if result.returncode:
            return False
        status = json.loads(result.stdout)[0]["Status"]
        return status.get("leader") == status["header"]["member_id"]

    def _ctl(self, index, *arguments):
        command = [*self._wrappers[index], program("etcdctl"), *self.ctl_flags, *arguments]
        command += ["--endpoints", self.endpoints[index]]
        return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_SECONDS)

    def _log(self, index):
        return self.directory / f"e{index}.log"
