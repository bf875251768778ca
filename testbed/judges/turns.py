"""Judges second turns, for which a prefill engine reads the decoder's KV back."""

import itertools
from typing import Any

from testbed import models
from testbed.engines.servers import Engine
from testbed.judges import pairs

# The prefill engine reads back only if it lacks 64 tokens or more. A prompt below one
# block leaves nothing in its prefix cache.
_PROMPT, _FOLLOW_UP = 31, 20


def with_a_draft(model: models.Model) -> list[str]:
    """Arguments with which a model drafts three tokens for itself."""
    return [
        "-sc.method=draft_model",
        f"-sc.model={model.path}",
        "-sc.num_speculative_tokens=3",
    ]


def _first_turn(reference: Any, length: int) -> tuple[list[int], list[int]]:
    """A prompt, and an answer whose last token can serve as the stop token."""
    for seed in itertools.count(1000 * length):
        prompt = models.random_prompt(_PROMPT, seed)
        answer = models.greedy(reference, prompt, length).tokens
        if answer[-1] not in answer[:-1]:
            break
    return prompt, answer


def assert_second_turns_work(producer: Engine, consumer: Engine) -> None:
    """A step gives up to four tokens, and the first answer ends at each of them."""
    reference = models.reference(producer.model)
    for length in (34, 35, 36, 37):
        prompt, answer = _first_turn(reference, length)
        params = pairs.prefill(producer, prompt)
        first = consumer.complete(prompt, params, 99, stop_token_ids=answer[-1:])
        assert first["choices"][0]["token_ids"] == answer

        history = prompt + answer
        follow_up = models.random_prompt(_FOLLOW_UP, seed=length)
        case = models.greedy(reference, history + follow_up, count=4)
        with pairs.receiving(producer, len(history) - 1):
            leg = producer.complete(case.prompt, first["kv_transfer_params"], 1)
            second = consumer.complete(case.prompt, leg["kv_transfer_params"], 4)
            assert pairs.is_right(second, case), f"a wrong turn after {length} tokens"
