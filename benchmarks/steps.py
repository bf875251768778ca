"""Connector time in a scheduler step, with few and with many transfers in flight."""

import contextlib
import functools
import os
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.remote import Remote
from benchmarks.results import Comparison, Effort, Result, interleave
from benchmarks.rig import TINY, Rig
from benchmarks.settings import TMPFS
from benchmarks.store_rigs import StoreRig
from testbed.setup import provision, sandbox
from testbed.sim.engine import run_until
from testbed.sim.pair import new_prompt

PROMPT_TOKENS = 129
# A fixed pace, so that work done every so often weighs the same at any load.
_STEP_SECONDS, _STEPS = 0.02, 15
_NEVER = 3600
_OPTIONS = {"max_num_seqs": 1024, "max_num_batched_tokens": 8192}


def _prompts(count: int) -> list[list[int]]:
    return [new_prompt(PROMPT_TOKENS) for _ in range(count)]


class _Timed(Rig):
    """Clocks the calls into the connectors of the scheduler and of every worker."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._seconds, self._depth = 0.0, 0
        self._held = False
        for connector in [
            self.scheduler.connector,
            *(w.connector for w in self.workers),
        ]:
            for name in dir(type(connector)):
                if name[0] != "_" and callable(getattr(type(connector), name)):
                    setattr(connector, name, self._clocked(getattr(connector, name)))

    def _clocked(self, call: Callable[..., Any]) -> Callable[..., Any]:
        def clocked(*args: Any, **options: Any) -> Any:
            start, self._depth = time.perf_counter(), self._depth + 1
            try:
                return call(*args, **options)
            finally:
                self._depth -= 1
                self._seconds += 0 if self._depth else time.perf_counter() - start

        return clocked

    def runs_by_itself(self) -> bool:
        return not self._held and super().runs_by_itself()

    def prefill_all(self, prompts: list[list[int]]) -> list[tuple[Any, ...]]:
        """Returns the arguments of each decode leg."""
        names = [uuid.uuid4().hex for _ in prompts]
        params = {"do_remote_decode": True}
        replies = [self.submit(p, params, 1, n) for p, n in zip(prompts, names)]
        run_until(lambda: all(r.finish_reason for r in replies), self, seconds=300)
        self._held = True
        return [(r.prompt, r.params, 1, n) for r, n in zip(replies, names)]

    def start_loads(self, legs: list[tuple[Any, ...]]) -> float:
        """Returns the milliseconds that the connectors took."""
        self._seconds = 0.0
        for leg in legs:
            self.submit(*leg)
        run_until(lambda: self.in_flight() == len(legs), self, seconds=300)
        self._held = True
        return 1000 * self._seconds

    def in_flight(self) -> int:
        """The requests that hold blocks and cannot run."""
        manager = self.scheduler.kv_cache_manager
        assert not self.scheduler.running
        return sum(any(manager.get_block_ids(each)) for each in self.scheduler.requests)

    def milliseconds(self, count: int, turn: int) -> float:
        """The mean over some steps."""
        self._seconds = 0.0
        for _ in range(_STEPS):
            end = time.perf_counter() + _STEP_SECONDS
            self.step()
            time.sleep(max(0, end - time.perf_counter()))
        assert self.in_flight() == count
        return 1000 * self._seconds / _STEPS


class _TimedStore(_Timed, StoreRig):
    def stall(self, prompts: list[list[int]]) -> None:
        """Stores the prompts, and then stops the workers' clients."""
        self.store(prompts)
        for worker in self.workers:
            link = worker.connector.connector_worker.worker._link
            os.kill(link._client.pid, signal.SIGSTOP)


def _compare(
    case: str, rigs: dict[int, Remote], effort: Effort
) -> Iterator[Comparison]:
    few, many = rigs
    steps = {n: functools.partial(rig.milliseconds, n) for n, rig in rigs.items()}
    times = interleave(steps, effort.rounds(3))
    yield Comparison(
        f"Connector time a step, {many:,} in flight",
        case,
        "ms",
        times[many],
        f"{few} in flight",
        times[few],
        at_most=many / few,
    )


def _start(
    case: str, rigs: dict[int, Remote], legs: dict[int, Any], effort: Effort
) -> Iterator[Comparison]:
    """Loads can be started only once, so these rigs give one sample of that."""
    few, many = rigs
    cost = {n: [rig.start_loads(legs[n]) / n] for n, rig in rigs.items()}
    yield Comparison(
        f"Connector time to start a load, {many:,} at once",
        case,
        "ms",
        cost[many],
        f"{few} at once",
        cost[few],
        at_most=1.5,
    )
    yield from _compare(case, rigs, effort)


def _nixl(mode: str, counts: tuple[int, int], effort: Effort) -> Iterator[Comparison]:
    """A producer whose prefills nobody reads, then a consumer whose producer froze."""
    # These loads need more than the half of the pool that one peer may hold by default.
    extra = {"kv_transfer_timeout": _NEVER, "max_peer_share": 1}
    options = _OPTIONS | {"mode": mode, "extra": extra}
    with contextlib.ExitStack() as stack:
        producers, consumers = (
            {
                count: stack.enter_context(Remote(_Timed, TINY, "1x2", **options))
                for count in counts
            }
            for _ in range(2)
        )
        legs = {}
        for count, producer in producers.items():
            first, name = new_prompt(PROMPT_TOKENS), uuid.uuid4().hex
            consumers[count].load(first, producer.prefill(first, name), name)
            producer.settle()
            legs[count] = producer.prefill_all(_prompts(count))
        yield from _compare(f"{mode}, prefill", producers, effort)
        for producer in producers.values():
            producer.freeze()
        yield from _start(f"{mode}, decode", consumers, legs, effort)


def _store(counts: tuple[int, int], effort: Effort) -> Iterator[Comparison]:
    patient = {"BLOCK_SIZE": 64, "L2_CACHE_PER_TOKEN_TIMEOUT_MS": 60_000}
    options = _OPTIONS | {"extra": {"kv_transfer_timeout": _NEVER}}
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=TMPFS)))
        rigs, legs = {}, {}
        for count in counts:
            rig = Remote(_TimedStore, TINY, "1x2", folder, patient, **options)
            rigs[count] = stack.enter_context(rig)
            rig.stall(prompts := _prompts(count))
            legs[count] = [(prompt, None, 1) for prompt in prompts]
        yield from _start("store", rigs, legs, effort)


def _waiting(count: int, cached: int, effort: Effort) -> Comparison:
    """The whole of `schedule()`, with the default share of the pool for one peer."""

    def on(tree: Path | None, turn: int) -> float:
        command = [sys.executable, "-m", "benchmarks.waiting", str(count), str(cached)]
        env = sandbox.environment(tree) if tree else None
        return float(subprocess.check_output(command, env=env).split()[-1])

    trees = {"ours": None, "stock": provision.stock_tree()}
    runs = {name: functools.partial(on, tree) for name, tree in trees.items()}
    times = interleave(runs, effort.pick(3, 1), warm_up=0)
    return Comparison(
        f"schedule() with {count:,} legs waiting",
        f"{cached:,} tokens cached",
        "ms",
        times["ours"],
        "stock and 1 ms",
        [each + 1 for each in times["stock"]],
        at_most=1,
    )


def run(effort: Effort) -> Iterator[Result]:
    counts = effort.pick((100, 1000), (2, 20))
    for measure in (
        functools.partial(_nixl, "pull"),
        functools.partial(_nixl, "push"),
        _store,
    ):
        starts = [list(measure(counts, effort)) for _ in range(effort.pick(5, 1))]
        for result, *others in zip(*starts):
            for other in others:
                result.samples += other.samples
                result.baseline += other.baseline
            yield result
    for cached in effort.pick((0, 1024), (0,)):
        yield _waiting(counts[1], cached, effort)
