# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Which chunk is in which slot of host memory. All workers use the same slots."""

from collections import Counter, OrderedDict
from collections.abc import Hashable


class Slots:
    """A slot is held by each transfer that uses it, and by the entry cached in it."""

    def __init__(self, count: int) -> None:
        self._free = list(reversed(range(count)))
        self._holds: Counter[int] = Counter()
        self._cached: OrderedDict[Hashable, int] = OrderedDict()

    def __contains__(self, entry: Hashable) -> bool:
        return entry in self._cached

    def take(self) -> int | None:
        """Holds an empty slot, if need be that of the least recently used entry."""
        if not self._free:
            idle = (e for e, slot in self._cached.items() if self._holds[slot] == 1)
            self.forget(next(idle, None))
        if not self._free:
            return None
        self._holds[slot := self._free.pop()] = 1
        return slot

    def hold(self, entry: Hashable) -> int | None:
        """Holds an entry's slot, if it is cached."""
        if (slot := self._cached.get(entry)) is not None:
            self.touch(entry)
            self._holds[slot] += 1
        return slot

    def release(self, slot: int) -> None:
        self._holds[slot] -= 1
        if not self._holds[slot]:
            self._free.append(slot)

    def cache(self, entry: Hashable, slot: int) -> None:
        self._holds[slot] += 1
        self.forget(entry)
        self._cached[entry] = slot

    def touch(self, entry: Hashable) -> None:
        if entry in self._cached:
            self._cached.move_to_end(entry)

    def forget(self, entry: Hashable) -> None:
        if entry in self._cached:
            self.release(self._cached.pop(entry))

    def forget_all(self) -> None:
        for entry in list(self._cached):
            self.forget(entry)
