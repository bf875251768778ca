# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""AIBrix's back ends, behind one way to read and write a batch of objects."""

import asyncio
import socket
from collections.abc import Awaitable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from aibrix_kvcache.memory import MemoryRegion

from .messages import CORRUPT, DISCONNECTED, IO, MISSING, StoreError
from .objects import folder_name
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


class Backend:
    """One server, or one folder."""

    def __init__(self, name: str, connector: Any, failure: str) -> None:
        """`failure` is the cause to give when a call fails."""
        self.name, self._connector, self._failure = name, connector, failure
        self._check(connector.open())
        self._batched = connector.feature.rdma

    def _check(self, status: Any) -> None:
        if status.is_not_found():
            raise StoreError(MISSING, f"{self.name} no longer has an object")
        if not status.is_ok():
            # A file of another length, or too long an object to read by RDMA.
            text = str(status.value)
            misfit = "size mismatch" in text or text.endswith("ret = 400")
            raise StoreError(
                CORRUPT if misfit else self._failure, f"{self.name}: {text}"
            )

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

    async def put(self, names: Sequence[bytes], into: Sequence[MemoryRegion]) -> None:
        """The regions must be of one length."""
        if self._batched:
            self._check_batch(await self._connector.mput(names, into))
        else:
            self._check_batch(await settle(map(self._connector.put, names, into)))

    async def get(self, names: Sequence[bytes], into: Sequence[MemoryRegion]) -> None:
        """The regions must be of one length."""
        if self._batched:
            self._check_batch(await self._connector.mget(names, into))
        else:
            await settle(map(self._get, names, into))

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


def open_folder(settings: Settings) -> Backend:
    from aibrix_kvcache.l2.connectors.shfs import SHFSConnector

    folder = str(Path(settings.shfs_root, folder_name(settings.namespace)))
    executor = ThreadPoolExecutor(settings.num_threads)
    return Backend(folder, SHFSConnector(folder, executor), IO)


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
) -> Backend:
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
    return Backend(f"InfiniStore at {host}:{port}", connector, DISCONNECTED)
