# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""InfiniStore through AIBrix's connector, a batch of objects at a time."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncGenerator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import infinistore
import torch
from aibrix_kvcache.l2.connectors.infinistore import InfiniStoreConnector
from aibrix_kvcache.memory import ExternalMemoryRegion

from .messages import CORRUPT, DISCONNECTED, MISSING, Setup, StoreError
from .objects import TRAILER_BYTES, folder_name
from .rdma import rdma_device
from .shelf import Visit, settle
from .tables import OBJECT_BYTES

TAKES_GID_INDEX = hasattr(infinistore.ClientConfig, "hint_gid_index")
_CONNECT_SECONDS = 2
# Less than this is hashed sooner than a thread takes it over.
_SMALL_BYTES = 64 << 10


async def _visit_all(buffers: Sequence[memoryview], visit: Visit) -> None:
    def visit_all() -> None:
        for index, buffer in enumerate(buffers):
            visit(index, buffer)

    if sum(map(len, buffers)) < _SMALL_BYTES:
        visit_all()
    else:
        await asyncio.to_thread(visit_all)


class Server:
    """A batch passes through a lane: a piece of memory that RDMA may reach."""

    def __init__(self, name: str, connector: Any, setup: Setup) -> None:
        self.name, self._connector, self._settings = name, connector, setup.settings
        self._check(connector.open())
        self._batched = connector.feature.rdma
        parts = (p for g in setup.groups for each in g.parts.values() for p in each)
        self._lane = max([OBJECT_BYTES, *(part.size + TRAILER_BYTES for part in parts)])
        size = self._lane * self._settings.num_threads
        self._slab = torch.empty(size, dtype=torch.uint8)
        self._free = list(range(0, size, self._lane))
        self._turns = asyncio.Semaphore(len(self._free))
        if self._batched:
            self._check(connector.register_slabs([self._slab]))

    def batch_size(self, num_objects: int, size: int) -> int:
        return min(self._settings.batch_size, self._lane // size)

    @contextlib.asynccontextmanager
    async def _room(
        self, count: int, size: int
    ) -> AsyncGenerator[tuple[list[memoryview], list[Any]], None]:
        """Buffers, and AIBrix's views of them."""
        if count * size > self._lane:
            raise StoreError(CORRUPT, f"{self.name} has an object that is too large")
        async with self._turns:
            start = self._free.pop()
            places, data = range(start, start + count * size, size), self._slab.numpy()
            try:
                yield (
                    [data[at : at + size].data for at in places],
                    [ExternalMemoryRegion(self._slab, at, size) for at in places],
                )
            finally:
                self._free.append(start)

    def _check(self, status: Any) -> None:
        if status.is_not_found():
            raise StoreError(MISSING, f"{self.name} no longer has an object")
        if not status.is_ok():
            text = str(status.value)
            too_long_for_rdma = text.endswith("ret = 400")
            cause = CORRUPT if too_long_for_rdma else DISCONNECTED
            raise StoreError(cause, f"{self.name}: {text}")

    def _check_batch(self, statuses: Any) -> None:
        for status in statuses if isinstance(statuses, list) else [statuses]:
            self._check(status)

    def close(self) -> None:
        self._connector.close()

    async def has(self, name: bytes) -> bool:
        """Unlike a read, this does not put off the object's eviction."""
        if not (status := await self._connector.exists(name)).is_not_found():
            self._check(status)
        return bool(status.is_ok())

    async def touch(self, name: bytes) -> None:
        """The read has done that."""

    async def delete(self, name: bytes) -> None:
        if not (status := await self._connector.delete(name)).is_not_found():
            self._check(status)

    async def put(self, names: Sequence[bytes], size: int, fill: Visit) -> None:
        async with self._room(len(names), size) as (buffers, regions):
            await _visit_all(buffers, fill)
            if self._batched:
                self._check_batch(await self._connector.mput(names, regions))
            else:
                self._check_batch(
                    await settle(map(self._connector.put, names, regions))
                )

    async def get(self, names: Sequence[bytes], size: int, use: Visit) -> None:
        async with self._room(len(names), size) as (buffers, regions):
            if self._batched:
                self._check_batch(await self._connector.mget(names, regions))
            else:
                await settle(map(self._get, names, regions))
            await _visit_all(buffers, use)

    async def _get(self, name: bytes, region: Any) -> None:
        # Over TCP, reading a missing key never returns. If the object goes between
        # these two calls, the engine's timeout ends this process.
        self._check(await self._connector.exists(name))
        try:
            self._check(await self._connector.get(name, region))
        except AssertionError:
            raise StoreError(CORRUPT, f"{self.name} has a truncated object") from None


def open_server(setup: Setup, host: str, port: int) -> Server:
    """Connects to InfiniStore, by TCP if there is no device."""
    settings = setup.settings
    config = infinistore.ClientConfig(
        service_port=port, connection_type="TCP", host_addr=host
    )
    if settings.rdma and setup.device_index is not None:
        config.connection_type = "RDMA"
        config.ib_port, config.link_type = settings.ib_port, settings.link_type
        config.dev_name, gid_index = rdma_device(settings, setup.device_index)
        if gid_index is not None and TAKES_GID_INDEX:
            config.hint_gid_index = gid_index
    # The client itself resolves no names, and would wait for minutes.
    with socket.socket() as probe:
        probe.settimeout(_CONNECT_SECONDS)
        probe.connect((host, port))
        config.host_addr = probe.getpeername()[0]
    # The roots of all formats differ, so their keys can end alike.
    suffix = folder_name(settings.namespace)
    connector = InfiniStoreConnector(
        config, suffix, ThreadPoolExecutor(settings.num_threads)
    )
    return Server(server_name(host, port), connector, setup)


def server_name(host: str, port: int) -> str:
    return f"InfiniStore at {host}:{port}"
