"""The stored form of the core's records: a key, and JSON."""

from typing import Any

from pydantic import TypeAdapter

from offerd.core.books.records import (
    AgentInfo,
    Drain,
    FrameworkInfo,
    Job,
    Record,
    Request,
    RoleChange,
    Task,
)

FORMAT_VERSION = 1

_KINDS: dict[type[Record], str] = {
    AgentInfo: "agent",
    Drain: "drain",
    RoleChange: "role",
    FrameworkInfo: "framework",
    Request: "request",
    Job: "job",
    Task: "task",
}
_ADAPTERS: dict[str, TypeAdapter[Any]] = {kind: TypeAdapter(cls) for cls, kind in _KINDS.items()}


def key_of(record: Record) -> str:
    return f"{_KINDS[type(record)]}/{record.id}"


def encode(record: Record) -> bytes:
    return _ADAPTERS[_KINDS[type(record)]].dump_json(record)


def decode(key: str, value: bytes) -> Record:
    record: Record = _ADAPTERS[key.partition("/")[0]].validate_json(value)
    return record
