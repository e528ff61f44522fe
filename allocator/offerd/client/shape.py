"""What each task of a job needs, as keyword arguments."""

from collections.abc import Mapping
from functools import lru_cache
from typing import TypedDict

from offerd.core.resources import MILLI, Entry, Resources, parse_entries, parse_scalar
from offerd.errors import Invalid

DEFAULTS = {"cpus": "0.5", "mem": "512"}
_LOWEST_USUAL_PORT = 1024

Amount = float | str | None


class Shape(TypedDict, total=False):
    cpus: Amount  # Default: 0.5.
    mem: Amount  # MiB, or text with a unit. Default: 512.
    gpus: Amount
    ports: Amount  # How many.
    resources: str | Mapping[str, Amount]  # Anything else: "disk:10G;licences:1", or by name.


def make_shape(
    cpus: Amount = None,
    mem: Amount = None,
    gpus: Amount = None,
    ports: Amount = None,
    resources: str | Mapping[str, Amount] = "",
) -> Resources:
    if isinstance(resources, Mapping):
        resources = ";".join(f"{name}:{amount}" for name, amount in resources.items())
    if not isinstance(resources, str):
        raise Invalid(f"resources is a text such as 'disk:10G;licences:1', not {resources!r}")
    amounts = (None if amount is None else str(amount) for amount in (cpus, mem, gpus, ports))
    return _parse_shape(resources, *amounts)


@lru_cache(maxsize=256)  # A script submits the same few again and again.
def _parse_shape(
    resources: str, cpus: str | None, mem: str | None, gpus: str | None, ports: str | None
) -> Resources:
    if ports is not None and parse_scalar("ports", ports) >= _LOWEST_USUAL_PORT * MILLI:
        raise Invalid(
            f"ports says how many a task needs; for port {ports} itself, "
            f"ask for the resources 'ports:[{ports}]'"
        )
    entries = parse_entries(resources)
    named = {entry.name for entry in entries}
    for name, amount in (("cpus", cpus), ("mem", mem), ("gpus", gpus), ("ports", ports)):
        if name not in named:
            text = DEFAULTS.get(name, "0") if amount is None else amount
            entries.append(Entry(name, parse_scalar(name, text)))
        elif amount is not None:
            raise Invalid(f"{name} is given twice: as {amount}, and in {resources!r}")
    return Resources.of(entries)
