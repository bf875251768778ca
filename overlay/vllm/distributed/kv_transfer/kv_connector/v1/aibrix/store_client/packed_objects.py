# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Format 2 where only whole objects can be read: an object for each small pack.

A chunk's marker gives the id and the length of its contents, which are an object too.
"""

import hashlib
import struct

from . import records
from .messages import CORRUPT, MISSING, Part, Request, StoreError
from .objects import MARKER, TRAILER_BYTES
from .part_objects import is_marked
from .shelf import Fetched, Memory, Objects, settle
from .tables import VERSION, Table, in_objects, parse_contents, table_of

_POINTER = struct.Struct("<8sQ")


class PackedObjects:
    def __init__(self, objects: Objects, memory: Memory) -> None:
        self._objects, self._memory = objects, memory
        self._packs = [
            [(table_of(pack), pack) for pack in in_objects(group.parts[VERSION])]
            for group in memory.setup.groups
        ]

    def _check(self, name: bytes, record: memoryview) -> int:
        empty = records.check(name, record[:-TRAILER_BYTES], record[-TRAILER_BYTES:])
        if empty is None:
            raise StoreError(CORRUPT, f"{self._objects.name} has a corrupt object")
        return empty

    async def _write(self, name: bytes, payload: bytes) -> None:
        def fill(_: int, data: memoryview) -> None:
            data[:] = payload + records.trailer(name, payload)

        await self._objects.put([name], len(payload) + TRAILER_BYTES, fill)

    async def _read(self, name: bytes, size: int) -> bytes:
        def use(_: int, data: memoryview) -> None:
            self._check(name, data)
            payload.extend(data[:size])

        payload = bytearray()
        await self._objects.get([name], size + TRAILER_BYTES, use)
        return bytes(payload)

    async def find(self, root: bytes) -> bool:
        read = self._read(root + MARKER, _POINTER.size)
        return await is_marked(self._objects, root, read)

    async def mark(self, root: bytes, request: Request) -> bool:
        if await self._objects.has(root + MARKER):
            return True
        # The workers save nothing while another layout's marker is there.
        tables = parse_contents(request.contents)
        if not all(await settle(self._objects.has(root + t.id) for t in tables)):
            return False
        name = hashlib.sha256(b"contents" + request.contents).digest()[: len(MARKER)]
        await self._objects.delete(root + name)
        await self._write(root + name, request.contents)
        await self._write(root + MARKER, _POINTER.pack(name, len(request.contents)))
        return True

    async def unmark(self, root: bytes) -> None:
        await self._objects.delete(root + MARKER)

    async def save(self, root: bytes, request: Request) -> int:
        async def send(table: Table, pack: list[Part]) -> None:
            def fill(_: int, data: memoryview) -> None:
                for part, (_id, at, size) in zip(pack, table.records.values()):
                    self._memory.gather(request.slot, part, payload := data[at:][:size])
                    trailer = records.trailer(root + part.id, payload, empty_tokens)
                    data[at + size :][:TRAILER_BYTES] = trailer

            if request.overwrite:
                # When InfiniStore evicts a value that was replaced, the new one goes.
                await self._objects.delete(root + table.id)
            await self._objects.put([root + table.id], table.size, fill)

        empty_tokens = self._memory.empty_tokens(request)
        mine = [p for p in self._packs[request.group] if p[1][0].is_written_here(root)]
        if not mine or (
            not request.overwrite and await self._objects.has(root + MARKER)
        ):
            return 0
        await settle(send(*each) for each in mine)
        return sum(table.size for table, _ in mine)

    async def fetch(self, root: bytes, request: Request) -> Fetched | None:
        async def receive(table: Table) -> None:
            def use(_: int, data: memoryview) -> None:
                for part in map(wanted.__getitem__, table.records.keys() & wanted):
                    record = data[table.records[part.id].offset :]
                    record = record[: part.size + TRAILER_BYTES]
                    empty_tokens.add(self._check(root + part.id, record))
                    self._memory.scatter(request.slot, part, record)

            await self._objects.get([root + table.id], table.size, use)

        if not await self._objects.has(root + MARKER):
            return None
        name, size = _POINTER.unpack(await self._read(root + MARKER, _POINTER.size))
        contents = parse_contents(await self._read(root + name, size))
        parts = self._memory.setup.groups[request.group].parts[VERSION]
        wanted, empty_tokens = {part.id: part for part in parts}, {0}
        tables = [t for t in contents if not wanted.keys().isdisjoint(t.records)]
        if wanted.keys() - {each for table in tables for each in table.records}:
            raise StoreError(MISSING, f"{self._objects.name} lacks a part of a chunk")
        await settle(map(receive, tables))
        empty_blocks = self._memory.empty_blocks(request, max(empty_tokens))
        return Fetched(sum(table.size for table in tables), empty_blocks)
