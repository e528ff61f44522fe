"""The rules hold through seeded faults, and the simulation notices when they do not."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from offerd.core import effects
from offerd.core.handlers import agents, restore
from offerd.core.settings import Settings
from offerd.core.state import State
from offerd.master.streams import Stream
from offerd_agent.dialogue import Dialogue
from offerd_agent.launches import Launches
from tests.faults.world import simulate

SEEDS = range(200)
BATCH = 50
OUTCOMES = {"task finished: exited", "task lost: lease_expired", "task lost: agent_lost"}
FAULTS = {"crash between store and send", "doubtful commit", "message from a deposed leader"}


@pytest.mark.parametrize("first", SEEDS[::BATCH])
def test_the_rules_hold(first):
    seen = Counter()
    for verdict in map(simulate, SEEDS[first : first + BATCH]):
        replay = f"python -m bench.faults --seed {verdict.seed}"
        assert not verdict.rule, f"{verdict.details}; replay it with `{replay}`"
        seen += verdict.seen
    assert seen.keys() >= OUTCOMES | FAULTS


def test_a_seed_tells_the_same_story_in_another_process():
    replay = subprocess.run(
        [sys.executable, "-m", "bench.faults", "--seed", "7"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTHONHASHSEED": "1"},
        capture_output=True,
        text=True,
    )
    assert replay.stdout.splitlines() == simulate(7).story != simulate(8).story


def send_before_storing(patch):
    seal = Stream.seal
    patch(Stream, "seal", lambda stream: (seal(stream), stream.release()))


def overlook_reboots(patch):
    def missing(agent, info, known):
        return [task for task in agent.tasks.values() if task.started_ms and task.id not in known]

    patch(agents, "_missing_tasks", missing)


def restore_tasks_without_their_room(patch):
    restore_task = restore._restore_task

    def forgetful(state, task):
        restore_task(state, task)
        if not task.status.state.terminal:
            state.give_back(state.agents.by_id[task.agent_id], task.role, task.resources)

    patch(restore, "_restore_task", forgetful)
    patch("tests.faults.master.validate", lambda state: None)  # It would notice first.


def never_store_jobs(patch):
    emit = State.emit

    def lossy(state, effect):
        if not (isinstance(effect, effects.Save) and effect.record.id in state.jobs):
            emit(state, effect)

    patch(State, "emit", lossy)


def forget_outcomes_once_sent(patch):
    next_message = Dialogue.next_message

    def hasty(dialogue, now_ms):
        message = next_message(dialogue, now_ms)
        dialogue.launches.acknowledge([update.launch_id for update in message.updates])
        return message

    patch(Dialogue, "next_message", hasty)


def never_repeat_updates(patch):
    patch(Launches, "repeat_updates", lambda launches: None)


def grant_leases_that_outlast_the_silence(patch):
    patch(Settings, "lease_ms", property(lambda settings: 2 * settings.silence_ms))


@pytest.mark.parametrize(
    ("plant", "rule"),
    [
        (send_before_storing, "launch before its commit"),
        (overlook_reboots, "double launch"),
        (restore_tasks_without_their_room, "overbooking"),
        (never_store_jobs, "lost job"),
        (forget_outcomes_once_sent, "lost outcome"),
        (never_repeat_updates, "no progress"),
        (grant_leases_that_outlast_the_silence, "at-most-once task alive after its end"),
    ],
)
def test_a_planted_bug_is_caught_and_its_seed_replays_it(monkeypatch, plant, rule):
    plant(monkeypatch.setattr)
    caught = next((each for each in map(simulate, SEEDS) if each.rule == rule), None)
    assert caught
    assert simulate(caught.seed) == caught
