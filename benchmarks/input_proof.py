"""What it costs a scheduler to prove a request's input, and to check the proof."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from benchmarks.results import Comparison, Effort, interleave
from testbed.sim.engine import SimEngine
from testbed.sim.model import Model
from testbed.sim.pair import new_prompt
from vllm import SamplingParams
from vllm.v1.request import Request

# The target, in milliseconds for each token.
_BUDGET = 1 / 10_000
_HIDDEN_SIZE = 4096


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


def run(effort: Effort) -> Iterator[Comparison]:
    with SimEngine(Model("F"), "1x1") as engine:
        connector = engine.scheduler.connector.connector_scheduler
        for tokens, embedded in [(10_000, 0), (1_000_000, 0), (10_000, 1000)]:
            request = _finished(tokens, embedded)
            computed = request.num_computed_tokens
            prove = functools.partial(connector._prove_input, request, computed)
            params = {"remote_input_proof": prove(), "remote_num_tokens": tokens}
            check = functools.partial(connector._is_of_other_input, request, params)
            assert not check()
            sides = {"To prove an input": prove, "To check a proof": check}
            timed = {k: functools.partial(_milliseconds, v) for k, v in sides.items()}
            case = f"{tokens:,} tokens" + f", {embedded:,} embedded" * bool(embedded)
            for measure, samples in interleave(timed, effort.rounds(50)).items():
                budget = [_BUDGET * tokens] * len(samples)
                yield Comparison(
                    measure, case, "ms", samples, "the budget", budget, at_most=1
                )
