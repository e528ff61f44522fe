"""Conditions on an agent's attributes, such as `rack=r1`, `os in linux,bsd` or `ram>=64`."""

import math
import operator
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from offerd.core.names import check_name
from offerd.errors import Invalid

HOST = "host"  # Every agent has this attribute: its name, unless it says otherwise.
MAX_CONSTRAINTS = 100
MAX_VALUES = 1000

_COMPARISONS: dict[str, Callable[[float, float], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_ATTRIBUTE = r"(?P<attribute>[^\s=!<>,;:~]+)"
_PRESENCE = re.compile(rf"(?P<absent>!?)\s*{_ATTRIBUTE}(?:\s+(?P<word>exists|absent))?")
_RELATION = re.compile(rf"{_ATTRIBUTE}\s*(?P<operator>==?|!=|[<>]=?)\s*(?P<values>[^=<>~\s].*)")
_MEMBERSHIP = re.compile(rf"{_ATTRIBUTE}\s+(?P<operator>(?:not\s+)?in)\b\s*(?P<values>.+)")


@dataclass(frozen=True, slots=True)
class Constraint:
    attribute: str
    operator: str  # "in", "not in", "exists", "absent", or a comparison.
    values: tuple[str, ...] = ()

    def holds_for(self, value: str | None) -> bool:
        """`value` is None where the agent lacks the attribute."""
        match self.operator:
            case "in":
                return value in self.values
            case "not in":
                return value not in self.values
            case "exists":
                return value is not None
            case "absent":
                return value is None
        return _COMPARISONS[self.operator](_number(value), float(self.values[0]))

    def __str__(self) -> str:
        if not self.values:
            return self.attribute if self.operator == "exists" else f"!{self.attribute}"
        if len(self.values) > 1:
            return f"{self.attribute} {self.operator} {','.join(map(_quoted, self.values))}"
        symbol = {"in": "=", "not in": "!="}.get(self.operator, self.operator)
        return f"{self.attribute}{symbol}{self.values[0]}"


def parse_constraints(texts: Iterable[str]) -> tuple[Constraint, ...]:
    texts = [texts] if isinstance(texts, str) else list(texts)
    if len(texts) > MAX_CONSTRAINTS:
        raise Invalid(f"there are {len(texts)} constraints; the limit is {MAX_CONSTRAINTS}")
    return tuple(map(parse_constraint, texts))


def parse_constraint(text: str) -> Constraint:
    text = text.strip()
    if match := _PRESENCE.fullmatch(text):
        absent = bool(match["absent"]) != (match["word"] == "absent")
        return Constraint(_attribute(match), "absent" if absent else "exists")
    if match := _MEMBERSHIP.fullmatch(text):
        values = [_listed_value(each) for each in match["values"].strip("()[]{}").split(",")]
        if len(values) > MAX_VALUES:
            raise Invalid(f"a constraint lists {len(values)} values; the limit is {MAX_VALUES}")
        return Constraint(_attribute(match), " ".join(match["operator"].split()), tuple(values))
    if match := _RELATION.fullmatch(text):
        return _relation(_attribute(match), match["operator"], _value(match["values"]))
    raise Invalid(
        f"{text[:100]!r} is not a constraint: write rack=r1, rack!=r1, 'rack in r1,r2', "
        "'rack not in r1,r2', 'ram>=64', ssd (it exists) or '!ssd'"
    )


def _relation(attribute: str, symbol: str, value: str) -> Constraint:
    if symbol in _COMPARISONS:
        if not math.isfinite(_number(value)):
            raise Invalid(f"{attribute}{symbol} needs a number, not {value!r}")
        return Constraint(attribute, symbol, (value,))
    if "," in value or ";" in value:
        raise Invalid(
            f"{attribute}{symbol}{value} is ambiguous: write '{attribute} in a,b' for any of "
            "several values, and give each further constraint on its own"
        )
    return Constraint(attribute, "not in" if symbol == "!=" else "in", (value,))


def _attribute(match: re.Match[str]) -> str:
    return check_name("attribute name", match["attribute"])


def _value(text: str) -> str:
    return check_name("constraint's value", text.strip().strip("'\""))


def _listed_value(text: str) -> str:
    text = text.strip()
    if len(words := text.split()) > 1 and not re.fullmatch(r"'[^']*'|\"[^\"]*\"", text):
        raise Invalid(
            f"{text[:100]!r} is ambiguous: write {','.join(words)[:100]} for several values, "
            "or put one that has a space in quotes"
        )
    return _value(text)


def _quoted(value: str) -> str:
    if " " not in value:
        return value
    return f'"{value}"' if "'" in value else f"'{value}'"


def _number(text: str | None) -> float:
    """What is not a number compares false with everything."""
    try:
        return float(text or "")
    except ValueError:
        return math.nan


@dataclass(frozen=True, slots=True)
class OfferConstraints:
    """Which agents a framework wants classic offers from, in one role."""

    any_of: tuple[tuple[Constraint, ...], ...] = ()  # All of some one group. Empty: any agent.
    prefer: tuple[Constraint, ...] = ()
    avoid: tuple[Constraint, ...] = ()
