"""Writes the files that tasks made into a local directory."""

import filecmp
import os
import secrets
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from offerd.bundle import is_plain_path
from offerd.errors import Invalid
from offerd.v1.operator_pb2 import FetchResponse
from offerd.views import Fetched, FetchedFile, Progress, Trouble

OnFile = Callable[[Fetched], None]


class Delivery:
    """After a break the stream starts anew, and what has been settled is passed over."""

    def __init__(self, progress: Progress, into: Path, overwrite: bool, on_file: OnFile | None):
        self._fetched = Fetched(progress.id, progress.total, progress.running)
        self._into = into
        self._overwrite = overwrite
        self._on_file = on_file
        self._heard: set[str] = set()
        self._settled: set[tuple[str, str]] = set()
        self._troubles: dict[tuple[str, str], str] = {}
        self._draft: Path | None = None

    def receive(self, pieces: Iterable[FetchResponse]) -> Fetched:
        try:
            for piece in pieces:
                self._take(piece)
        finally:
            self._discard_draft()
        fetched = self._fetched
        fetched.troubles = [Trouble(task, why) for (task, _), why in self._troubles.items()]
        if (absent := fetched.tasks - len(self._heard)) > 0:
            why = f"{absent:,} of {fetched.tasks:,} tasks have not started, or ended too long ago"
            fetched.troubles.append(Trouble(fetched.id, why))
        return fetched

    def _take(self, piece: FetchResponse) -> None:
        key = piece.task_id, piece.path
        self._heard.add(piece.task_id)
        if key in self._settled:
            return
        if piece.error:
            self._troubles[key] = f"{piece.path}: {piece.error}" if piece.path else piece.error
            return
        self._troubles.pop(key, None)
        try:
            self._write(piece, self._place_of(piece))
        except (OSError, Invalid) as error:
            why = (
                f"cannot write {piece.path}: {error.strerror}" if isinstance(error, OSError) else ""
            )
            self._troubles[key] = why or str(error)
            self._settled.add(key)

    def _place_of(self, piece: FetchResponse) -> Path:
        """An agent is not trusted to say where files go here."""
        path = piece.path
        if self._fetched.tasks > 1:
            path = f"{piece.task_id.rpartition('.')[2]}/{path}"
        if not is_plain_path(path):
            raise Invalid(f"refused the path {piece.path!r}, which could leave the directory")
        place = self._into / path
        if not Path(os.path.realpath(place.parent)).is_relative_to(os.path.realpath(self._into)):
            raise Invalid(f"{place} lies behind a link that leaves {self._into}")
        return place

    def _write(self, piece: FetchResponse, place: Path) -> None:
        if piece.offset == 0:
            self._discard_draft()
            place.parent.mkdir(parents=True, exist_ok=True)
            self._draft = place.with_name(f".offerd-{secrets.token_hex(8)}")
            self._draft.touch(0o777 if piece.executable else 0o666, exist_ok=False)
        if not self._draft or self._draft.stat().st_size != piece.offset:
            raise Invalid(f"{piece.path} arrived out of order")
        with self._draft.open("ab") as file:
            file.write(piece.data)
        if piece.last:
            size, unchanged = piece.offset + len(piece.data), self._publish(self._draft, place)
            self._settled.add((piece.task_id, piece.path))
            self._fetched.files.append(FetchedFile(piece.task_id, str(place), size, unchanged))
            if self._on_file:
                self._on_file(self._fetched)

    def _publish(self, draft: Path, place: Path) -> bool:
        """Return whether the same file is there already."""
        if place.is_file() and filecmp.cmp(draft, place, shallow=False):
            return True
        if os.path.lexists(place) and not self._overwrite:
            raise Invalid(f"{place} exists and differs, so it was kept; --overwrite replaces it")
        draft.replace(place)
        return False

    def _discard_draft(self) -> None:
        if self._draft:
            with suppress(OSError):
                self._draft.unlink()
        self._draft = None
