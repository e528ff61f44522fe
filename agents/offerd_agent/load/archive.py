"""The file in which the lending history and the last master's terms outlast the agent."""

import json
import logging
import os
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from google.protobuf import json_format

from offerd.v1.agent_pb2 import LendingTerms
from offerd_agent.load.history import LoadHistory

log = logging.getLogger(__name__)

FORMAT = 1


class Archive:
    """Losing it costs only what was learnt, so no trouble with it stops the agent."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._writer = ThreadPoolExecutor(1)  # A slow disk must not delay an eviction.
        self._writing: Future[None] | None = None

    @property
    def is_busy(self) -> bool:
        return self._writing is not None and not self._writing.done()

    def read(self) -> tuple[LendingTerms, LoadHistory] | None:
        try:
            data = json.loads(self._path.read_bytes(), parse_constant=int)  # NaN raises.
            if data["format"] != FORMAT:
                raise ValueError(f"its format is {data['format']!r}, and this agent's {FORMAT}")
            terms = json_format.ParseDict(data["terms"], LendingTerms(), ignore_unknown_fields=True)
            return terms, LoadHistory.from_data(data["history"])
        except FileNotFoundError:
            pass
        except (OSError, ValueError, LookupError, TypeError, json_format.ParseError) as error:
            details = {"path": str(self._path), "cause": str(error)}
            log.warning("cannot read the load history; starting a new one", extra=details)
        return None

    def write(self, terms: LendingTerms, history: LoadHistory) -> None:
        """It does not wait."""
        as_json = json_format.MessageToDict(terms, preserving_proto_field_name=True)
        data = {"format": FORMAT, "terms": as_json, "history": history.to_data()}
        self._writing = self._writer.submit(self._replace, data)

    def close(self) -> None:
        self._writer.shutdown()

    def _replace(self, data: dict[str, Any]) -> None:
        draft = self._path.with_suffix(".new")
        try:
            draft.touch(0o600)
            with draft.open("w") as file:
                print(json.dumps(data, separators=(",", ":")), file=file, flush=True)
                os.fsync(file.fileno())
            draft.replace(self._path)
        except OSError as error:
            log.warning("cannot save the load history", extra={"cause": str(error)})
