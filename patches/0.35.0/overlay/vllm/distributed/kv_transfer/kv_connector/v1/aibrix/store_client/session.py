# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Serves one engine process: moves chunks between its slots and the store."""

import asyncio
import itertools
import math
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from aibrix_kvcache.memory import ExternalMemoryRegion

from .backends import settle
from .cluster import Backend, Cluster
from .messages import (
    CORRUPT,
    MAX_ROOTS_PER_REQUEST,
    MISSING,
    Part,
    Reply,
    Request,
    Setup,
    StoreError,
)
from .objects import MARKER, TRAILER_BYTES, Buffer, seal, unseal


@dataclass(frozen=True)
class _Object:
    """A part, and the place in the slab from which it is sent."""

    part: Part
    buffer: Buffer


def _size(part: Part) -> int:
    return math.prod(part.shape) + TRAILER_BYTES


def _check(backend: Backend, name: bytes, buffer: Buffer) -> int:
    """An object's number of leading empty blocks."""
    if (empty_blocks := unseal(name, buffer.data)) is None:
        raise StoreError(CORRUPT, f"{backend.name} has a corrupt object")
    return empty_blocks


class Session:
    def __init__(self, setup: Setup, slots: Any) -> None:
        """`slots` is the worker's host memory, as a buffer."""
        self._setup, self._slots = setup, slots
        markers = [Part(MARKER, 0, (0,), (1,))] * MAX_ROOTS_PER_REQUEST
        groups = [*setup.parts_by_group, markers]
        size = max(sum(map(_size, parts)) for parts in groups)
        self._slab = torch.zeros(size, dtype=torch.uint8)
        *self._groups, self._markers = ([*self._place(parts)] for parts in groups)
        self._cluster = Cluster(setup, self._slab)
        self._turns = asyncio.Semaphore(setup.settings.num_threads)

    def _place(self, parts: Sequence[Part]) -> Iterator[_Object]:
        at = 0
        for part in sorted(parts, key=_size):
            data = self._slab.numpy()[at : at + _size(part)]
            region = ExternalMemoryRegion(self._slab, at, len(data))
            yield _Object(part, Buffer(data.data, data[:-TRAILER_BYTES], region))
            at += len(data)

    async def serve(self, request: Request) -> Reply:
        self._cluster.drop_former_members()
        # Leave time to answer: a server that is not there need not end the session.
        deadline = time.monotonic() + request.seconds / 2
        reply = Reply()
        try:
            if request.op in ("save", "fetch"):
                backend = self._cluster.holder(request.roots[0], deadline)
                move = self._save if request.op == "save" else self._fetch
                await move(backend, request, reply)
            else:
                await self._serve_markers(request, reply, deadline)
        except StoreError as error:
            reply.cause, reply.message = error.cause, str(error)
        return reply

    async def _serve_markers(
        self, request: Request, reply: Reply, deadline: float
    ) -> None:
        async def one(index: int, root: bytes) -> None:
            backend = self._cluster.holder(root, deadline)
            name, marker = root + MARKER, self._markers[index].buffer
            if request.op == "mark":
                if not await backend.has(name):
                    await backend.put([name], [marker], lambda _, b: seal(name, b.data))
            elif request.op == "unmark":
                await backend.delete(name)
            elif not await self._is_marked(backend, name, marker):
                return
            reply.done[index] = True

        reply.done = [False] * len(request.roots)
        await settle(itertools.starmap(one, enumerate(request.roots)))

    async def _is_marked(self, backend: Backend, name: bytes, marker: Buffer) -> bool:
        """Reads the marker, so that it is not evicted long before its objects."""
        try:
            await backend.get(
                [name], [marker], lambda _, buffer: _check(backend, name, buffer)
            )
            return True
        except StoreError as error:
            if error.cause == MISSING:
                return False
            if error.cause != CORRUPT:
                raise
        await backend.delete(name)
        return False

    def _in_slot(self, slot: int, part: Part) -> Any:
        offset = slot * self._setup.slot_bytes + part.offset
        return np.ndarray(part.shape, np.uint8, self._slots, offset, part.strides)

    async def _in_batches(
        self,
        backend: Backend,
        objects: Sequence[_Object],
        move: Callable[[Sequence[_Object]], Awaitable[None]],
    ) -> int:
        async def in_turn(batch: Sequence[_Object]) -> None:
            async with self._turns:
                await move(batch)

        step, batches = backend.batch_size(len(objects)), []
        for _, run in itertools.groupby(objects, lambda each: len(each.buffer.data)):
            alike = list(run)
            batches += [alike[i : i + step] for i in range(0, len(alike), step)]
        await settle(map(in_turn, batches))
        return sum(len(each.buffer.data) for each in objects)

    async def _save(self, backend: Backend, request: Request, reply: Reply) -> None:
        (root,) = request.roots

        async def send(batch: Sequence[_Object]) -> None:
            def pack(index: int, buffer: Buffer) -> None:
                source = self._in_slot(request.slot, batch[index].part)
                buffer.payload.reshape(source.shape)[...] = source
                seal(names[index], buffer.data, request.empty_blocks)

            names = [root + each.part.id for each in batch]
            if request.overwrite:
                # When InfiniStore evicts a value that was replaced, the new one goes.
                await settle(map(backend.delete, names))
            await backend.put(names, [each.buffer for each in batch], pack)

        mine = [
            each
            for each in self._groups[request.group]
            if root[0] % each.part.num_writers == each.part.writer_index
        ]
        if mine and (request.overwrite or not await backend.has(root + MARKER)):
            reply.num_bytes = await self._in_batches(backend, mine, send)

    async def _fetch(self, backend: Backend, request: Request, reply: Reply) -> None:
        (root,) = request.roots
        empty_blocks = {0}

        async def receive(batch: Sequence[_Object]) -> None:
            def unpack(index: int, buffer: Buffer) -> None:
                empty_blocks.add(_check(backend, names[index], buffer))
                target = self._in_slot(request.slot, batch[index].part)
                target[...] = buffer.payload.reshape(target.shape)

            names = [root + each.part.id for each in batch]
            await backend.get(names, [each.buffer for each in batch], unpack)

        objects = self._groups[request.group]
        reply.num_bytes = await self._in_batches(backend, objects, receive)
        reply.empty_blocks = max(empty_blocks)
