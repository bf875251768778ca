"""The wait for KV after a push's prefill, with streaming and without it.

In the rig, a sleep in each step stands for the GPU.
"""

import contextlib
import functools
import time
import uuid
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest.mock import Mock, patch

from benchmarks import mooncake, remote, shapes
from benchmarks.remote import Remote
from benchmarks.results import Comparison, Effort, Result, Skipped, interleave
from benchmarks.rig import LLAMA_70B, TINY, Rig, touch
from testbed.sim import model as toy
from testbed.sim.engine import run_until
from testbed.sim.pair import new_prompt

CHUNKS = 8
# The sleeps alone make a prefill so many times as long as its transfer.
_PREFILL_TO_TRANSFER = 2
_PAUSE_SECONDS = 0.005


class StreamRig(Rig):
    """Its times are those of the machine's monotonic clock."""

    def decode_params(self, name: str) -> dict[str, Any]:
        leg = {"do_remote_prefill": True, "remote_request_id": name}
        params: dict[str, Any] = self.address | leg | {"transfer_id": name}
        return params

    def compute(self, prompt: list[int], name: str, seconds: float) -> list[float]:
        """Runs a prefill that sleeps so long in all. Returns its start and end."""
        times, run = [time.monotonic()], self.executor._run_model
        manager = self.scheduler.kv_cache_manager
        touched: list[set[int]] = [set() for _ in manager.get_block_ids("")]

        def slow(step: Any) -> Any:
            sampled = run(step)
            if count := step.total_num_scheduled_tokens:
                held = manager.get_block_ids(reply.id)
                new = [set(ids) - old for ids, old in zip(held, touched)]
                for worker in () if self._is_toy else self.workers:
                    touch(worker, new)
                for old, ids in zip(touched, new):
                    old |= ids
                time.sleep(seconds * count / len(prompt))
                times.append(time.monotonic())
            return sampled

        with patch.object(self.executor, "_run_model", slow):
            params = {"do_remote_decode": True, "transfer_id": name}
            reply = self.submit(prompt, params, 1, name)
            run_until(lambda: reply.finish_reason, self, seconds=120)
        return [times[0], times[-1]]

    def register(self, prompt: list[int], params: dict[str, Any], name: str) -> None:
        self._reply, self._began = self.submit(prompt, params, 1, name), 0.0
        self.step()
        block_ids = self.scheduler.kv_cache_manager.get_block_ids(self._reply.id)
        for worker in self.workers:
            touch(worker, block_ids)
        run = type(self.executor)._run_model

        def watched(step: Any) -> Any:
            if step.total_num_scheduled_tokens:
                self._began = self._began or time.monotonic()
            return run(self.executor, step)

        self.executor._run_model = watched

    def first_step(self) -> float:
        """When the registered request began to compute, from right KV."""
        reply, deadline = self._reply, time.monotonic() + 30
        while not reply.finish_reason:
            assert time.monotonic() < deadline, "the request hangs"
            self.step()
            time.sleep(self.pause_seconds)
        assert reply.tokens == toy.answer(reply.prompt, 1), reply.finish_reason
        assert self.executor.first_computed[reply.id] == len(reply.prompt) - 1
        return self._began


class _MooncakeStreamRig(mooncake.MooncakeRig, StreamRig):
    """Mooncake streams from a hook in each layer. Here all are called after a chunk."""

    def __init__(self, *args: Any, **options: Any) -> None:
        options["settings"] = {"transfer_mode": "layerwise"}
        super().__init__(*args, **options)
        for worker in self.workers:
            half = worker.connector.connector_worker
            half._record_event = Mock
            half.wait_for_save = functools.partial(
                self._save, half, worker.caches, half.wait_for_save
            )

    @staticmethod
    def _save(half: Any, layers: Any, wait_for_save: Any) -> None:
        for name in layers:
            half.save_kv_layer(name)
        wait_for_save()


class _Course(NamedTuple):
    name: str
    model: Any
    tokens: int
    layouts: tuple[str, str]
    chunks: int = CHUNKS
    options: dict[str, Any] = {}
    at_most: float | None = None


class _Times(NamedTuple):
    prefill: float
    wait: float


def _request(pair: list[Remote], tokens: int, seconds: float, turn: int) -> _Times:
    producer, consumer = pair
    prompt, name = new_prompt(tokens), uuid.uuid4().hex
    for side in pair:
        side.thaw()
    consumer.register(prompt, producer.decode_params(name), name)
    # An idle producer looks for registrations ten times a second.
    time.sleep(0.15)
    start, end = producer.compute(prompt, name, seconds)
    first = consumer.first_step()
    for side in pair:
        side.settle()
        side.release()
        side.freeze()
    return _Times(end - start, first - end)


def _pair(
    stack: contextlib.ExitStack, course: _Course, rig: type[Rig], **options: Any
) -> list[Remote]:
    options |= course.options | {"mode": "push", "pause_seconds": _PAUSE_SECONDS}
    options |= {"max_num_batched_tokens": course.tokens // course.chunks}
    with contextlib.ExitStack() as own:
        pair = [
            own.enter_context(Remote(rig, course.model, layout, role=role, **options))
            for layout, role in zip(course.layouts, ("kv_producer", "kv_consumer"))
        ]
        _request(pair, 64, 0, 0)
        stack.push(own.pop_all())
    return pair


def _compare(course: _Course, rounds: int, with_mooncake: bool) -> Iterator[Result]:
    case = f"{course.name}, {' to '.join(course.layouts)}"
    with contextlib.ExitStack() as stack:
        pairs = {
            name: _pair(stack, course, StreamRig, extra={"stream_kv": name == "on"})
            for name in ("on", "off")
        }
        if with_mooncake:
            try:
                pairs["Mooncake"] = _pair(stack, course, _MooncakeStreamRig)
            except RuntimeError as error:
                cause = str(error).strip().splitlines()[-1]
                yield Skipped(f"Streaming beside Mooncake's, {case}", cause)
        seconds = (
            _PREFILL_TO_TRANSFER * _request(pairs["off"], course.tokens, 0, 0).wait
        )
        requests = {
            name: functools.partial(_request, pair, course.tokens, seconds)
            for name, pair in pairs.items()
        }
        times = interleave(requests, rounds, warm_up=0)
    waits = {name: [each.wait for each in times[name]] for name in times}
    totals = {name: [sum(each) for each in times[name]] for name in times}
    if course.chunks == 1:
        ours = f"{case}, {course.tokens:,} tokens", "s", totals["on"]
        measure = "First step after a prompt of one chunk"
        yield Comparison(measure, *ours, "no streaming", totals["off"], at_most=1.03)
        return
    measure, ours = "Wait after the prefill", (case, "s", waits["on"])
    yield Comparison(measure, *ours, "no streaming", waits["off"], None, course.at_most)
    whole = case, "s", totals["on"], "no streaming", totals["off"]
    yield Comparison("Prefill and wait together", *whole, at_most=1)
    if "Mooncake" in waits:
        measure = "Wait after the prefill, beside Mooncake's streaming"
        yield Comparison(measure, *ours, "Mooncake", waits["Mooncake"], at_most=1)


def run(effort: Effort) -> Iterator[Result]:
    if not effort.is_trial:
        remote.preload("benchmarks.on_hopper")
    llama, tokens = effort.pick((LLAMA_70B, 8192), (TINY, 512))
    equal = "1x2", "1x2"
    large = functools.partial(_Course, layouts=("4x2", "2x2"), options=shapes.OPTIONS)
    courses = [
        _Course("Llama", llama, tokens, equal, at_most=0.25),
        _Course("Llama", llama, tokens, ("2x2", "1x4"), at_most=0.25),
        _Course("Llama", llama, 512, equal, chunks=1),
        _Course("Llama", llama, 2048, equal, chunks=1),
        large("Qwen3.5", shapes.QWEN_35, shapes.LONG // 4),
        large("DeepSeek V4", shapes.DEEPSEEK_V4, shapes.LONG // 4),
    ]
    with Remote(mooncake.Probe) as probe:
        if fault := probe.find_fault():
            yield Skipped("Streaming beside Mooncake's", f"it does not load: {fault}")
    for course in effort.pick(courses, courses[:1]):
        is_long = course.chunks > 1
        rounds = effort.rounds(5 if is_long else 15)
        yield from _compare(course, rounds, is_long and not fault)
