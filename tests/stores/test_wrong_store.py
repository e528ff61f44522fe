"""A data directory serves one cluster, and accepts only the tokens that it should."""

from dataclasses import replace

import pytest

from offerd import Client, Invalid, Unauthenticated
from offerd.master.config import MasterConfig
from offerd.master.server import serve
from offerd.master.stores.transfer import export_file, import_file
from tests.live import wait_until
from tests.stores.test_masters import ANY_PORTS, config_for

LONE = MasterConfig(listen="127.0.0.1:0", http="127.0.0.1:0")


@pytest.fixture(autouse=True)
def _spare_this_process(monkeypatch):
    monkeypatch.setattr("offerd.master.server.tune_garbage_collector", lambda: None)


async def start_and_stop(config, home):
    async with serve(config, home) as connection:
        return connection


def stop(process):
    process.kill()
    process.wait()


async def test_a_wrong_prefix_is_refused_and_an_import_keeps_the_id(settings, tmp_path):
    right, other, typo = (
        LONE.model_copy(update={"etcd": settings.model_copy(update={"prefix": prefix})})
        for prefix in (settings.prefix + end for end in "abc")
    )
    await start_and_stop(right, home := tmp_path / "home")
    await start_and_stop(other, tmp_path / "other")
    cluster_id = (home / "cluster-id").read_text().strip()
    with pytest.raises(Invalid, match=rf"{cluster_id}.*c holds no cluster.*delete .*cluster-id"):
        await start_and_stop(typo, home)
    with pytest.raises(Invalid, match="b holds cluster"):
        await start_and_stop(other, home)
    await export_file(file := tmp_path / "backup.json", right, None)
    await import_file(file, typo, None, overwrite=False)
    await start_and_stop(typo, home)


def test_a_lost_database_kills_no_task(cluster, tmp_path):
    cluster.start_master()
    agent, home = cluster.start_agent(), tmp_path / "master"
    with Client(cluster.connection) as client:
        job_id = client.submit(["sleep", "600"])
        wait_until(lambda: [each for each in client.tasks(job_id).tasks if each.started_at])
    stop(cluster.master)
    stop(agent)
    (home / "state.db").rename(tmp_path / "state.db")
    assert "state.db is missing" in cluster.cli("master", "--data-dir", home, *ANY_PORTS).stderr
    assert not (home / "state.db").exists()

    (home / "cluster-id").unlink()
    cluster.start_master()
    agent = cluster.spawn("bound", "agent", "--work-dir", tmp_path / "a1", "--name", "a1")
    wait_until(lambda: "still runs tasks of" in cluster.log("bound"))
    assert "killing a task" not in cluster.log("master")

    stop(agent)
    (tmp_path / "a1" / "cluster-id").unlink()
    cluster.start_agent()
    assert cluster.log("master").count("killing a task") == 1


@pytest.mark.parametrize("replaced", [False, True])
async def test_back_on_sqlite_only_the_directorys_own_tokens_are_good(
    cluster, settings, tmp_path, replaced
):
    on_etcd, home = LONE.model_copy(update={"etcd": settings}), tmp_path / "master"
    others = await start_and_stop(on_etcd, tmp_path / "other")
    before = await start_and_stop(on_etcd, home)
    await export_file(file := tmp_path / "backup.json", on_etcd, None)
    await import_file(file, LONE, home, overwrite=False)
    if replaced:
        cluster.connection_file.unlink()
    cluster.start_master()
    with Client(cluster.connection) as client:
        assert [user.name for user in client.users()] == ["admin", "agents"]
    for old in (others, before) if replaced else (others,):
        with (
            pytest.raises(Unauthenticated),
            Client(replace(cluster.connection, token=old.token)) as client,
        ):
            client.users()


async def test_a_token_can_be_replaced_on_the_way_to_etcd(cluster, settings, tmp_path):
    before = await start_and_stop(LONE, home := tmp_path / "master")
    await export_file(file := tmp_path / "backup.json", LONE, home)
    await import_file(file, MasterConfig(etcd=settings), None, overwrite=False)
    cluster.connection_file.unlink()
    cluster.start_master(config_for(settings.endpoints, settings.prefix))
    with (
        pytest.raises(Unauthenticated),
        Client(replace(cluster.connection, token=before.token)) as client,
    ):
        client.users()
