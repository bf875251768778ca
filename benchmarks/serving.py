"""Full engines, patched beside stock, in layouts that stock serves.

The model is tiny, so that vLLM's own code is most of the time that is measured.
"""

import contextlib
import functools
import random
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.results import Comparison, Effort, Result
from benchmarks.service import Service, measure, starts
from testbed import models
from testbed.engines.servers import Engine
from testbed.setup import provision

# NIXL's mode, or None for no connector, and each engine's layout.
CASES: list[tuple[str | None, list[str]]] = [
    (None, ["1x1"]),
    (None, ["1x2"]),
    ("pull", ["1x1", "1x1"]),
    ("pull", ["1x2", "1x1"]),
    ("push", ["1x1", "1x1"]),
]
CLIENTS = 16
_BUDGET_MS = 1.5
# As on a GPU, a lone worker then runs in the engine core. One of its own would spin.
_IN_ONE_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
_ARGS = ["--enable-prefix-caching", "--kv-cache-memory-bytes=16M"]


def _prompts(count: int, longest: int, turn: int) -> list[list[int]]:
    rng = random.Random(f"{count} {longest} {turn}")
    return [
        models.random_prompt(rng.randint(8, longest), rng.random())
        for _ in range(count)
    ]


def _age(engine: Any, requests: int) -> None:
    engine.wait()
    rng = random.Random(0)
    for batch in range(requests // CLIENTS):
        engine.complete(_prompts(CLIENTS, 96, batch), max_tokens=rng.randint(1, 3))


@contextlib.contextmanager
def _services(
    mode: str | None, layouts: list[str], effort: Effort, env: Any = None
) -> Iterator[dict[str, Service]]:
    roles = ["kv_producer", "kv_consumer"] if mode else [None]
    with tempfile.TemporaryDirectory() as logs, contextlib.ExitStack() as stack:
        start = functools.partial(Engine, models.generated("speck"), logs=Path(logs))
        engines = {
            name: [
                stack.enter_context(
                    start(layout, role=role, mode=mode, args=_ARGS, tree=tree, env=env)
                )
                for layout, role in zip(layouts, roles)
            ]
            for name, tree in [("patched", None), ("stock", provision.stock_tree())]
        }
        with ThreadPoolExecutor() as pool:
            age = functools.partial(_age, requests=effort.aging)
            list(pool.map(age, engines["patched"] + engines["stock"]))
        services = {name: Service(*each) for name, each in engines.items()}
        yield services
        for service in services.values() if mode else ():
            service.assert_transferred()
    assert services["patched"].first_tokens == services["stock"].first_tokens


def _beyond_stock(result: Comparison, at_most: float | None = None) -> Comparison:
    more = [a - b for a, b in zip(result.samples, result.baseline)]
    label, budget = f"{result.measure}, beyond stock's", [_BUDGET_MS] * len(more)
    return Comparison(
        label, result.case, "ms", more, "the budget", budget, None, at_most
    )


def _compare(mode: str | None, layouts: list[str], effort: Effort) -> Iterator[Result]:
    case = f"{' to '.join(layouts)}, {mode or 'no connector'}"
    rates = Comparison("Throughput", case, "tokens/s", [], "stock", [], at_least=0.97)
    waits = Comparison("Time to first token", case, "ms", [], "stock", [], at_most=1.03)
    for _ in starts(effort):
        with _services(mode, layouts, effort) as services:
            for result, how, count, longest in [
                (waits, Service.milliseconds_to_first_token, 4, 1000),
                (rates, Service.tokens_per_second, CLIENTS, 256),
            ]:
                prompts = functools.partial(_prompts, count, longest)
                means = measure(services, how, prompts, effort.rounds(20))
                result.samples.append(means["patched"])
                result.baseline.append(means["stock"])
    yield from (rates, waits, _beyond_stock(waits))


def _cpu_of_a_pull(effort: Effort) -> Iterator[Result]:
    cpu = Comparison("CPU for a request", "1x1 to 1x1, pull", "ms", [], "stock", [])
    prompts = functools.partial(_prompts, 20, 1000)
    for _ in starts(effort)[:3]:
        with (
            _services("pull", ["1x1", "1x1"], effort, _IN_ONE_PROCESS) as services,
            services["patched"].counting_cpu(cpu.samples),
            services["stock"].counting_cpu(cpu.baseline),
        ):
            how = Service.milliseconds_to_first_token
            measure(services, how, prompts, effort.rounds(10))
    yield from (cpu, _beyond_stock(cpu, at_most=1))


def run(effort: Effort) -> Iterator[Result]:
    for mode, layouts in effort.pick(CASES, CASES[2:3]):
        yield from _compare(mode, layouts, effort)
    yield from _cpu_of_a_pull(effort)
