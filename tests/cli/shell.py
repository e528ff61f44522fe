"""Runs commands as a user's shell does, and looks at them while they run."""

import subprocess
from contextlib import contextmanager

from tests.live import OFFERD, PATIENCE_SECONDS, wait_until

AWAIT_FILE = 'until [ -e "$0" ]; do sleep 0.05; done'


class Running:
    def __init__(self, process, directory):
        self.process = process
        self._directory = directory

    @property
    def stdout(self):
        return (self._directory / "stdout").read_text()

    @property
    def stderr(self):
        return (self._directory / "stderr").read_text()

    def await_text(self, text):
        wait_until(
            lambda: self.process.poll() is not None or text in self.stdout + self.stderr, text
        )
        assert text in self.stdout + self.stderr

    def exit_code(self):
        return self.process.wait(PATIENCE_SECONDS)


@contextmanager
def background(cluster, directory, *arguments):
    with (directory / "stdout").open("wb") as stdout, (directory / "stderr").open("wb") as stderr:
        process = subprocess.Popen(
            [*OFFERD, *map(str, arguments)], env=cluster.env, stdout=stdout, stderr=stderr
        )
    try:
        yield Running(process, directory)
    finally:
        process.terminate()
        process.wait(PATIENCE_SECONDS)


def rows(cluster, *arguments):
    """The first table as dictionaries, cut at the titles' columns."""
    result = cluster.cli(*arguments, env=cluster.env | {"COLUMNS": "200"})
    header, *lines = result.stdout.partition("\n\n")[0].splitlines()
    starts = [(f" {header} ").index(f" {title} ") for title in header.split()]
    spans = list(zip(starts, [*starts[1:], None], strict=True))
    return [{header[a:b].strip(): line[a:b].strip() for a, b in spans} for line in lines]


def refusal(result):
    """The message of a command that failed cleanly."""
    assert result.returncode != 0
    assert result.stdout == ""
    assert "Traceback" not in result.stderr
    return result.stderr
