"""Field types for settings, scenarios and stored records."""

import re
from typing import Annotated

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
)

from offerd.core.names import check_role
from offerd.core.resources import Resources, parse_resources
from offerd.errors import Invalid

DAY_MS = 86_400_000
MAX_DURATION_MS = 3650 * DAY_MS
MAX_WEIGHT = 1_000_000

_DURATION = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(ms|s|m|min|h|d|)\s*", re.IGNORECASE)
_UNIT_MS = {"ms": 1, "": 1000, "s": 1000, "m": 60_000, "min": 60_000, "h": 3_600_000, "d": DAY_MS}


class Model(BaseModel):
    """A table in a file that people write."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def parse_duration(value: object) -> int:
    """Return the milliseconds in a number of seconds, or in text such as "15m"."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        milliseconds = value * 1000
    elif isinstance(value, str) and (match := _DURATION.fullmatch(value)):
        milliseconds = float(match[1]) * _UNIT_MS[match[2].lower()]
    else:
        raise Invalid(f"{value!r} is not a duration: give seconds, or '90s', '15m', '2h' or '7d'")
    if not 0 <= milliseconds <= MAX_DURATION_MS:
        raise Invalid(f"a duration must be from 0 to ten years, not {value!r}")
    return round(milliseconds)


def _positive(milliseconds: int) -> int:
    if not milliseconds:
        raise Invalid("it must be at least a millisecond")
    return milliseconds


def _resources(value: object) -> Resources:
    if isinstance(value, Resources):
        return value
    if isinstance(value, str):
        return parse_resources(value)
    raise Invalid(f'resources are text such as "cpus:4;mem:8G", not {value!r}')


Duration = Annotated[int, BeforeValidator(parse_duration)]  # Written in seconds, held in ms.
Period = Annotated[Duration, AfterValidator(_positive)]
ResourceText = Annotated[Resources, PlainValidator(_resources), PlainSerializer(Resources.__str__)]
RoleName = Annotated[str, AfterValidator(check_role)]
Weight = Annotated[float, Field(ge=0.001, le=MAX_WEIGHT)]
