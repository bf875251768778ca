"""Judges a pair on vLLM 0.10.2, which has no metrics for transfers."""

import requests

from testbed.engines.servers import wait_until
from testbed.judges import pairs


def assert_released(producer):
    """It gets its blocks back, which it notices only while it serves."""

    def is_empty():
        producer.complete([5], max_tokens=1)
        # The null block counts as used.
        used = producer.metric("kv_cache_usage_perc") * producer.num_blocks
        return round(used) <= 1

    wait_until(is_empty, "free blocks")
    assert "Releasing expired" not in producer.log


def not_computed(reply):
    """How many of the prompt's tokens the engine loaded, or had in its cache."""
    return (reply["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)


def assert_pair_works(producer, consumer):
    """Answers equal transformers', come from transferred KV, and leak no block."""

    def ask(prompt):
        reply = pairs.disaggregate(producer, consumer, prompt)
        assert not_computed(reply) == len(prompt) - 1
        return reply

    pairs.assert_answers(ask, producer.model.cases)
    assert_released(producer)


def error_of(ask, *args):
    """The body of the 500 with which an engine answers."""
    try:
        reply = ask(*args)
    except requests.HTTPError as error:
        assert error.response.status_code == 500
        return error.response.text
    raise AssertionError(f"the engine answered: {reply}")
