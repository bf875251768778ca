"""Sends engines whatever a client can put in `kv_transfer_params`."""

import json

import requests
from hypothesis import example, given, settings
from hypothesis import strategies as st

from testbed.engines.servers import REQUEST_SECONDS
from testbed.judges import pairs

# Beside those of a prefill's reply, the fields that some part of vLLM reads.
_FIELDS = ["transfer_id", "request_name", "sample_index", "other_prompts"]
_FIELDS += [
    "mrope_position_delta",
    "prompt_token_ids",
    "kv_checksums",
    "_p_side_truncated",
]
_PLAIN = st.one_of(
    st.sampled_from([None, True, -1, 2**31, 2**63, 10**30, 1.5, 1e308, "", "\ud800"]),
    st.integers(0, 70),
    st.text(max_size=8),
)
_VALUES = st.recursive(
    _PLAIN,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner),
    max_leaves=6,
)
_DEEP = "the nested list"


def _post(engine, params, depth, **more):
    body = {"prompt": [5, 6, 7], "max_tokens": 2, "kv_transfer_params": params} | more
    text = json.dumps(body).replace(f'"{_DEEP}"', "[" * depth + "]" * depth)
    return requests.post(
        f"{engine.url}/v1/completions",
        data=text,
        headers={"Content-Type": "application/json"},
        timeout=REQUEST_SECONDS,
    )


def assert_harmless(producer, consumer):
    """Each such request gets some answer, and a healthy one gets the right one."""
    case = producer.model.cases[3]
    # The address is left alone, so that the engine dials nothing but our own servers.
    fields = pairs.prefill(producer, [5, 6, 7]).keys() - {"remote_host", "remote_port"}
    changes = st.dictionaries(
        st.sampled_from(sorted([*fields, *_FIELDS])),
        _VALUES | st.just(_DEEP),
        max_size=3,
    )

    @settings(max_examples=100)
    @example({"unknown": _DEEP}, 480, {})
    @example({"other_prompts": _DEEP}, 100_000, {"model": "none"})
    @given(
        changes,
        st.sampled_from([30, 100, 480, 950]),
        st.sampled_from(
            [
                {},
                {"model": "none"},
                {"n": 2},
                {"prompt": [[5, 6, 7], [8]]},
                {"stream": True},
            ]
        ),
    )
    def check(change, depth, more):
        _post(producer, {"do_remote_decode": True} | change, depth, **more)
        _post(consumer, pairs.prefill(producer, [5, 6, 7]) | change, depth, **more)
        with pairs.receiving(consumer, len(case.prompt) - 1):
            reply = pairs.disaggregate(producer, consumer, case.prompt, **pairs.fresh())
        assert pairs.is_right(reply, case)

    check()
    refused = _post(consumer, {"unknown": _DEEP}, 100)
    assert not refused.ok and "nested at most 32 deep" in refused.text


def name_silent_engines(engine, count, silent):
    """A request that is refused, and whose prompts name so many engines there."""
    host, port = silent.getsockname()
    params = {"do_remote_prefill": True, "remote_host": host, "remote_port": port}
    params |= {"remote_engine_id": "0", "remote_request_id": "r"}
    others = [{"remote_engine_id": str(index)} for index in range(1, count)]
    params |= {"remote_block_ids": [[1]], "other_prompts": others}
    return _post(engine, params, 0, model="none")
