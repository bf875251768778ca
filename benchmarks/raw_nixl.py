"""NIXL with nothing around it: each worker moves one run of bytes for each layer."""

import time
import uuid
from typing import Any

import numpy as np

from benchmarks.rig import unbacked
from stagewise_testbed import calm_nixl
from vllm.distributed.nixl_utils import NixlWrapper, nixl_agent_config


class RawSide:
    """One engine's agents, each with its share of the layers' bytes."""

    def __init__(self, workers: int, layers: int, size: int, threads: int) -> None:
        """`layers` and `size`, in bytes, are for each worker."""
        calm_nixl()
        config = nixl_agent_config(num_threads=threads)
        self._agents = [NixlWrapper(str(uuid.uuid4()), config) for _ in range(workers)]
        self._buffers = [np.frombuffer(unbacked(size), np.uint8) for _ in self._agents]
        self._runs, self._peers = [], list[Any]()
        for agent, buffer in zip(self._agents, self._buffers):
            at, run = buffer.ctypes.data, size // layers
            agent.register_memory(agent.get_reg_descs([(at, size, 0, "")], "DRAM"))
            self._runs.append([(at + i * run, run, 0) for i in range(layers)])

    def runs_by_itself(self) -> bool:
        return False

    def describe(self) -> list[Any]:
        return [(a.get_agent_metadata(), r) for a, r in zip(self._agents, self._runs)]

    def connect(self, others: list[Any]) -> None:
        for agent, (metadata, runs) in zip(self._agents, others):
            self._peers.append((agent.add_remote_agent(metadata), runs))

    def fill(self, value: int) -> None:
        for buffer in self._buffers:
            buffer.fill(value)

    def holds(self, value: int) -> bool:
        return all((buffer[::4096] == value).all() for buffer in self._buffers)

    def move(self, operation: str) -> float:
        """The seconds that it takes to `READ` or `WRITE` everything."""
        start, pending = time.perf_counter(), []
        for agent, ours, (peer, theirs) in zip(self._agents, self._runs, self._peers):
            local, remote = (agent.get_xfer_descs(r, "DRAM") for r in (ours, theirs))
            handle = agent.initialize_xfer(operation, local, remote, peer)
            agent.transfer(handle)
            pending.append((agent, handle))
        for agent, handle in pending:
            while (state := agent.check_xfer_state(handle)) == "PROC":
                time.sleep(0.001)
            assert state == "DONE"
            agent.release_xfer_handle(handle)
        return time.perf_counter() - start
