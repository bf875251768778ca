"""NIXL with nothing around it: each worker moves its bytes in equal pieces."""

import time
import uuid
from typing import Any

import numpy as np

from benchmarks.rig import unbacked
from stagewise_testbed import calm_nixl
from vllm.distributed.nixl_utils import NixlWrapper, nixl_agent_config


class RawSide:
    """One engine's agents, each with its share of the layers' bytes."""

    def __init__(self, workers: int, size: int, threads: int) -> None:
        """`size`, in bytes, is for each worker."""
        calm_nixl()
        config = nixl_agent_config(num_threads=threads)
        self._agents = [NixlWrapper(str(uuid.uuid4()), config) for _ in range(workers)]
        self._buffers = [np.frombuffer(unbacked(size), np.uint8) for _ in self._agents]
        self._size, self._peers = size, list[Any]()
        for agent, buffer in zip(self._agents, self._buffers):
            descs = agent.get_reg_descs([(buffer.ctypes.data, size, 0, "")], "DRAM")
            agent.register_memory(descs)

    def runs_by_itself(self) -> bool:
        return False

    def describe(self) -> list[Any]:
        return [
            (agent.get_agent_metadata(), buffer.ctypes.data)
            for agent, buffer in zip(self._agents, self._buffers)
        ]

    def connect(self, others: list[Any]) -> None:
        for agent, (metadata, address) in zip(self._agents, others):
            self._peers.append((agent.add_remote_agent(metadata), address))

    def fill(self, value: int) -> None:
        for buffer in self._buffers:
            buffer.fill(value)

    def holds(self, value: int) -> bool:
        return all((buffer[::4096] == value).all() for buffer in self._buffers)

    def _pieces(self, address: int, count: int) -> Any:
        """From the last to the first, so that NIXL merges none."""
        bounds = np.linspace(0, self._size, count + 1).astype(np.uint64)
        sizes = np.diff(bounds)
        rows = np.stack([bounds[:-1] + address, sizes, np.zeros_like(sizes)], axis=1)
        return rows[::-1].copy()

    def move(self, operation: str, count: int) -> float:
        """The seconds to `READ` or `WRITE` everything, in so many pieces a worker."""
        lists = [
            [
                agent.get_xfer_descs(self._pieces(address, count), "DRAM")
                for address in (buffer.ctypes.data, theirs)
            ]
            for agent, buffer, (_, theirs) in zip(
                self._agents, self._buffers, self._peers
            )
        ]
        start, pending = time.perf_counter(), []
        for agent, (local, remote), (peer, _) in zip(self._agents, lists, self._peers):
            handle = agent.initialize_xfer(operation, local, remote, peer)
            agent.transfer(handle)
            pending.append((agent, handle))
        for agent, handle in pending:
            while (state := agent.check_xfer_state(handle)) == "PROC":
                time.sleep(0.001)
            assert state == "DONE"
            agent.release_xfer_handle(handle)
        return time.perf_counter() - start
