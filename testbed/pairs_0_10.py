"""Judges a pair on vLLM 0.10.2, which has no metrics for transfers."""

import uuid

import requests

from testbed import pairs
from testbed.engines import wait_until
from testbed.models import random_prompt


def assert_released(producer):
    """It gets its blocks back, which it notices only while it serves."""

    def is_empty():
        producer.complete([5], max_tokens=1)
        # The null block counts as used.
        used = producer.metric("kv_cache_usage_perc") * producer.num_blocks
        return round(used) <= 1

    wait_until(is_empty, "free blocks")
    assert "Releasing expired" not in producer.log


def assert_pair_works(producer, consumer):
    """Answers equal transformers', come from transferred KV, and leak no block."""

    def ask(prompt):
        reply = pairs.disaggregate(producer, consumer, prompt)
        details = reply["usage"]["prompt_tokens_details"]
        assert details["cached_tokens"] == len(prompt) - 1
        return reply

    pairs.assert_answers(ask, producer.model.cases)
    assert_decoy_works(producer, consumer)
    assert_released(producer)


def error_of(ask, *args):
    """The body of the 500 with which an engine answers."""
    try:
        reply = ask(*args)
    except requests.HTTPError as error:
        assert error.response.status_code == 500
        return error.response.text
    raise AssertionError(f"the engine answered: {reply}")


def decoy_for(prompt):
    """A prompt that only the original's KV can lead to the original's answer.

    It keeps the last tokens, which the consumer computes itself.
    """
    return random_prompt(len(prompt) - 2, seed=uuid.uuid4().int) + prompt[-2:]


def assert_decoy_works(producer, consumer):
    """This release does not count the KV that it receives, nor check its prompt."""
    case, name = producer.model.cases[-2], uuid.uuid4().hex
    params = pairs.prefill(producer, case.prompt, name)
    reply = consumer.complete(decoy_for(case.prompt), params, request_id=name)
    assert pairs.is_right(reply, case), "the consumer did not use the producer's KV"
