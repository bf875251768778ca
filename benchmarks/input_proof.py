"""What it costs to name an engine's weights, and to make and check a proof."""

import functools
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from benchmarks.results import Comparison, Effort, interleave
from testbed.setup.cache import CACHE
from testbed.sim.engine import SimEngine
from testbed.sim.model import Model
from testbed.sim.pair import new_prompt
from vllm import SamplingParams
from vllm.utils.weight_files import fingerprint
from vllm.v1.request import Request

# The target, in milliseconds for each token.
_BUDGET = 1 / 10_000
_HIDDEN_SIZE = 4096
_START_UP_BUDGET_MS = 5000.0
_FILES = 100


def _finished(num_tokens: int, num_embedded: int) -> Request:
    """A request that has generated tokens, so that its proof has two digests."""
    embedded: dict[str, Any] = {}
    if num_embedded:
        embedded = {
            "prompt_embeds": torch.ones(num_tokens, _HIDDEN_SIZE, dtype=torch.bfloat16),
            "prompt_is_token_ids": [i >= num_embedded for i in range(num_tokens)],
        }
    request = Request("r", new_prompt(num_tokens), SamplingParams(), None, **embedded)
    request.append_output_token_ids([1, 2])
    request.num_computed_tokens = num_tokens + 1
    return request


def _milliseconds(call: Callable[[], object], turn: int) -> float:
    start = time.perf_counter()
    call()
    return 1000 * (time.perf_counter() - start)


def _naming(num_tensors: int, rounds: int) -> Comparison:
    """A worker samples the files twice: before it loads them, and after."""
    # On the disk, as a temporary folder may be in memory.
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        files = [Path(folder, f"{n}.safetensors") for n in range(_FILES)]
        for file in files:
            names = map(str, range(num_tensors // _FILES))
            save_file({name: torch.rand(8192) for name in names}, file)
        os.sync()

        def name_twice(turn: int) -> float:
            for file in files:
                with file.open("rb") as stream:
                    os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            return _milliseconds(lambda: [fingerprint(folder) for _ in "12"], turn)

        (samples,) = interleave({"": name_twice}, rounds).values()
    case, budget = f"{num_tensors:,} tensors", [_START_UP_BUDGET_MS] * len(samples)
    return Comparison(
        "To name the weights", case, "ms", samples, "the budget", budget, at_most=1
    )


def run(effort: Effort) -> Iterator[Comparison]:
    yield _naming(effort.pick(100_000, 1000), effort.rounds(5))
    with SimEngine(Model("F"), "1x1") as engine:
        connector = engine.scheduler.connector.connector_scheduler
        for tokens, embedded in [(10_000, 0), (1_000_000, 0), (10_000, 1000)]:
            request = _finished(tokens, embedded)
            computed = request.num_computed_tokens
            params = {"remote_num_tokens": computed}
            prove = functools.partial(connector.offers.add_proofs, request, params)
            prove()
            check = functools.partial(
                connector.offers.judge, request, params, tokens, 1
            )
            check()
            assert not request.kv_transfer_facts.is_declined
            sides = {"To prove an input": prove, "To check a proof": check}
            timed = {k: functools.partial(_milliseconds, v) for k, v in sides.items()}
            case = f"{tokens:,} tokens" + f", {embedded:,} embedded" * bool(embedded)
            for measure, samples in interleave(timed, effort.rounds(50)).items():
                budget = [_BUDGET * tokens] * len(samples)
                yield Comparison(
                    measure, case, "ms", samples, "the budget", budget, at_most=1
                )
