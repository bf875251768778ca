"""Variables that change as a script goes on, while each command keeps its own view."""

import bisect
import copy
from collections.abc import Iterator, Mapping

from stagewise.check.findings import Word


class Environment(Mapping[str, Word]):
    """It keeps every change, so that a snapshot need copy nothing."""

    def __init__(self, inherited: Mapping[str, Word]) -> None:
        self._inherited, self._time = inherited, 0
        self._changes: dict[str, list[tuple[int, Word | None]]] = {}

    def set(self, name: str, value: Word | None) -> None:
        """Give a variable a value, or remove it. Never call this on a snapshot."""
        self._time += 1
        self._changes.setdefault(name, []).append((self._time, value))

    def snapshot(self) -> Mapping[str, Word]:
        """The variables as they are now."""
        return copy.copy(self)

    def __getitem__(self, name: str) -> Word:
        changes = self._changes.get(name, ())
        if not (count := bisect.bisect(changes, self._time, key=lambda c: c[0])):
            return self._inherited[name]
        if (value := changes[count - 1][1]) is None:
            raise KeyError(name)
        return value

    def __iter__(self) -> Iterator[str]:
        names = dict.fromkeys([*self._inherited, *self._changes])
        return (name for name in names if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def with_more(env: Mapping[str, Word], more: Mapping[str, Word]) -> Mapping[str, Word]:
    """The same variables, with those that one command sets for itself."""
    own = Environment(env)
    for name, value in more.items():
        own.set(name, value)
    return own
