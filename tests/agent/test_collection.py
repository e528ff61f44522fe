"""The files of ended tasks go, by age and by size."""

import os
import shutil
import time
from pathlib import Path

import pytest

from offerd.errors import Invalid
from offerd_agent.agent import run_agent
from offerd_agent.config import AgentConfig
from offerd_agent.retention import MAX_LAUNCHES, Retention, Sweeper
from offerd_agent.workdir import claim
from tests.agent.scripted import agent_of, python, until

MIB = 2**20
HOUR = 3600


@pytest.fixture
def work_dir(tmp_path):
    with claim(tmp_path / "work", for_other_users=False) as work_dir:
        yield work_dir


def leave(work_dir, launch_id, age_seconds):
    """One MiB in the sandbox, and one of output."""
    for directory in (work_dir.sandbox(launch_id), work_dir.output(launch_id)):
        Path(directory).mkdir()
        Path(directory, "data").write_bytes(os.urandom(MIB))
        os.utime(directory, (time.time() - age_seconds,) * 2)


@pytest.mark.parametrize(
    ("retention", "kept"),
    [
        (Retention(2.5 * HOUR, 100 * MIB), "abce"),
        (Retention(99 * HOUR, 5 * MIB), "abe"),
        (Retention(99 * HOUR, MIB), "ae"),  # "a" may still be being read.
    ],
)
async def test_oldest_go_first_and_a_live_task_never(work_dir, retention, kept):
    for hours, launch_id in enumerate("abcde"):
        leave(work_dir, launch_id, hours * HOUR)
    await Sweeper(work_dir, retention, "e".__eq__).collect()
    for part in ("sandboxes", "output"):
        assert {each.name for each in (work_dir.root / part).iterdir()} == set(kept)


async def test_a_launch_counts_from_its_end_until_someone_removes_it(work_dir):
    live = {"a"}
    sweeper = Sweeper(work_dir, Retention(99 * HOUR, 5 * MIB), live.__contains__)
    for hours, launch_id in enumerate("abc", 1):
        leave(work_dir, launch_id, hours * HOUR)
    await sweeper.collect()
    for directory in (work_dir.sandbox("b"), work_dir.output("b")):
        shutil.rmtree(directory)
    live.clear()
    await sweeper.collect()
    assert Path(work_dir.sandbox("c")).exists()
    leave(work_dir, "d", HOUR)
    await sweeper.collect()
    assert {each.name for each in (work_dir.root / "output").iterdir()} == set("ad")


def test_number_of_launches_is_bounded():
    ages = {str(number): HOUR + number for number in range(MAX_LAUNCHES + 1)}
    assert Retention(10**9, MIB).surplus(ages, {}) == [str(MAX_LAUNCHES)]


async def test_links_are_neither_counted_nor_followed(work_dir, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "data").write_bytes(os.urandom(8 * MIB))
    leave(work_dir, "a", HOUR)
    Path(work_dir.sandbox("a"), "link").symlink_to(outside)
    Path(work_dir.sandbox("b")).symlink_to(outside)
    (work_dir.root / "sandboxes" / "notes.txt").touch()
    await Sweeper(work_dir, Retention(9 * HOUR, 4 * MIB), lambda _: False).collect()
    assert Path(work_dir.sandbox("a")).exists()
    await Sweeper(work_dir, Retention(0, MIB), lambda _: False).collect()
    assert [each.name for each in (work_dir.root / "sandboxes").iterdir()] == ["notes.txt"]
    assert (outside / "data").exists()


async def test_agent_collects_an_awkward_sandbox_and_tells_readers(master, tmp_path):
    deep_and_locked = (
        "import os\nfor _ in range(1500): os.mkdir('deep'); os.chdir('deep'); os.chmod('..', 0o500)"
    )
    async with agent_of(master, tmp_path, keep_for="1s"):
        live, ended = master.launch("sleep", "600"), master.launch(*python(deep_and_locked))
        assert (await master.ended(ended)).exit_code == 0
        await until(lambda: not (tmp_path / "output" / ended).exists(), "the collection")
        assert "collected" in (await master.read(ended)).error
        for part in ("sandboxes", "output"):
            assert [each.name for each in (tmp_path / part).iterdir()] == [live]


@pytest.mark.parametrize(("name", "text"), [("keep_for", "a week"), ("keep_size", "-1")])
async def test_bad_limit_names_its_flag(master, tmp_path, name, text):
    with pytest.raises(Invalid, match="--" + name.replace("_", "-")):
        await run_agent(AgentConfig(tmp_path, **{name: text}), master.connection)
