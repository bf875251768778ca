"""The parameters as real routers send them, with stages on both sides."""

import json
import uuid

import pytest

from testbed.sim.pair import new_prompt

# All of them start with this.
PREFILL = {"do_remote_decode": True, "do_remote_prefill": False} | dict.fromkeys(
    ["remote_engine_id", "remote_block_ids", "remote_host", "remote_port"]
)


def through_go(params):
    """Go reads every number as a float64, and writes a whole one without a point."""

    def number(text):
        return int(value) if (value := float(text)).is_integer() else value

    return json.loads(json.dumps(params), parse_int=number, parse_float=number)


def with_another_host(params):
    """The address by which the router knows the prefill engine."""
    return params | {"remote_host": "localhost"}


# What each makes of the prefill's reply. Dynamo forwards it as it is.
DECODE = {
    "dynamo": lambda params: params,
    "llm-d": through_go,
    "aibrix": lambda params: with_another_host(through_go(params)),
    "production-stack": with_another_host,
}


@pytest.mark.parametrize("mode", ["pull", "push"])
def test_routers_that_forward_the_reply(pair, mode):
    engines = pair("2x2", "1x3", mode=mode)
    for router, rewrite in DECODE.items():
        prompt, name = new_prompt(100), f"{router}-{uuid.uuid4()}"
        prefilled = engines.producer.submit(prompt, PREFILL, 1, name)
        engines.finish(prefilled)
        params = rewrite(prefilled.params)
        engines.assert_transferred(engines.consumer.submit(prompt, params, name=name))
        engines.assert_released(prefilled)


def test_a_push_whose_router_leaves_out_pp_size(pair):
    engines = pair("1x2", "1x1", {"role": "kv_producer"}, ids=True, mode="push")
    prefilled = engines.prefill(new_prompt(100))
    del prefilled.params["pp_size"]
    engines.assert_transferred(engines.decode(prefilled))
    engines.assert_released(prefilled)


@pytest.mark.parametrize(("prefill", "decode"), [("1x2", "1x1"), ("2x2", "1x3")])
def test_vllm_router_in_push_mode(pair, prefill, decode):
    """It keeps four fields of the first reply, and then sends both legs at once."""
    engines = pair(prefill, decode, mode="push", p={"role": "kv_producer"})
    kept = "remote_engine_id", "remote_host", "remote_port", "tp_size"
    address = None
    for _ in range(3):
        prompt, name = (
            new_prompt(100),
            f"___prefill_addr_p___decode_addr_d_{uuid.uuid4().hex}",
        )
        prefilled = engines.producer.submit(prompt, PREFILL, 1, name)
        if address is None:
            engines.finish(prefilled)
            address = {key: prefilled.params[key] for key in kept}
        params = address | {"do_remote_prefill": True, "remote_request_id": name}
        engines.assert_transferred(engines.consumer.submit(prompt, params, name=name))
        engines.assert_released(prefilled)
