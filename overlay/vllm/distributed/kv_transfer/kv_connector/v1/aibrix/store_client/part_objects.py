# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Format 1: an object for each part, and a marker for each chunk."""

import itertools
from collections.abc import Awaitable, Callable, Sequence

from .messages import CORRUPT, MISSING, Part, Request, StoreError
from .objects import FORMAT_VERSION, MARKER, TRAILER_BYTES, seal, unseal
from .shelf import Fetched, Memory, Objects, settle


async def is_marked(objects: Objects, root: bytes, read: Awaitable[object]) -> bool:
    """Whether a marker can be read. One that is corrupt is deleted."""
    try:
        await read
        await objects.touch(root + MARKER)
        return True
    except StoreError as error:
        if error.cause == MISSING:
            return False
        if error.cause != CORRUPT:
            raise
    await objects.delete(root + MARKER)
    return False


class PartObjects:
    def __init__(self, objects: Objects, memory: Memory) -> None:
        self._objects, self._memory = objects, memory

    def _parts(self, request: Request) -> list[Part]:
        return self._memory.setup.groups[request.group].parts[FORMAT_VERSION]

    def _check(self, name: bytes, data: memoryview) -> int:
        """An object's number of leading empty blocks."""
        if (empty_blocks := unseal(name, data)) is None:
            raise StoreError(CORRUPT, f"{self._objects.name} has a corrupt object")
        return empty_blocks

    async def find(self, root: bytes) -> bool:
        name = root + MARKER
        read = self._objects.get(
            [name], TRAILER_BYTES, lambda _, b: self._check(name, b)
        )
        return await is_marked(self._objects, root, read)

    async def mark(self, root: bytes, request: Request) -> bool:
        if not await self._objects.has(name := root + MARKER):
            await self._objects.put([name], TRAILER_BYTES, lambda _, b: seal(name, b))
        return True

    async def unmark(self, root: bytes) -> None:
        await self._objects.delete(root + MARKER)

    async def _in_batches(
        self,
        parts: Sequence[Part],
        move: Callable[[Sequence[Part], int], Awaitable[None]],
    ) -> int:
        def size_of(part: Part) -> int:
            return part.size + TRAILER_BYTES

        moves: list[Awaitable[None]] = []
        for size, run in itertools.groupby(sorted(parts, key=size_of), size_of):
            alike, step = list(run), self._objects.batch_size(len(parts), size)
            moves += (
                move(alike[i : i + step], size) for i in range(0, len(alike), step)
            )
        await settle(moves)
        return sum(map(size_of, parts))

    async def save(self, root: bytes, request: Request) -> int:
        async def send(batch: Sequence[Part], size: int) -> None:
            def pack(index: int, data: memoryview) -> None:
                self._memory.gather(request.slot, batch[index], data)
                seal(names[index], data, request.empty_blocks)

            names = [root + part.id for part in batch]
            if request.overwrite:
                # When InfiniStore evicts a value that was replaced, the new one goes.
                await settle(map(self._objects.delete, names))
            await self._objects.put(names, size, pack)

        mine = [part for part in self._parts(request) if part.is_written_here(root)]
        if mine and (request.overwrite or not await self._objects.has(root + MARKER)):
            return await self._in_batches(mine, send)
        return 0

    async def fetch(self, root: bytes, request: Request) -> Fetched | None:
        async def receive(batch: Sequence[Part], size: int) -> None:
            def unpack(index: int, data: memoryview) -> None:
                empty_blocks.add(self._check(names[index], data))
                self._memory.scatter(request.slot, batch[index], data)

            names = [root + part.id for part in batch]
            await self._objects.get(names, size, unpack)

        # The marker may be in a folder that only the scheduler's node has.
        empty_blocks = {0}
        num_bytes = await self._in_batches(self._parts(request), receive)
        return Fetched(num_bytes, max(empty_blocks))
