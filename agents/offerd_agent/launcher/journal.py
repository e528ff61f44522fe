"""What the launcher knows of each launch, kept on disk for the launcher that follows it."""

import json
import os
from contextlib import suppress
from pathlib import Path

from offerd_agent.launcher.protocol import Message, encode

FORMAT = 1
_SPARE_LINES = 10_000


class Journal:
    """Never synced: it must survive a process, and a host that loses it has lost its tasks too."""

    def __init__(self, path: Path, boot_id: str) -> None:
        self.launches: dict[str, Message] = {}  # The last `started` or `ended` of each.
        self.same_boot = True
        self._path = path
        self._header = {"kind": "header", "format": FORMAT, "boot_id": boot_id}
        self._descriptor = -1
        self._lines = 0
        self._whole = True
        if path.exists():
            self._load()
        self._rewrite()

    def record(self, message: Message) -> None:
        self._apply(message)
        self._lines += 1
        # A full disk must not take down the tasks that are running. Catch up when there is room.
        try:
            if self._whole and self._lines < 2 * len(self.launches) + _SPARE_LINES:
                line = encode([message])
                self._whole = os.write(self._descriptor, line) == len(line)
            else:
                self._rewrite()
        except OSError:
            self._whole = False

    def _load(self) -> None:
        for line in self._path.read_bytes().splitlines():
            with suppress(ValueError):  # A line that a crash cut short.
                self._apply(json.loads(line))

    def _apply(self, message: Message) -> None:
        match message["kind"]:
            case "header" if message["format"] > FORMAT:
                raise SystemExit(f"{self._path.resolve()} was written by a newer offerd")
            case "header":
                self.same_boot = message["boot_id"] == self._header["boot_id"]
            case "forget":
                for launch_id in message["ids"]:
                    self.launches.pop(launch_id, None)
            case _:
                self.launches[message["id"]] = message

    def _rewrite(self) -> None:
        draft = self._path.with_suffix(".new")
        draft.write_bytes(encode([self._header, *self.launches.values()]))
        draft.replace(self._path)
        previous, self._descriptor = (
            self._descriptor,
            os.open(self._path, os.O_WRONLY | os.O_APPEND),
        )
        if previous >= 0:
            os.close(previous)
        self._lines, self._whole = len(self.launches), True
