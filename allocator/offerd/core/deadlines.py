"""Things that fall due. A cancelled one leaves nothing behind."""

from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

from sortedcontainers import SortedDict

Key = TypeVar("Key", bound=Hashable)


class Deadlines(Generic[Key]):
    def __init__(self) -> None:
        self._due_ms: dict[Key, int] = {}
        self._by_time: SortedDict[int, dict[Key, None]] = SortedDict()

    def __len__(self) -> int:
        return len(self._due_ms)

    def __contains__(self, key: Key) -> bool:
        return key in self._due_ms

    @property
    def next_ms(self) -> int | None:
        return self._by_time.peekitem(0)[0] if self._due_ms else None

    def set(self, key: Key, due_ms: int) -> None:
        self.cancel(key)
        self._due_ms[key] = due_ms
        self._by_time.setdefault(due_ms, {})[key] = None

    def cancel(self, key: Key) -> None:
        due_ms = self._due_ms.pop(key, None)
        if due_ms is not None:
            del self._by_time[due_ms][key]
            if not self._by_time[due_ms]:
                del self._by_time[due_ms]

    def pop_due(self, now_ms: int) -> Iterator[Key]:
        while (due_ms := self.next_ms) is not None and due_ms <= now_ms:
            for key in list(self._by_time[due_ms]):
                if self._due_ms.get(key) == due_ms:  # Acting on one may have cancelled another.
                    self.cancel(key)
                    yield key
