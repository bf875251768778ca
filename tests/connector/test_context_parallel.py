"""Decode and prefill context parallelism (DCP and PCP), together with stages."""

import pytest

from testbed.sim.engine import run_until
from testbed.sim.model import BLOCK_SIZE, Model, answer
from testbed.sim.pair import new_prompt

modes = pytest.mark.parametrize("mode", ["pull", "push"])
MLA = Model("LLLL")


def serve(engines):
    prompt = new_prompt(150)
    for each in new_prompt(2), prompt, new_prompt(330, start=prompt):
        engines.assert_serves(each)


@modes
@pytest.mark.parametrize(
    ("prefill", "dcp", "decode", "decode_dcp"),
    [
        ("2x2", 2, "1x1", 1),
        ("3x2", 1, "4x2", 4),
        ("2x2", 2, "2x3", 2),
        ("4x2", 2, "4x1", 4),
        ("4x1", 2, "2x2", 2),
    ],
)
def test_mla(pair, prefill, dcp, decode, decode_dcp, mode):
    sides = {"dcp": dcp, "role": "kv_producer"}, {"dcp": decode_dcp}
    serve(pair(prefill, decode, *sides, model=MLA, mode=mode))


@modes
@pytest.mark.parametrize(
    ("prefill", "dcp", "decode", "decode_dcp"),
    [
        ("1x2", 1, "1x3", 1),
        ("2x2", 1, "1x3", 1),
        ("1x3", 1, "2x2", 1),
        ("1x2", 2, "1x3", 1),
        ("1x2", 2, "2x3", 1),
        ("1x3", 2, "2x2", 2),
    ],
)
def test_prefill_context_parallelism(pair, prefill, dcp, decode, decode_dcp, mode):
    """Two PCP ranks each keep all of the KV, or with DCP half of it."""
    sides = {"pcp": 2, "dcp": dcp, "role": "kv_producer"}, {"dcp": decode_dcp}
    serve(pair(prefill, decode, *sides, model=MLA, mode=mode))


@modes
def test_a_decode_leg_that_reaches_a_pcp_engine_is_computed(pair, mode, vllm_log):
    wrong_way = {"pcp": 2, "role": "kv_producer"}
    engines = pair("1x2", "1x2", d=wrong_way, model=MLA, mode=mode)
    prefilled = engines.prefill(prompt := new_prompt(150))
    reply = engines.consumer.submit(prompt, prefilled.params)
    run_until(lambda: reply.finish_reason, engines.producer, engines.consumer)
    assert reply.tokens == answer(prompt, len(reply.tokens)) != []
    assert "Send those to a decoder" in vllm_log.text


@modes
def test_a_hybrid_with_other_blocks(pair, mode):
    sides = {"block_size": 48}, {"dcp": 2}
    serve(pair("1x2", "2x2", *sides, model=Model("GLGL"), mode=mode))


def test_a_push_token_by_token_names_the_faster_setting(pair, vllm_log):
    serve(pair("1x2", "2x1", {"block_size": 40}, {"dcp": 2}, model=MLA, mode="push"))
    assert "--cp-kv-cache-interleave-size=40" in vllm_log.text
    cured = {"dcp": 2, "cp_kv_cache_interleave_size": BLOCK_SIZE}
    engines = pair("1x2", "2x1", d=cured, model=MLA, mode="push")
    engines.assert_serves(new_prompt(4 * BLOCK_SIZE))
    assert engines.producer.stats["num_descriptors"] == 4 * len(MLA.pattern)


def test_a_pull_honours_a_chosen_interleave(pair):
    chosen = {"dcp": 2, "cp_kv_cache_interleave_size": 8}
    serve(pair("2x2", "1x2", chosen, model=MLA))


@modes
def test_two_interleaves_are_refused(pair, vllm_log, mode):
    sides = ({"dcp": 2, "cp_kv_cache_interleave_size": each} for each in (8, 16))
    engines = pair("2x2", "2x1", *sides, model=MLA, mode=mode)
    engines.assert_failed(engines.decode(engines.prefill(new_prompt(100))))
    assert "the same --block-size and --cp-kv-cache-interleave-size" in vllm_log.text
