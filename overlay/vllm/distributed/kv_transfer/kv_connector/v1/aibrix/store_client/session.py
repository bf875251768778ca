# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Serves one engine process: moves chunks between its slots and the store."""

import asyncio
import functools
import os
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from .folder import Folder, Threads
from .messages import MISSING, TIMEOUT, UNAVAILABLE, Reply, Request, Setup, StoreError
from .objects import FORMAT_VERSION, ROOT_BYTES
from .part_objects import PartObjects
from .shelf import Memory, Objects, Shelf, settle

_Result = TypeVar("_Result")


class Session:
    """It imports AIBrix only for InfiniStore, and xxhash only for format 2."""

    def __init__(self, setup: Setup, slots: Any) -> None:
        """`slots` is the worker's host memory, as a buffer."""
        self._setup, self._memory = setup, Memory(setup, slots)
        self._shelf = functools.lru_cache(1024)(self._new_shelf)
        self._cluster, self._has_folder = None, False
        if setup.settings.backend == "SHFS":
            self._threads = Threads(setup.settings)
        else:
            from .cluster import Cluster

            self._cluster = Cluster(setup)

    def _new_shelf(self, version: int, server: Objects | None) -> Shelf:
        if version == FORMAT_VERSION:
            objects = server or Folder(self._threads, self._setup.settings)
            return PartObjects(objects, self._memory)
        from .chunk_folders import ChunkFolders
        from .packed_objects import PackedObjects

        if server:
            return PackedObjects(server, self._memory)
        return ChunkFolders(self._threads, self._memory)

    def _open_folder(self, avoid: list[str]) -> str:
        if (name := self._setup.settings.shfs_root) in avoid:
            raise StoreError(UNAVAILABLE, f"{name} is left alone after a timeout")
        try:
            if not (self._has_folder or os.path.exists(name)):
                os.makedirs(name, exist_ok=True)
        except OSError as error:
            raise StoreError(UNAVAILABLE, f"cannot open {name}: {error}") from None
        self._has_folder = True
        return name

    async def serve(self, request: Request) -> Reply:
        async def on(
            version: int, root: bytes, work: Callable[[Shelf], Awaitable[_Result]]
        ) -> _Result:
            if self._cluster:
                # Leave time to answer: an absent server need not end the session.
                wait = deadline - request.seconds / 2
                server = await self._cluster.holder(root, wait, request.avoid)
                name = server.name
            else:
                server, name = None, self._open_folder(request.avoid)
            task = asyncio.ensure_future(work(self._shelf(version, server)))
            await asyncio.wait([task], timeout=max(0, deadline - time.monotonic()))
            if not task.done():
                reply.stuck.append(name)
                raise StoreError(TIMEOUT, f"{name} gave no answer in time")
            return task.result()

        async def one(index: int, joined: bytes) -> None:
            starts = range(0, len(joined), ROOT_BYTES)
            roots = zip(self._setup.formats, (joined[i:][:ROOT_BYTES] for i in starts))
            for version, root in roots:
                act = functools.partial(self._act, request, reply, root)
                if (done := await on(version, root, act)) is not None:
                    reply.done[index] = done
                    return
            if request.op == "fetch":
                raise StoreError(MISSING, "the store no longer has a chunk")
            reply.done[index] = request.op == "unmark"

        if self._cluster:
            self._cluster.drop_former_members()
        deadline = time.monotonic() + request.seconds
        reply = Reply([False] * len(request.roots))
        try:
            await settle(one(*each) for each in enumerate(request.roots))
        except StoreError as error:
            reply.cause, reply.message = error.cause, str(error)
        return reply

    async def _act(
        self, request: Request, reply: Reply, root: bytes, shelf: Shelf
    ) -> bool | None:
        """Whether it is done, or None to go on with the next format."""
        if request.op == "find":
            return await shelf.find(root) or None
        if request.op == "mark":
            return await shelf.mark(root, request)
        if request.op == "save":
            reply.num_bytes = await shelf.save(root, request)
            return True
        if request.op == "unmark":
            await shelf.unmark(root)
        elif fetched := await shelf.fetch(root, request):
            reply.num_bytes, reply.empty_blocks = fetched
            return True
        return None
