"""The little Markdown that the pages need."""

import re
from collections.abc import Iterable, Sequence


def code(*texts: object) -> str:
    return ", ".join(f"`{text}`" for text in texts)


def prose(text: str) -> str:
    """Text written for a terminal. Outside backticks, its punctuation must not become markup."""
    parts = " ".join(text.split()).split("`")
    parts[::2] = [re.sub(r"([*<\[\\])", r"\\\1", part) for part in parts[::2]]
    return "`".join(parts)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    cells = ([cell.replace("|", r"\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)
