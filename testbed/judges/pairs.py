"""Sends requests through a prefill and a decode engine, and judges the answers."""

import contextlib
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

from testbed.engines.servers import wait_until
from testbed.models import NEW_TOKENS


def fresh():
    """Fields that keep a request from hitting any prefix cache."""
    return {"cache_salt": uuid.uuid4().hex}


def prefill(producer, prompt, request_id=None, with_id=False, **more):
    """Run the prefill leg, and return what a proxy passes to the decode leg.

    `with_id` gives both a `transfer_id`, which a stock push producer needs.
    """
    both = {"transfer_id": uuid.uuid4().hex} if with_id else {}
    params = both | {"do_remote_decode": True, "do_remote_prefill": False}
    reply = producer.complete(prompt, params, 1, request_id, **more)
    return both | reply["kv_transfer_params"]


def disaggregate(
    producer, consumer, prompt, max_tokens=NEW_TOKENS, with_id=False, told=None, **more
):
    """Both legs, one after the other. The consumer may be told another prompt."""
    request_id = uuid.uuid4().hex
    params = prefill(producer, prompt, request_id, with_id, **more)
    return consumer.complete(told or prompt, params, max_tokens, request_id, **more)


def address(params):
    """Of a prefill's reply, what a router can know of a push producer beforehand."""
    known = ("remote_engine_id", "remote_host", "remote_port", "tp_size", "pp_size")
    fixed = {"do_remote_prefill": True, "remote_request_id": "the router's"}
    return {key: params[key] for key in known} | fixed


def at_once(producer, consumer, address, prompt, told=None, name=None, lead=0, **more):
    """Both legs of a push together. The consumer may be told another prompt.

    Its leg leaves `lead` seconds before the producer's.
    """
    name, leg = name or uuid.uuid4().hex, {"do_remote_decode": True}
    with ThreadPoolExecutor(1) as pool:
        pool.submit(time.sleep, lead)
        prefilled = pool.submit(producer.complete, prompt, leg, 1, name, **more)
        reply = consumer.complete(told or prompt, address, request_id=name, **more)
        prefilled.result()
    return reply


def is_right(reply, case):
    return are_right(reply, [case])


def are_right(reply, cases):
    """Whether a reply's choices answer these cases, in order."""
    choices = sorted(reply["choices"], key=lambda choice: choice["index"])
    return all(_is_right_choice(*each) for each in zip(choices, cases, strict=True))


def _is_right_choice(choice, case):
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


@contextlib.contextmanager
def receiving(engine, least):
    """Meanwhile the engine skips that many tokens, because another sent their KV.

    If its answers are right too, then that KV was transferred.
    """
    before = engine.tokens_received
    yield
    wait_until(lambda: engine.tokens_received - before >= least, "transferred KV", 10)


def assert_released(producer, expired_before=0):
    """The producer gets all its blocks back, and not by waiting out a lease."""
    wait_until(lambda: not producer.metric("kv_cache_usage_perc"), "free blocks")
    assert producer.metric("nixl_num_kv_expired_reqs_total") == expired_before


def assert_pair_works(producer, consumer, cases=None, **how):
    """Answers equal transformers', come from transferred KV, and leak no block."""
    cases = cases or producer.model.cases
    expired = producer.metric("nixl_num_kv_expired_reqs_total")
    # The consumer may compute each prompt's last token itself.
    with receiving(consumer, 2 * sum(len(case.prompt) - 1 for case in cases)):
        assert_answers(
            lambda prompt: disaggregate(producer, consumer, prompt, **how | fresh()),
            cases,
        )
    assert_released(producer, expired)
