"""The store on InfiniStore, beside InfiniStore's own client. Both go by TCP.

The server needs an RDMA device, so it runs in an emulated guest, which is slow.
"""

import contextlib
import functools
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.remote import Remote
from benchmarks.results import Comparison, Effort, Result, Skipped, interleave
from benchmarks.rig import LLAMA_70B, TINY, cache_bytes
from benchmarks.settings import NO_GUEST_VARIABLE
from benchmarks.store_rigs import CHUNK_TOKENS, THREADS, StoreRig
from testbed.sim.pair import new_prompt
from testbed.store import infinistore

MEASURE = "InfiniStore load"
OBJECT_BYTES = 2 << 20
# Larger objects can hang the server.
OTHER_SIZES = (32 << 10, 128 << 10, 512 << 10)
_PATIENT = {"L2_CACHE_PER_TOKEN_TIMEOUT_MS": 1000}


def _raw_load(connection: Any, total: int, size: int) -> Any:
    """Writes so many bytes as objects of a size. Returns what reads them, in MB/s."""
    data, keys = (
        np.ones(size, np.uint8),
        [f"{size}-{i}" for i in range(total // size or 1)],
    )
    for key in keys:
        connection.tcp_write_cache(key, data.ctypes.data, size)

    def load(turn: int) -> float:
        start = time.perf_counter()
        read = sum(len(connection.tcp_read_cache(key)) for key in keys)
        return read / (time.perf_counter() - start) / 1e6

    return load


def run(effort: Effort) -> Iterator[Result]:
    if reason := os.environ.get(NO_GUEST_VARIABLE):
        yield Skipped(MEASURE, reason)
        return
    model = effort.pick(LLAMA_70B, TINY)
    prompts, total = [new_prompt(CHUNK_TOKENS + 1)], cache_bytes(model, CHUNK_TOKENS)
    with contextlib.ExitStack() as stack:
        logs = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (server,) = stack.enter_context(infinistore.servers(1, logs))
        connection = stack.enter_context(server.connect())
        loads = {
            size: _raw_load(connection, total, size)
            for size in (OBJECT_BYTES, *OTHER_SIZES)
        }
        for version in 1, 2:
            values = {"L2_CACHE_FORMAT": version, "L2_CACHE_NAMESPACE": version}
            env = server.variables(**values | THREADS | _PATIENT)
            rig = stack.enter_context(Remote(StoreRig, model, "1x1", logs, env=env))
            rig.store(prompts)
            load = functools.partial(rig.warm_load, prompts)
            loads[version] = lambda turn, load=load: 1000 * load(turn)
        speeds = interleave(loads, effort.rounds(7))
    raw = "its own client, objects of 2 MiB", speeds[OBJECT_BYTES]
    for version in 2, 1:
        yield Comparison(MEASURE, f"format {version}", "MB/s", speeds[version], *raw)
    for size in OTHER_SIZES:
        case = f"objects of {size >> 10:,} KiB"
        yield Comparison("InfiniStore's own client", case, "MB/s", speeds[size], *raw)
