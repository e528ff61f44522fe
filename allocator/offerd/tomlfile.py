"""Reads the text files that people write, most of which are TOML."""

import re
import tomllib
from pathlib import Path
from typing import Any

from offerd.errors import Invalid

_QUOTED_CHARACTERS = 100
_BAD_VALUE = ("Invalid value", "Expected newline", "Unclosed")
_SECRET_SIGN = re.compile(r"(?i)token|passw|secret|credential|_key|://[^\s/]*@")
_KEY_AND_VALUE = re.compile(r"""(\W*[\w.-]*["']?\s*[=:]?)(.*)""")


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise Invalid(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise Invalid(f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8") from None


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise Invalid(f"{path} is not valid TOML: {_with_its_line(str(error), text)}") from None


def _with_its_line(fault: str, text: str) -> str:
    """Escapes show what the eye would miss, such as a curly quote or a no-break space."""
    place = re.search(r"at line (\d+)", fault)
    line = text.split("\n")[int(place[1]) - 1] if place else text.rstrip().rpartition("\n")[2]
    quoted = f"{fault}: {_without_secrets(line)[:_QUOTED_CHARACTERS]!a}"
    if "=" in line and fault.startswith(_BAD_VALUE):
        return f'{quoted}; text needs straight quotes, as in "256M"'
    return quoted


def _without_secrets(line: str) -> str:
    """The message may end up in a log."""
    if _SECRET_SIGN.search(line) and (parts := _KEY_AND_VALUE.match(line)):
        line = parts[1] + re.sub(r"[!#-&(-~]+", "...", parts[2])  # Quotes and odd characters stay.
    return re.sub(r"[\w-]{32,}", "...", line)  # A token, wherever it stands.
