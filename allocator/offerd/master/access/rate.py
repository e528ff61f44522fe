"""Bounds how often each principal may call."""

from offerd.errors import TooFast

_BURST_SECONDS = 10


class RateLimit:
    def __init__(self, per_second: float, setting: str) -> None:
        self._per_second = per_second
        self._setting = setting
        self._paid_until_ms: dict[str, float] = {}

    def charge(self, principal: str, calls: int, now_ms: int) -> None:
        paid_until_ms = max(self._paid_until_ms.get(principal, 0), now_ms)
        if paid_until_ms - now_ms >= _BURST_SECONDS * 1000:
            raise TooFast(
                f"{principal} makes more than {self._per_second:,g} calls a second, which is the "
                f"limit (limits.{self._setting}); slow down"
            )
        self._paid_until_ms[principal] = paid_until_ms + 1000 * calls / self._per_second
