"""The pages that are made from the code."""

import pytest

from tools.reference import COMMAND, DIRECTORY, PAGES, render
from tools.reference.markdown import prose, table


@pytest.mark.parametrize("name", PAGES)
def test_a_page_is_current(name):
    written = (DIRECTORY / name).read_text(encoding="utf-8")
    assert written == render(name), f"docs/reference/{name} is stale; run `{COMMAND}`"


def test_help_stays_text_in_a_table():
    row = table(["Meaning"], [[prose("*, a|b or <id>,\n as in `*`")]]).splitlines()[-1]
    assert row == r"| \*, a\|b or \<id>, as in `*` |"
