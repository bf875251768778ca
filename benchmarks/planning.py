"""How long a worker takes to plan a long prompt's transfer. Nothing is moved."""

import statistics
import time
from collections.abc import Iterator
from typing import Any
from unittest.mock import Mock, patch

from benchmarks import remote, shapes
from benchmarks.remote import Remote
from benchmarks.results import Comparison, Effort, Result
from benchmarks.rig import Rig
from testbed.sim.pair import Pair, new_prompt

LIMIT_MS = 20
CASES = [
    (shapes.LLAMA_70B, "8x2", "4x2"),
    (shapes.DEEPSEEK_V4, "4x2", "2x2"),
    (shapes.QWEN_35, "4x2", "2x2"),
]


class _Planner:
    """A pull pair in one process. A push plans with the same functions."""

    def __init__(self, shape: shapes.Shape, *layouts: str) -> None:
        options = shapes.OPTIONS | {"max_num_batched_tokens": shapes.LONG // 8}
        self._pair = Pair(*(Rig(shape, layout, **options) for layout in layouts))
        self._pair.assert_serves(new_prompt(9))

    def runs_by_itself(self) -> bool:
        return False

    def plan(self, tokens: int) -> tuple[float, float]:
        """A decode worker's milliseconds in vLLM's code, and in NIXL's."""
        workers = [w.connector.connector_worker for w in self._pair.consumer.workers]
        ours, nixls = [], []
        for worker in workers:
            ours.append(self._timed(worker, "_read_blocks_for_req"))
            nixls.append(self._timed(worker.nixl_wrapper, "make_prepped_xfer"))
            stubs: Any = {"transfer": Mock(), "check_xfer_state": lambda _: "DONE"}
            stubs["get_xfer_telemetry"] = worker.xfer_stats.record_transfer = Mock()
            patch.multiple(worker.nixl_wrapper, **stubs).start()
            # That would ask the producer, by a read.
            patch.object(worker._confirmer, "expect", return_value=False).start()
        self._pair.finish(self._pair.decode(self._pair.prefill(new_prompt(tokens)), 1))
        patch.stopall()
        self._pair.producer.end_leases()
        total, nixl = (statistics.median(map(sum, each)) for each in (ours, nixls))
        return (total - nixl) * 1e3, nixl * 1e3

    @staticmethod
    def _timed(owner: Any, name: str) -> list[float]:
        call, seconds = getattr(owner, name), []

        def timed(*args: Any, **options: Any) -> Any:
            start = time.perf_counter()
            result = call(*args, **options)
            seconds.append(time.perf_counter() - start)
            return result

        patch.object(owner, name, timed).start()
        return seconds


def run(effort: Effort) -> Iterator[Result]:
    remote.preload("benchmarks.on_hopper")
    tokens = effort.pick(shapes.LONG, 3000)
    for shape, *layouts in effort.pick(CASES, CASES[-1:]):
        with Remote(_Planner, shape, *layouts) as planner:
            ours, nixls = zip(*(planner.plan(tokens) for _ in range(effort.rounds(5))))
        yield Comparison(
            "Planning a long prompt",
            f"{shape.family}, {' to '.join(layouts)}",
            "ms",
            [a + b for a, b in zip(ours, nixls)],
            "the limit",
            [LIMIT_MS] * len(ours),
            at_most=1,
            facts={"of_which_in_nixl": statistics.median(nixls)},
        )
