"""Full engines, patched beside stock, in layouts that stock serves.

The model is tiny, so that vLLM's own code is most of the time that is measured.
"""

import contextlib
import functools
import random
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.results import Comparison, Effort, Result, interleave
from tests.testbed import models, pairs, provision
from tests.testbed.engines import Engine, wait_until

# NIXL's mode, or None for no connector, and each engine's layout.
CASES: list[tuple[str | None, list[str]]] = [
    (None, ["1x1"]),
    (None, ["1x2"]),
    ("pull", ["1x1", "1x1"]),
    ("pull", ["1x2", "1x1"]),
    ("push", ["1x1", "1x1"]),
]
CLIENTS, NEW_TOKENS = 16, 16
_ARGS = ["--enable-prefix-caching", "--kv-cache-memory-bytes=16M"]


def _prompts(count: int, longest: int, seed: str) -> list[list[int]]:
    rng = random.Random(seed)
    return [
        models.random_prompt(rng.randint(8, longest), rng.random())
        for _ in range(count)
    ]


def _age(engine: Any, requests: int) -> None:
    engine.wait()
    rng = random.Random(0)
    for batch in range(requests // CLIENTS):
        prompts = _prompts(CLIENTS, 96, f"aging {batch}")
        engine.complete(prompts, max_tokens=rng.randint(1, 3))


class _Service:
    """One engine, or a prefill and a decode engine."""

    def __init__(self, engines: list[Any]) -> None:
        self.engines = engines
        self.first_tokens: list[list[int]] = []
        self._prompt_tokens = 0

    def _ask(self, prompt: list[int], max_tokens: int) -> list[int]:
        if len(self.engines) == 1:
            reply = self.engines[0].complete(prompt, max_tokens=max_tokens)
        else:
            reply = pairs.disaggregate(*self.engines, prompt, max_tokens=max_tokens)
        tokens: list[int] = reply["choices"][0]["token_ids"]
        assert len(tokens) == max_tokens
        return tokens

    def milliseconds_to_first_token(self, turn: int) -> float:
        (prompt,) = _prompts(1, 1000, f"alone {turn}")
        self._prompt_tokens += len(prompt) - 1
        start = time.perf_counter()
        self.first_tokens.append(self._ask(prompt, 1))
        return 1000 * (time.perf_counter() - start)

    def tokens_per_second(self, turn: int) -> float:
        prompts = _prompts(CLIENTS, 256, f"together {turn}")
        self._prompt_tokens += sum(len(prompt) - 1 for prompt in prompts)
        with ThreadPoolExecutor(CLIENTS) as clients:
            start = time.perf_counter()
            list(clients.map(self._ask, prompts, [NEW_TOKENS] * CLIENTS))
            return CLIENTS * NEW_TOKENS / (time.perf_counter() - start)

    def assert_transferred(self) -> None:
        decoder = self.engines[-1]
        wait_until(lambda: decoder.tokens_received >= self._prompt_tokens, "all KV")


def _compare(mode: str | None, layouts: list[str], effort: Effort) -> Iterator[Result]:
    roles = ["kv_producer", "kv_consumer"] if mode else [None]
    with contextlib.ExitStack() as stack:
        logs = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        start = functools.partial(Engine, models.generated("speck"), logs=logs)
        services = {
            name: _Service(
                [
                    stack.enter_context(
                        start(layout, role=role, mode=mode, args=_ARGS, tree=tree)
                    )
                    for layout, role in zip(layouts, roles)
                ]
            )
            for name, tree in [("patched", None), ("stock", provision.stock_tree())]
        }
        engines = [each for service in services.values() for each in service.engines]
        with ThreadPoolExecutor() as pool:
            list(pool.map(_age, engines, [effort.aging] * len(engines)))
        waits = interleave(
            {name: s.milliseconds_to_first_token for name, s in services.items()},
            effort.rounds(400),
            warm_up=4,
        )
        rates = interleave(
            {name: s.tokens_per_second for name, s in services.items()},
            effort.rounds(100),
        )
        for service in services.values() if mode else ():
            service.assert_transferred()
    assert services["patched"].first_tokens == services["stock"].first_tokens
    case = f"{' to '.join(layouts)}, {mode or 'no connector'}"
    yield Comparison(
        "Throughput", case, "tokens/s", rates["patched"], "stock", rates["stock"], 0.97
    )
    yield Comparison(
        "Time to first token",
        *(case, "ms", waits["patched"], "stock", waits["stock"]),
        at_most=1.03,
    )


def run(effort: Effort) -> Iterator[Result]:
    for mode, layouts in effort.pick(CASES, CASES[2:3]):
        yield from _compare(mode, layouts, effort)
