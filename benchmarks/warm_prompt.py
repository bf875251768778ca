"""Time to first token for a prompt that is in the store, beside computing it."""

import contextlib
import functools
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.results import Comparison, Effort, Result, Skipped, interleave
from benchmarks.settings import MODEL_VARIABLE, TMPFS
from testbed import demo, models
from testbed.engines.servers import Engine, wait_until
from testbed.store import objects as store

MEASURE = "Time to first token from the store"
CHUNK_TOKENS = 256
_ARGS = ["--max-model-len=2048", "--kv-cache-memory-bytes=256M"]


def run(effort: Effort) -> Iterator[Result]:
    if effort.is_trial:
        name, model, tokens = "test model", models.generated("llama"), 600
    elif folder := os.environ.get(MODEL_VARIABLE):
        name, model, tokens = "SmolLM2 135M", models.Model(folder, []), 2000
    else:
        yield Skipped(MEASURE, f"{demo.MODEL} could not be downloaded")
        return
    prompt, answers = models.random_prompt(tokens, seed=0), set[int]()

    def seconds(engine: Any, turn: int) -> float:
        start = time.perf_counter()
        answers.add(*engine.complete(prompt, max_tokens=1)["choices"][0]["token_ids"])
        return time.perf_counter() - start

    with contextlib.ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=TMPFS)))
        start = functools.partial(Engine, model, "1x1", root, args=_ARGS)
        connector, env = {"kv_connector": store.CONNECTOR}, store.on_disk(root / "kv")
        warm = stack.enter_context(start(connector=connector, env=env))
        cold = stack.enter_context(start(role=None))
        seconds(warm.wait(), 0)
        chunks = tokens // CHUNK_TOKENS
        wait_until(lambda: warm.counter("aibrix_chunks_stored") == chunks, "the store")
        rounds = effort.rounds(5)
        contenders = {e: functools.partial(seconds, e) for e in (warm, cold.wait())}
        times = interleave(contenders, rounds)
        loaded = (1 + rounds) * chunks * CHUNK_TOKENS
        wait_until(lambda: warm.tokens_received == loaded, "every load to count")
    assert len(answers) == 1, "the stored KV gave another token"
    case = f"{name}, {tokens:,} tokens"
    yield Comparison(
        MEASURE, case, "s", times[warm], "computing it", times[cold], at_most=1 / 3
    )
