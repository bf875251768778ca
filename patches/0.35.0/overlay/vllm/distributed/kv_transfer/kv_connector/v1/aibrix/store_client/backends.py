# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""InfiniStore through AIBrix's connector, a batch of objects at a time."""

import asyncio
import socket
from collections.abc import Awaitable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from aibrix_kvcache.memory import MemoryRegion

from .messages import CORRUPT, DISCONNECTED, MISSING, StoreError
from .objects import Buffer, Visit, folder_name
from .settings import PREFIX, Settings

_CONNECT_SECONDS = 2
_RDMA_DEVICES = Path("/sys/class/infiniband")


async def settle(calls: Iterable[Awaitable[Any]]) -> list[Any]:
    """Like `gather`, but nothing is still running when it raises."""
    results = await asyncio.gather(*calls, return_exceptions=True)
    errors = [each for each in results if isinstance(each, BaseException)]
    if errors:
        raise max(errors, key=lambda e: getattr(e, "cause", "") == DISCONNECTED)
    return results


def _visit_all(buffers: Sequence[Buffer], visit: Visit) -> None:
    for index, buffer in enumerate(buffers):
        visit(index, buffer)


class Server:
    """The buffers of a batch must be of one length."""

    def __init__(self, name: str, connector: Any, settings: Settings) -> None:
        self.name, self._connector, self._settings = name, connector, settings
        self._check(connector.open())
        self._batched = connector.feature.rdma

    def batch_size(self, num_objects: int) -> int:
        return self._settings.batch_size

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

    def register(self, slab: torch.Tensor) -> None:
        if self._batched:
            self._check(self._connector.register_slabs([slab]))

    def close(self) -> None:
        self._connector.close()

    async def has(self, name: bytes) -> bool:
        """Unlike a read, this does not put off the object's eviction."""
        if not (status := await self._connector.exists(name)).is_not_found():
            self._check(status)
        return bool(status.is_ok())

    async def delete(self, name: bytes) -> None:
        if not (status := await self._connector.delete(name)).is_not_found():
            self._check(status)

    async def put(
        self, names: Sequence[bytes], buffers: Sequence[Buffer], fill: Visit
    ) -> None:
        await asyncio.to_thread(_visit_all, buffers, fill)
        regions = [buffer.region for buffer in buffers]
        if self._batched:
            self._check_batch(await self._connector.mput(names, regions))
        else:
            self._check_batch(await settle(map(self._connector.put, names, regions)))

    async def get(
        self, names: Sequence[bytes], buffers: Sequence[Buffer], use: Visit
    ) -> None:
        regions = [buffer.region for buffer in buffers]
        if self._batched:
            self._check_batch(await self._connector.mget(names, regions))
        else:
            await settle(map(self._get, names, regions))
        await asyncio.to_thread(_visit_all, buffers, use)

    async def _get(self, name: bytes, region: MemoryRegion) -> None:
        # Over TCP, reading a missing key never returns. If the object goes between
        # these two calls, the engine's timeout ends this process.
        self._check(await self._connector.exists(name))
        try:
            self._check(await self._connector.get(name, region))
        except AssertionError:
            raise StoreError(CORRUPT, f"{self.name} has a truncated object") from None


def import_backend(backend: str) -> bool:
    """Fails now if something is missing. Returns whether it takes a GID index."""
    if backend != "INFINISTORE":
        return True
    import aibrix_kvcache.l2.connectors.infinistore  # noqa: F401
    import infinistore

    return hasattr(infinistore.ClientConfig, "hint_gid_index")


def rdma_device(settings: Settings, device_index: int) -> tuple[str, int | None]:
    """A GPU's RDMA device and GID index. GPUs go round the list, as in AIBrix."""
    devices = settings.devices or sorted(path.name for path in _RDMA_DEVICES.glob("*"))
    if not devices:
        raise OSError(
            "this host has no RDMA device. Give it one, or set "
            f"{PREFIX}INFINISTORE_CONNECTION_TYPE=TCP"
        )
    name, _, gid_index = devices[device_index % len(devices)].partition(":")
    return name, int(gid_index) if gid_index else None


def open_server(
    settings: Settings, host: str, port: int, device_index: int | None
) -> Server:
    """Connects to InfiniStore, by TCP if there is no device."""
    import infinistore
    from aibrix_kvcache.l2.connectors.infinistore import InfiniStoreConnector

    config = infinistore.ClientConfig(
        service_port=port, connection_type="TCP", host_addr=host
    )
    if settings.rdma and device_index is not None:
        config.connection_type = "RDMA"
        config.ib_port, config.link_type = settings.ib_port, settings.link_type
        config.dev_name, gid_index = rdma_device(settings, device_index)
        if gid_index is not None and hasattr(config, "hint_gid_index"):
            config.hint_gid_index = gid_index
    # The client itself resolves no names, and would wait for minutes.
    with socket.socket() as probe:
        probe.settimeout(_CONNECT_SECONDS)
        probe.connect((host, port))
        config.host_addr = probe.getpeername()[0]
    connector = InfiniStoreConnector(
        config,
        folder_name(settings.namespace),
        ThreadPoolExecutor(settings.num_threads),
    )
    return Server(f"InfiniStore at {host}:{port}", connector, settings)
