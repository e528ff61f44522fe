import json
import os
import signal
import subprocess

import psutil
import pytest

from tests.live import OFFERD, wait_until


@pytest.fixture
def start_demo(tmp_path):
    demos = []

    def start(*flags):
        demo = psutil.Popen(
            [*OFFERD, "demo", *flags],
            env=os.environ | {"TMPDIR": str(tmp_path)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        demos.append(demo)
        return demo

    yield start
    for demo in demos:
        if demo.poll() is None:
            demo.terminate()
            demo.communicate()


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_the_demo_sees_what_it_claims(start_demo, tmp_path):
    demo = start_demo("--json")
    output, errors = demo.communicate()
    assert (demo.returncode, errors) == (0, "")
    summary = json.loads(output)
    assert summary["ok"]
    assert summary["shares"] == pytest.approx({"trainer": 2 / 3, "indexer": 1 / 3}, abs=0.05)
    assert "risk" in summary["gate_reason"]
    started = summary["started_under_load"]
    assert started.pop(summary["loaded_agent"]) == 0
    assert min(started.values()) > 0
    lending = summary["lending"]
    assert lending["firm_state"] == "finished"
    assert "of the host's memory was in use" in lending["evictions"][0]
    assert lending["attempts"][0] == 1 < lending["attempts"][-1]
    assert not list(tmp_path.iterdir())


def test_ctrl_c_leaves_nothing_behind(start_demo, tmp_path):
    demo = start_demo()
    transcript = ""
    while "GATED" not in transcript:
        line = demo.stdout.readline()
        assert line, demo.stderr.read()
        transcript += line
    assert "split this one machine" in transcript
    assert transcript.isascii()
    assert "\x1b" not in transcript
    children = demo.children(recursive=True)
    assert children

    os.killpg(demo.pid, signal.SIGINT)
    _, errors = demo.communicate()
    assert (demo.returncode, errors) == (130, "")
    wait_until(lambda: not any(map(is_alive, children)), "the demo's processes to end")
    assert not list(tmp_path.iterdir())
