"""Resources and attributes as Mesos spells them: `cpus:4;mem:8G;ports:[31000-32000]`, or JSON."""

import json
import re
from collections.abc import Iterator
from typing import Any

from offerd.core.names import DEFAULT_ROLE, check_name
from offerd.core.resources.amounts import SIZED, describe, format_milli, to_milli
from offerd.core.resources.ranges import Ranges
from offerd.core.resources.vector import Entry, Quantities, Resources, Value
from offerd.errors import Invalid

_ENTRY = re.compile(r"([^():]*?)\s*(?:\(([^()]*)\))?\s*:\s*(.*)", re.DOTALL)
_SIZE = re.compile(r"(.*?\d\.?)\s*([kmgt])(?:i?b|i)?", re.IGNORECASE)
_SPAN = re.compile(r"(\d{1,20})(?:\s*-\s*(\d{1,20}))?")
_MIB_PER_UNIT = {"k": 1 / 1024, "m": 1, "g": 1024, "t": 1024**2}


def parse_resources(text: str) -> Resources:
    return Resources.of(parse_entries(text))


def parse_entries(text: str, default_role: str = DEFAULT_ROLE) -> list[Entry]:
    """Keep entries as they were written, so that `gpus:0` can be told from no mention."""
    read = _json_entries if text.lstrip().startswith(("[", "{")) else _text_entries
    return list(read(text, default_role))


def parse_amounts(text: str) -> Quantities:
    """Read plain amounts, among which zero has a meaning: a limit of `gpus:0` allows none."""
    entries = parse_entries(text)
    Resources.of(entries)  # It checks the names.
    amounts: dict[str, int] = {}
    for name, value, role in entries:
        if not isinstance(value, int) or role != DEFAULT_ROLE:
            raise Invalid(f"give {name} as a plain amount, with no role, ranges or set")
        if name in amounts:
            raise Invalid(f"{name} is given twice")
        amounts[name] = value
    return amounts


def format_amounts(amounts: Quantities) -> str:
    return ";".join(f"{name}:{format_milli(milli)}" for name, milli in amounts.items())


def describe_shape(shape: Resources, gang: int = 0) -> str:
    """Spell it for people: "1 cpu, 4 GiB mem", or for a gang "3 x (1 cpu, 4 GiB mem)"."""
    amounts = [describe(name, milli) for name, milli in shape.quantities.items()]
    each = ", ".join(filter(None, [*amounts, str(shape.named_items)]))
    return f"{gang} x ({each})" if gang else each


def parse_scalar(name: str, text: str) -> int:
    """Return thousandths. `mem` and `disk` take a unit, always binary: 2G is 2GiB is 2048."""
    size = _SIZE.fullmatch(text.strip()) if name in SIZED else None
    try:
        amount = float(size[1]) * _MIB_PER_UNIT[size[2].lower()] if size else float(text)
    except ValueError:
        example = "512 (MiB) or 2G" if name in SIZED else "2 or 0.5"
        hint = "; separate resources with ';'" if ":" in text else ""
        raise Invalid(f"{name} must be a number such as {example}, not {text!r}{hint}") from None
    return to_milli(name, amount)


def parse_attributes(text: str) -> dict[str, str]:
    """Read `rack:r1;os:linux`."""
    attributes: dict[str, str] = {}
    for part in _split(text, ";"):
        name, colon, value = (piece.strip() for piece in part.partition(":"))
        if not colon:
            raise Invalid(f"attribute {part!r} must be NAME:VALUE, as in 'rack:r1;os:linux'")
        if name in attributes:
            raise Invalid(f"attribute {name!r} is given twice")
        attributes[check_name("attribute name", name)] = check_name(f"value of {name}", value)
    return attributes


def _text_entries(text: str, default_role: str) -> Iterator[Entry]:
    for part in _split(text, ";"):
        entry = _ENTRY.fullmatch(part)
        if not entry:
            raise Invalid(
                f"resource {part!r} must be NAME:VALUE or NAME(ROLE):VALUE, as in 'cpus:4;mem:8G'"
            )
        name, role, value = entry.groups()
        yield Entry(name, _text_value(name, value), default_role if role is None else role.strip())


def _text_value(name: str, text: str) -> Value:
    if text.startswith("["):
        spans = [_SPAN.fullmatch(span) for span in _split(text[1:-1], ",")]
        if not text.endswith("]") or not all(spans):
            raise Invalid(f"{name} must be ranges such as [1-5,8-9], not {text!r}")
        return Ranges((int(span[1]), int(span[2] or span[1])) for span in spans if span)
    if text.startswith("{"):
        if not text.endswith("}"):
            raise Invalid(f"{name} must be a set such as {{a,b}}, not {text!r}")
        return _distinct(name, _split(text[1:-1], ","))
    return parse_scalar(name, text)


def _json_entries(text: str, default_role: str) -> Iterator[Entry]:
    try:
        documents = json.loads(text)
        if not isinstance(documents, list):
            raise Invalid("resources in JSON must be an array")
        for document in documents:
            yield _json_entry(document, default_role)
    except KeyError as error:
        raise Invalid(f"a resource in JSON lacks the key {error}") from None
    except (json.JSONDecodeError, AttributeError, TypeError, RecursionError) as error:
        raise Invalid(f"resources are not valid JSON of Mesos's form: {error}") from None


def _json_entry(document: Any, default_role: str) -> Entry:
    name = str(document["name"])
    if "revocable" in document:
        raise Invalid(f"{name} cannot be declared revocable")
    reservation = (document.get("reservations") or [document])[-1]
    role = reservation.get("role", default_role)
    match document["type"]:
        case "SCALAR":
            return Entry(name, parse_scalar(name, str(document["scalar"]["value"])), role)
        case "RANGES":
            spans = [f"{span['begin']}-{span['end']}" for span in document["ranges"]["range"]]
            return Entry(name, _text_value(name, f"[{','.join(spans)}]"), role)
        case "SET":
            return Entry(name, _distinct(name, document["set"]["item"]), role)
        case other:
            raise Invalid(f"{name} has type {other!r}; the types are SCALAR, RANGES and SET")


def _distinct(name: str, items: list[str]) -> frozenset[str]:
    if len(set(items)) < len(items):
        raise Invalid(f"{name} lists an item twice")
    return frozenset(items)


def _split(text: str, separator: str) -> list[str]:
    return [part for part in map(str.strip, text.split(separator)) if part]
