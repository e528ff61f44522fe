"""What needs no cluster."""

import re

import pytest

from offerd.cli import build_commands
from offerd.cli.screen import LONGEST_LINE_BYTES, Screen
from offerd.cli.table import print_table
from offerd.cli.text import amount, duration
from offerd.version import VERSION
from offerd.views import Output
from tests.cli.shell import refusal


def test_version(cluster):
    assert cluster.cli("--version").stdout == f"offerd {VERSION}\n"


def test_the_help_has_sections_and_gives_no_switch_a_value(cluster):
    text = cluster.cli("--help").stdout
    assert re.search(r"Start a cluster.*demo.*Run jobs.*submit.*Simulate.*replay", text, re.DOTALL)
    assert "bool" not in text + cluster.cli("roles", "set", "--help").stdout


def test_every_command_that_reports_takes_json():
    def lacking(name, command):
        flags = {flag for parameter in command.params for flag in parameter.opts}
        children = getattr(command, "commands", {})
        if "--json" not in flags and (not children or command.invoke_without_command):
            yield name
        for child in children.items():
            yield from lacking(*child)

    assert set(lacking("offerd", build_commands())) == {"master", "agent", "dev", "perf-collector"}


@pytest.mark.parametrize(("typed", "meant"), [("agnets", "agents"), ("run --cuont 2 x", "--count")])
def test_a_typo_gets_a_suggestion(cluster, typed, meant):
    assert meant in refusal(cluster.cli(*typed.split()))


def test_a_table_aligns_wide_letters_and_spells_out_control_characters(capsys):
    print_table([{"NAME": "日本語", "N": 0}, {"NAME": "a\x1b[2J\n", "N": None}])
    assert capsys.readouterr().out.splitlines() == [
        "NAME        N",
        "日本語      0",
        r"a\x1b[2J\n  -",
    ]


def test_a_table_never_cuts_an_id(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    print_table([{"ID": "i" * 30, "NAME": "n" * 30}], elastic=["NAME"])
    assert capsys.readouterr().out.splitlines()[1].split() == ["i" * 30, "n" * 9 + "~"]


def test_an_endless_line_is_not_held_back(capfd):
    Screen().relay([Output("j.0", b"x" * (LONGEST_LINE_BYTES + 1), b"held")], whole_lines=True)
    captured = capfd.readouterr()
    assert (len(captured.out), captured.err) == (LONGEST_LINE_BYTES + 1, "")


def test_durations():
    spelled = [duration(seconds) for seconds in (-1, 59.9, 187, 3660, 187_200)]
    assert spelled == ["0s", "59s", "3m07s", "1h01m", "2d04h"]


def test_sizes():
    assert [amount("mem", mib) for mib in (0, 512, 2560, 2**21)] == ["0", "512M", "2.5G", "2T"]
