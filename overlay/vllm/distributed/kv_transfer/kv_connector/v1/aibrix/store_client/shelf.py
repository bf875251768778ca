# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What a session needs of one format on one server or folder."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from .messages import DISCONNECTED, Part, Request, Setup

# Called with an object's place in a batch and the buffer that it passes through.
Visit = Callable[[int, memoryview], object]


async def settle(calls: Iterable[Awaitable[Any]]) -> list[Any]:
    """Like `gather`, but nothing is still running when it raises."""
    results = await asyncio.gather(*calls, return_exceptions=True)
    errors = [each for each in results if isinstance(each, BaseException)]
    if errors:
        raise max(errors, key=lambda e: getattr(e, "cause", "") == DISCONNECTED)
    return results


class Memory(NamedTuple):
    """A worker's slots of host memory."""

    setup: Setup
    slots: Any

    def view(self, slot: int, part: Part) -> Any:
        offset = slot * self.setup.slot_bytes + part.offset
        return np.ndarray(part.shape, np.uint8, self.slots, offset, part.strides)

    def stacked(self, slot: int, parts: Sequence[Part]) -> Any:
        """One array of parts that are alike, and lie at equal distances."""
        first, offset = parts[0], slot * self.setup.slot_bytes + parts[0].offset
        step = parts[1].offset - first.offset if len(parts) > 1 else 0
        shape, strides = (len(parts), *first.shape), (step, *first.strides)
        return np.ndarray(shape, np.uint8, self.slots, offset, strides)

    def gather(self, slot: int, part: Part, payload: memoryview) -> None:
        np.ndarray(part.shape, np.uint8, payload)[...] = self.view(slot, part)

    def scatter(self, slot: int, part: Part, payload: memoryview) -> None:
        self.view(slot, part)[...] = np.ndarray(part.shape, np.uint8, payload)

    def empty_tokens(self, request: Request) -> int:
        return request.empty_blocks * self.setup.groups[request.group].tokens_per_block

    def empty_blocks(self, request: Request, tokens: int) -> int:
        """The writer's blocks may be smaller, so one that is empty in part counts."""
        return -(-tokens // self.setup.groups[request.group].tokens_per_block)


class Fetched(NamedTuple):
    num_bytes: int
    empty_blocks: int


class Shelf(Protocol):
    """Its methods raise `StoreError`."""

    async def find(self, root: bytes) -> bool:
        """Whether a chunk is published. That puts off its eviction."""

    async def mark(self, root: bytes, request: Request) -> bool:
        """Publishes a chunk that all workers have saved."""

    async def unmark(self, root: bytes) -> None:
        """Withdraws a chunk."""

    async def save(self, root: bytes, request: Request) -> int:
        """Writes this worker's share of a group. Returns the bytes."""

    async def fetch(self, root: bytes, request: Request) -> Fetched | None:
        """Fills a slot. Returns None if the chunk is not there at all."""


class Objects(Protocol):
    """A store of named objects. Those of a batch have one size."""

    name: str

    def batch_size(self, num_objects: int, size: int) -> int: ...

    async def has(self, name: bytes) -> bool: ...

    async def touch(self, name: bytes) -> None:
        """Puts off the eviction of an object that has just been read."""

    async def delete(self, name: bytes) -> None: ...

    async def put(self, names: Sequence[bytes], size: int, fill: Visit) -> None: ...

    async def get(self, names: Sequence[bytes], size: int, use: Visit) -> None: ...
