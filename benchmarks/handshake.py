"""What a decode worker spends on meeting a prefill engine, by stages and pool size."""

import contextlib
import ctypes
import functools
import gc
import statistics
import time
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest.mock import patch

from benchmarks.remote import Remote
from benchmarks.results import Comparison, Effort, Result, interleave
from benchmarks.rig import LLAMA_70B, Rig

# The stages of the prefill engine and of the decoder.
STAGES = [(1, 1), (2, 2), (4, 4), (8, 8), (16, 16), (16, 4), (16, 1)]
SMALL_POOL, LARGE_POOL = 1024, 131072
# "No growth", for a pool 128 times the size, with room for noise.
_FLAT = 1.25


class _Mallinfo(ctypes.Structure):
    _fields_ = [("counters", ctypes.c_size_t * 10)]


def _heap_bytes() -> int:
    """What is in use of the C heap, which holds all but small Python objects."""
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _Mallinfo
    counters = mallinfo().counters
    mapped, in_arenas = counters[4], counters[7]
    return int(mapped + in_arenas)


class Cost(NamedTuple):
    milliseconds: float
    kibibytes: float
    agents: int


class HandshakeRig(Rig):
    def get_address(self) -> dict[str, Any]:
        return dict(self.address)

    def meet(self, address: dict[str, Any], turn: int) -> Cost:
        """One worker shakes hands, and then forgets the peer again."""
        worker = self.workers[turn % len(self.workers)].connector.connector_worker
        agent, peer = worker.nixl_wrapper, address["remote_engine_id"]
        where = [address[key] for key in ("remote_host", "remote_port", "tp_size")]
        with patch.object(agent, "add_remote_agent", wraps=agent.add_remote_agent) as m:
            heap, start = _heap_bytes(), time.perf_counter()
            worker._ensure_handshake(peer, *where, 1, address["pp_size"]).result()
            seconds = time.perf_counter() - start
            while peer not in worker._remote_agents:
                time.sleep(0.001)
            cost = Cost(1000 * seconds, (_heap_bytes() - heap) / 1024, m.call_count)
        worker._cleanup_remote_engine(peer, log_eviction=False)
        return cost


def _measure(stages: tuple[int, int], rounds: int) -> dict[int, list[Cost]]:
    with contextlib.ExitStack() as stack:
        contenders = {}
        for blocks in (SMALL_POOL, LARGE_POOL):
            producer, consumer = (
                stack.enter_context(
                    Remote(HandshakeRig, LLAMA_70B, f"1x{pp}", blocks=blocks)
                )
                for pp in stages
            )
            contenders[blocks] = functools.partial(
                consumer.meet, producer.get_address()
            )
        return interleave(contenders, rounds, warm_up=stages[1])


def run(effort: Effort) -> Iterator[Result]:
    for prefill, decode in effort.pick(STAGES, [(4, 2)]):
        costs = _measure((prefill, decode), effort.rounds(32))
        case = f"PP{prefill} to PP{decode}"
        large, small = costs[LARGE_POOL], costs[SMALL_POOL]
        agents = [statistics.mean(cost.agents for cost in large + small)]
        overlapping = [prefill / decode]
        yield Comparison(
            "Agents loaded", case, "", agents, "overlapping", overlapping, 1, 1
        )
        for measure, unit, index in [("time", "ms", 0), ("memory", "KiB", 1)]:
            yield Comparison(
                f"Handshake {measure}, large pool",
                case,
                unit,
                [cost[index] for cost in large],
                "small pool",
                [cost[index] for cost in small],
                at_most=_FLAT,
            )
