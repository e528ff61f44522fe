import json
import subprocess

import pytest

from tests.live import OFFERD, PATIENCE_SECONDS, ROOT

DRF = ROOT / "examples" / "scenarios" / "drf.toml"
NODES, PODS = (ROOT / "tests" / "sim" / "data" / name for name in ("nodes.csv", "pods.csv"))


def offerd(*arguments):
    command = [*OFFERD, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_SECONDS)


def test_simulate_prints_the_fixed_json():
    result = offerd("simulate", DRF, "--json")
    document = json.loads(result.stdout)
    counts = {"running": 3, "finished": 0, "pending": 97}
    assert document["frameworks"]["A"] == counts | {"dominant_share": 2 / 3, "first_start": 0}
    assert (document["agents"]["host"]["tasks"], result.stderr) == (5, "")


def test_simulate_tells_people_why_work_waits(tmp_path):
    scenario = tmp_path / "s.toml"
    scenario.write_text(DRF.read_text().replace('"B"', '"[red]B"').replace("cpus:3", "cpus:10"))
    lines = [" ".join(line.split()) for line in offerd("simulate", scenario).stdout.splitlines()]
    assert "[red]B 0 0 100 0.0% -" in lines
    assert "resources (host): too small: has 9 cpus, and the task needs 10" in lines


def test_replay_prints_json_and_keeps_its_progress_bar_apart():
    result = offerd("replay", "openb", NODES, PODS, "--json", "--speedup", 10, "--scorer", "spread")
    counts = {"jobs": 5, "finished": 4, "unplaceable": 1}
    figures = {"wait_mean_s": 24.5, "wait_p99_s": 98, "utilization": 0.85}
    assert json.loads(result.stdout).items() >= (counts | figures).items()
    assert "4/4" in result.stderr


def test_replay_prints_a_table():
    lines = [line.split() for line in offerd("replay", "openb", NODES, PODS).stdout.splitlines()]
    assert ["(all)", "5", "4", "1", "1", "20s", "1m20s", "100.0%"] in lines


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["simulate", NODES], "is not valid TOML"),
        (["replay", "openb", PODS, NODES], "give the nodes first"),
        (["replay", "openb", NODES, "absent.csv"], "cannot read absent.csv"),
        (["replay", "openb", NODES, PODS, "--scorer", "pak"], "did you mean 'pack'?"),
    ],
)
def test_bad_input_gets_its_cause_and_no_traceback(arguments, message):
    result = offerd(*arguments)
    assert (result.returncode, result.stdout) == (1, "")
    assert message in result.stderr
    assert "Traceback" not in result.stderr
