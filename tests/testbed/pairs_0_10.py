"""Judges a pair on vLLM 0.10.2, which has no metrics for transfers."""

import requests

from tests.testbed import pairs
from tests.testbed.engines import wait_until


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
    pairs.assert_decoy_works(producer, consumer)
    assert_released(producer)


def error_of(ask, *args):
    """The body of the 500 with which an engine answers."""
    try:
        reply = ask(*args)
    except requests.HTTPError as error:
        assert error.response.status_code == 500
        return error.response.text
    raise AssertionError(f"the engine answered: {reply}")
