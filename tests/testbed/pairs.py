"""Sends requests through a prefill and a decode engine, and judges the answers."""

import uuid
from concurrent.futures import ThreadPoolExecutor

from tests.testbed.engines import wait_until
from tests.testbed.models import NEW_TOKENS, random_prompt


def prefill(producer, prompt, request_id=None, with_id=False):
    """Run the prefill leg, and return what a proxy passes to the decode leg.

    `with_id` gives both a `transfer_id`, which a stock push producer needs.
    """
    both = {"transfer_id": uuid.uuid4().hex} if with_id else {}
    params = both | {"do_remote_decode": True, "do_remote_prefill": False}
    return both | producer.complete(prompt, params, 1, request_id)["kv_transfer_params"]


def disaggregate(
    producer, consumer, prompt, decoy=None, max_tokens=NEW_TOKENS, with_id=False
):
    """Both legs. With a decoy, the consumer is told that prompt instead."""
    request_id = uuid.uuid4().hex
    params = prefill(producer, prompt, request_id, with_id)
    return consumer.complete(decoy or prompt, params, max_tokens, request_id)


def decoy_for(prompt):
    """A prompt that only the original's KV can lead to the original's answer.

    It keeps the last tokens, which the consumer computes itself.
    """
    return random_prompt(len(prompt) - 2, seed=uuid.uuid4().int) + prompt[-2:]


def is_right(reply, case):
    (choice,) = reply["choices"]
    logprobs = zip(choice["logprobs"]["token_logprobs"], case.logprobs, strict=True)
    return choice["token_ids"] == case.tokens and all(
        abs(got - wanted) < case.tolerance for got, wanted in logprobs
    )


def assert_answers(ask, cases):
    """Ask all at once, then one at a time; each way hides some faults."""
    prompts = [case.prompt for case in cases]
    with ThreadPoolExecutor(len(prompts)) as pool:
        together = list(pool.map(ask, prompts))
    for how, replies in [("together", together), ("alone", map(ask, prompts))]:
        wrong = [len(c.prompt) for r, c in zip(replies, cases) if not is_right(r, c)]
        assert not wrong, f"wrong answers when asked {how}; prompt lengths {wrong}"


def assert_decoy_works(producer, consumer, **how):
    case = producer.model.cases[-2]
    reply = disaggregate(producer, consumer, case.prompt, decoy_for(case.prompt), **how)
    assert is_right(reply, case), "the consumer did not use the producer's KV"


def assert_released(producer, expired_before=0):
    """The producer gets all its blocks back, and not by waiting out a lease."""
    wait_until(lambda: not producer.metric("kv_cache_usage_perc"), "free blocks")
    assert producer.metric("nixl_num_kv_expired_reqs_total") == expired_before


def assert_pair_works(producer, consumer, **how):
    """Answers equal transformers', come from transferred KV, and leak no block."""
    cases = producer.model.cases
    received = consumer.tokens_received
    expired = producer.metric("nixl_num_kv_expired_reqs_total")
    assert_answers(
        lambda prompt: disaggregate(producer, consumer, prompt, **how), cases
    )

    # The consumer may compute each prompt's last token itself.
    least = 2 * sum(len(case.prompt) - 1 for case in cases)
    wait_until(lambda: consumer.tokens_received - received >= least, "transferred KV")
    assert_decoy_works(producer, consumer, **how)
    assert_released(producer, expired)
