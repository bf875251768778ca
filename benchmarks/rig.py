"""vLLM's engine core and connectors over a KV cache of real size, with no model.

A pool is far larger than this machine's memory, so only the blocks of the request
being timed are backed. Their pages are touched first, with the clock stopped.
"""

import contextlib
import functools
import mmap
import time
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch

from benchmarks import traffic
from testbed.sim import model as toy
from testbed.sim import worker as sim_worker
from testbed.sim.engine import SimEngine, run_until
from vllm.utils.gc_utils import freeze_gc_heap

BLOCK_SIZE = 16
POOL_BLOCKS = 16384
# Llama 70B in 16 bits: 320 KiB a token. The rig's cache has half as many 32-bit words.
LLAMA_70B = toy.Model("F" * 80, kv_heads=8, kernel_block=BLOCK_SIZE, head_size=64)
TINY = toy.Model("F" * 8, kv_heads=4, kernel_block=BLOCK_SIZE, head_size=8)
_MAP_NORESERVE = 0x4000


class Times(NamedTuple):
    """Seconds that passed, and seconds of CPU that the engine's own loop took."""

    wall: float
    cpu: float


def _clocks() -> Any:
    return np.array([time.perf_counter(), time.thread_time()])


def cache_bytes(model: Any, tokens: int) -> int:
    return int(tokens * len(model.pattern) * model.kv_heads * model.head_size * 2 * 4)


def unbacked(size: int) -> mmap.mmap:
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    return mmap.mmap(-1, size, flags)


def _pages(worker: Any) -> Iterator[tuple[Any, Any]]:
    """Each layer, with its cache as block, head, token, channel."""
    for name, cache in worker.caches.items():
        yield worker.layers[name], cache.view(torch.int32).numpy()


def _stamp(worker: Any, block_ids: Any, hashes: Any, computed: int) -> bool:
    """For a forward pass: fills new pages, and checks both ends of the earlier ones."""
    firsts, old = hashes[::BLOCK_SIZE], computed // BLOCK_SIZE
    ids, right = np.array(block_ids[0][: len(firsts)]), True
    for layer, pages in _pages(worker):
        values = (firsts[:, None] ^ (layer.index << 8 | layer.heads)).astype(np.int32)
        for end in (0, -1):
            right &= np.array_equal(pages[ids[:old], :, end, end], values[:old])
        pages[ids[old:]] = values[old:, :, None, None]
    return right


def touch(worker: Any, block_ids: Any) -> None:
    config = worker.kv_cache_config
    for group, ids in zip(config.kv_cache_groups, block_ids):
        for name in group.layer_names:
            pages = worker.caches[name].view(torch.uint8).numpy()
            pages.reshape(config.num_blocks, -1, *pages.shape[1:])[list({*ids})] = 0


class Rig(SimEngine):
    """It is meant to run in a `Remote`.

    A toy model must have full attention only. A family's pages are moved unchecked.
    """

    def __init__(
        self, model: Any, layout: str, pause_seconds: float = 0.001, **options: Any
    ) -> None:
        """It pauses between steps, by default as vLLM does when it only waits.

        The options are those of `SimEngine`.
        """
        self.pause_seconds = pause_seconds
        self._memory: list[mmap.mmap] = []

        def allocate(size: int) -> Any:
            self._memory.append(memory := unbacked(size))
            return torch.frombuffer(memory, dtype=torch.int8)

        self._is_toy = isinstance(model, toy.Model)

        def prepare(worker: Any) -> None:
            worker.forward = functools.partial(_stamp, worker)
            if not self._is_toy:
                worker.forward = worker.export_state = lambda *_: True
                worker.prepare_blocks = lambda _: None

        length = traffic.MAX_TOKENS + BLOCK_SIZE
        usual: dict[str, Any] = {"prepare": prepare}
        if self._is_toy:
            usual |= {
                "block_size": BLOCK_SIZE,
                "blocks": POOL_BLOCKS,
                "hf_overrides": {"max_position_embeddings": length},
                "max_model_len": length,
                "max_num_batched_tokens": 2048,
            }
        else:
            model = model.build()
        with patch.object(sim_worker, "_zeros", allocate):
            super().__init__(model, layout, **usual | options)
        # As a real engine does, or a collection may add most of a second to any sample.
        freeze_gc_heap()

    def runs_by_itself(self) -> bool:
        """Whether its `Remote` is to step it between calls."""
        return bool(self.is_busy())

    def age(self, role: str, requests: int) -> float:
        """Replays traffic as a `prefill` or `decode` engine. Returns the hit rate."""
        replay = traffic.Replay(self.scheduler.kv_cache_manager, BLOCK_SIZE, role)
        return replay.run(traffic.trace(requests))

    def settle(self) -> tuple[int, int]:
        """Waits for all work. Returns the descriptors and bytes since last time."""
        run_until(lambda: not self.is_busy(), self, seconds=120)
        assert not self.used_blocks
        pieces, size = (
            int(self.stats.pop(name, 0))
            for name in ("num_descriptors", "bytes_transferred")
        )
        return pieces, size

    def release(self) -> None:
        """Gives back the cache's memory. No earlier prompt may be used again."""
        for memory in self._memory:
            memory.madvise(mmap.MADV_DONTNEED)

    def prefill(self, prompt: list[int], name: str, **params: Any) -> dict[str, Any]:
        """Runs the prefill leg, and returns the parameters for the decode leg."""
        reply = self.submit(prompt, {"do_remote_decode": True} | params, 1, name)
        run_until(lambda: reply.finish_reason, self, seconds=120)
        for worker in () if self._is_toy else self.workers:
            touch(worker, self.scheduler.kv_cache_manager.get_block_ids(reply.id))
        return reply.params or {}

    def load(
        self, prompt: list[int], params: Any = None, name: str = "", seconds: int = 300
    ) -> Times:
        """How long until a request can compute its last token, from right KV."""
        with self._stopwatch() as times:
            reply = self.submit(prompt, params, 1, name)
            deadline = time.monotonic() + seconds
            while self.is_busy() and not reply.finish_reason:
                assert time.monotonic() < deadline, "the request hangs"
                self.step()
                time.sleep(self.pause_seconds)
        assert reply.tokens == toy.answer(prompt, 1), reply.finish_reason
        assert self.executor.first_computed[reply.id] == len(prompt) - 1
        return times[0]

    @contextlib.contextmanager
    def _stopwatch(self) -> Iterator[list[Times]]:
        """Yields the time of each step that runs the model, less the touching."""
        times: list[Times] = []
        execute, start = self.executor.execute_model, _clocks()
        touched: set[str] = set()

        def watched(step: Any, **options: Any) -> Any:
            nonlocal start
            now, manager = _clocks(), self.scheduler.kv_cache_manager
            if step.total_num_scheduled_tokens:
                times.append(Times(*(now - start).tolist()))
            for request_id in self.scheduler.requests.keys() - touched:
                block_ids = manager.get_block_ids(request_id)
                if any(block_ids) and not step.total_num_scheduled_tokens:
                    touched.add(request_id)
                    for worker in self.workers:
                        touch(worker, block_ids)
                    start += _clocks() - now
            return execute(step, **options)

        with patch.object(self.executor, "execute_model", watched):
            yield times
