"""What a master accepts, refuses and leaves behind as it starts and stops."""

import json
import socket
import sqlite3
import stat
from contextlib import closing

import pytest

from offerd.errors import Invalid
from offerd.master.config import load_config

ANY_PORTS = ("--listen", "127.0.0.1:0", "--http", "127.0.0.1:0")


def refusal(cluster, *flags):
    result = cluster.cli("master", "--data-dir", cluster.directory / "master", *flags)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    return result.stderr


def test_sigterm_is_a_clean_stop_and_every_log_line_is_json(cluster):
    master = cluster.start_master()
    master.terminate()
    assert master.wait() == 0
    lines = [json.loads(line) for line in cluster.log("master").splitlines()]
    assert [line["message"] for line in lines] == ["leading", "master serving", "master stopped"]
    assert cluster.connection.token not in cluster.log("master")
    for secret in (cluster.connection_file, cluster.connection_file.with_name("state.db")):
        assert stat.S_IMODE(secret.stat().st_mode) == 0o600


@pytest.mark.parametrize("flag", ["--listen", "--http"])
def test_a_port_in_use_is_named_and_leaves_no_state(cluster, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        message = refusal(cluster, *ANY_PORTS, flag, address)
    assert f"cannot listen on {address}: address already in use" in message
    assert flag in message
    assert not (cluster.directory / "master").exists()


@pytest.mark.parametrize("flag", ["--listen", "--http"])
def test_an_address_beyond_loopback_needs_insecure(cluster, flag):
    assert "pass --insecure" in refusal(cluster, *ANY_PORTS, flag, "0.0.0.0:0")


def test_a_data_directory_serves_one_master(cluster):
    cluster.start_master()
    before = cluster.connection
    assert "another master is using" in refusal(cluster, *ANY_PORTS)
    assert cluster.connection == before


def test_a_newer_format_is_refused(cluster):
    (cluster.directory / "master").mkdir()
    with closing(sqlite3.connect(cluster.directory / "master" / "state.db")) as database:
        database.execute("PRAGMA user_version = 99")
    assert "has format 99" in refusal(cluster, *ANY_PORTS)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("offer_timout = 5", "unknown key 'offer_timout'; did you mean 'offer_timeout'?"),
        ("[gate]\ncpus = { treshold = 0.5 }", "'gate.cpus.treshold'; did you mean 'threshold'?"),
        ("[gate]\nmode = 'strikt'", "did you mean 'strict'?"),
        ("[gate.mem]\nrisk = 30", "gate.mem.risk: it must be below 1"),
        ("tick = 'soon'", "tick: 'soon' is not a duration"),
        ("shared_paths = ['home']", "'home' must be an absolute path"),
        ("minimum_offer = 'cpus=1'", "minimum_offer: resource 'cpus=1' must be NAME:VALUE"),
        ("[[role]]\nname = 'a'\n[[role]]\nname = 'a'", "role 'a' is declared twice"),
        ("tick = ", "not valid TOML.*line 1"),
    ],
)
def test_a_bad_config_names_the_file_and_the_cause(tmp_path, text, message):
    path = tmp_path / "master.toml"
    path.write_text(text + "\n")
    with pytest.raises(Invalid, match=f"master.toml.*{message.replace('?', '[?]')}"):
        load_config(path, {})


def test_flags_override_a_config_saved_on_windows(tmp_path):
    path = tmp_path / "master.toml"
    text = "listen = 'localhost:1'\nhttp = 'localhost:2'\n\n[gate]\nmode = 'off'\nwindow = '2m'\n"
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    config = load_config(path, {"gate.mode": "strict", "listen": "localhost:3", "http": None})
    assert (config.listen, config.http) == ("localhost:3", "localhost:2")
    assert (config.gate.mode, config.gate.window_ms) == ("strict", 120_000)
