# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Objects as files, in the places where AIBrix's SHFS connector puts them.

That connector takes two trips to a thread and three copies for each object, which
for objects of this size costs far more than reading them.
"""

import asyncio
import contextlib
import math
import os
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from .messages import CORRUPT, IO, MISSING, StoreError
from .objects import Buffer, Visit, folder_name
from .settings import Settings


class Folder:
    """One thread takes a batch through its first buffer, which so stays cached."""

    def __init__(self, settings: Settings) -> None:
        self.name = os.path.join(settings.shfs_root, folder_name(settings.namespace))
        if not os.path.exists(settings.shfs_root):
            os.makedirs(settings.shfs_root, exist_ok=True)
        self._settings = settings
        self._threads = ThreadPoolExecutor(settings.num_threads)

    def batch_size(self, num_objects: int) -> int:
        """Keeps every thread busy, as each file may be a trip over the network."""
        share = math.ceil(num_objects / self._settings.num_threads)
        return min(self._settings.batch_size, share)

    def close(self) -> None:
        self._threads.shutdown(wait=False)

    def _path(self, name: bytes) -> str:
        text = name.hex()
        return f"{self.name}/{text[:2]}/{text[2:4]}/{text}"

    async def _run(self, work: Callable[[], Any]) -> Any:
        try:
            return await asyncio.wrap_future(self._threads.submit(work))
        except OSError as error:
            raise StoreError(IO, f"{self.name}: {error}") from None

    async def has(self, name: bytes) -> bool:
        def exists() -> bool:
            with contextlib.suppress(FileNotFoundError):
                return bool(os.stat(self._path(name)))
            return False

        return bool(await self._run(exists))

    async def delete(self, name: bytes) -> None:
        def unlink() -> None:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._path(name))

        await self._run(unlink)

    async def put(
        self, names: Sequence[bytes], buffers: Sequence[Buffer], fill: Visit
    ) -> None:
        def write_all() -> None:
            for index, name in enumerate(names):
                fill(index, buffers[0])
                self._write(self._path(name), buffers[0].data)

        await self._run(write_all)

    async def get(
        self, names: Sequence[bytes], buffers: Sequence[Buffer], use: Visit
    ) -> None:
        def read_all() -> None:
            for index, name in enumerate(names):
                self._read(self._path(name), buffers[0].data)
                use(index, buffers[0])

        await self._run(read_all)

    def _write(self, path: str, data: memoryview) -> None:
        # Another engine may be writing the same object.
        draft = f"{path}.{uuid.uuid4().hex}.tmp"
        if not os.path.isdir(parent := os.path.dirname(path)):
            os.makedirs(parent, exist_ok=True)
        try:
            with open(draft, "xb") as file:
                file.write(data)
            os.replace(draft, path)
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(draft)
            raise

    def _read(self, path: str, data: memoryview) -> None:
        try:
            fd = os.open(path, os.O_RDONLY)
        except FileNotFoundError:
            raise StoreError(MISSING, f"{self.name} no longer has an object") from None
        try:
            while data:
                if not (count := os.readv(fd, [data])):
                    raise StoreError(CORRUPT, f"{self.name} has a truncated object")
                data = data[count:]
        finally:
            os.close(fd)
