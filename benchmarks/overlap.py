"""Full engines that overlap work: a streamed push, and chunks that fill the stages."""

import contextlib
import functools
import tempfile
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.results import Comparison, Effort, Result, interleave
from benchmarks.service import Service
from testbed import models
from testbed.engines.hosts import Host
from testbed.engines.servers import Engine
from testbed.judges import pairs

TOKENS = 2048
# Over this link, the test model's KV takes about half as long as its prefill.
MEGABITS = 1000
_ARGS = [f"--max-model-len={2 * TOKENS}", "--kv-cache-memory-bytes=256M"]


def _at_once(producer: Any, consumer: Any, address: Any, turn: int) -> list[float]:
    """The seconds until the prefill's reply, and until the first token."""
    prompt, name = models.random_prompt(TOKENS, uuid.uuid4().hex), uuid.uuid4().hex
    start = time.perf_counter()

    def ask(engine: Any, params: Any) -> float:
        engine.complete(prompt, params, 1, name)
        return time.perf_counter() - start

    with pairs.receiving(consumer, TOKENS - 1), ThreadPoolExecutor(2) as pool:
        legs = address, {"do_remote_decode": True}
        return list(pool.map(ask, (consumer, producer), legs))[::-1]


def _throttled(start: Any, effort: Effort) -> Iterator[Result]:
    with contextlib.ExitStack() as stack:
        sender, receiver = (stack.enter_context(Host(name)) for name in "pd")
        sender.throttle(MEGABITS)
        push = functools.partial(start, "1x1", mode="push")
        consumer = stack.enter_context(push(host=receiver, args=_ARGS))
        chunked = [*_ARGS, f"--max-num-batched-tokens={TOKENS // 8}"]
        producers = {}
        for is_on in True, False:
            settings = {"kv_connector_extra_config": {"stream_kv": is_on}}
            engine = push(host=sender, args=chunked, connector=settings)
            producers[is_on] = stack.enter_context(engine)
        requests = {}
        for is_on, producer in producers.items():
            params = pairs.prefill(producer.wait(), [5, 6])
            consumer.wait().complete([5, 6], params)
            address = pairs.address(params)
            requests[is_on] = functools.partial(_at_once, producer, consumer, address)
        times = interleave(requests, effort.rounds(15))
    case = f"full engines, {MEGABITS:,} Mbit/s"
    on, off = ([first - reply for reply, first in times[each]] for each in producers)
    yield Comparison("Wait after the prefill", case, "s", on, "no streaming", off)
    on, off = ([first for _, first in times[each]] for each in producers)
    measure = "Prefill and wait together"
    yield Comparison(measure, case, "s", on, "no streaming", off, at_most=1)


def _smaller_chunks(start: Any, effort: Effort) -> Iterator[Result]:
    args = [*_ARGS, f"--max-num-batched-tokens={TOKENS}"]
    with contextlib.ExitStack() as stack:
        engines = [
            stack.enter_context(start("1x2", role=None, args=[*args, *floor]))
            for floor in ([f"--pp-microbatch-min-tokens={TOKENS // 8}"], [])
        ]
        services = [Service(engine.wait()) for engine in engines]

        def ask(service: Service, turn: int) -> float:
            prompt = models.random_prompt(TOKENS, turn)
            return service.milliseconds_to_first_token([prompt])

        turns = {each: functools.partial(ask, each) for each in services}
        small, whole = interleave(turns, effort.rounds(15)).values()
    measure, case = "A lone prompt in smaller chunks", f"1x2, {TOKENS:,} tokens"
    yield Comparison(measure, case, "ms", small, "one chunk", whole, at_most=0.8)


def run(effort: Effort) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as logs:
        start = functools.partial(Engine, models.generated("llama"), logs=Path(logs))
        yield from _throttled(start, effort)
        yield from _smaller_chunks(start, effort)
