"""KV is loaded only if it was computed from the request's own input."""

import uuid
from unittest.mock import Mock

import pytest
import torch

from testbed.sim.engine import samples
from testbed.sim.model import BLOCK_SIZE, Model
from testbed.sim.pair import Pair, new_prompt
from vllm.distributed.kv_transfer.kv_connector.utils import (
    get_transferred_mrope_position_delta,
)
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.renderers.base import BaseRenderer

MISMATCHES = "failure:input_mismatch"
TURNS = {"bidirectional_kv_xfer": True, "kv_recompute_threshold": 0}
OFF = {"extra": {"check_input": False}}
CHANGES = {
    "same length": lambda prompt: new_prompt(len(prompt)),
    "first token": lambda prompt: [1 + (prompt[0] == 1), *prompt[1:]],
    "longer": lambda prompt: new_prompt(len(prompt) + 70, start=prompt[:90]),
    "shorter": lambda prompt: new_prompt(40, start=prompt[:20]),
    "a little shorter": lambda prompt: new_prompt(len(prompt) - 2),
}
modes = pytest.mark.parametrize("mode", ["pull", "push"])


def decode_as(engines, prefilled, prompt, **fields):
    return engines.consumer.submit(prompt, prefilled.params, **fields)


def assert_refused(engines, prefilled, prompt, **fields):
    """The prompt is computed, the cause counted, and the prefill freed."""
    counted = engines.consumer.stats[MISMATCHES]
    engines.assert_computed(decode_as(engines, prefilled, prompt, **fields))
    engines.assert_released(prefilled)
    assert engines.consumer.stats[MISMATCHES] == counted + 1


@pytest.mark.parametrize("change", CHANGES)
@modes
def test_legs_with_different_prompts(pair, mode, change):
    engines = pair("1x1", "1x1", mode=mode)
    prefilled = engines.prefill(new_prompt(100))
    prompt = CHANGES[change](prefilled.prompt)
    assert_refused(engines, prefilled, prompt)
    # The prefix cache has kept the right KV.
    engines.assert_serves(new_prompt(150, start=prompt[:BLOCK_SIZE]))


@modes
@pytest.mark.parametrize("layers", ["FFFF", "SFSF", "MFMF"])
def test_with_stages_and_for_each_kind_of_model(pair, warnings, mode, layers):
    engines = pair("2x2", "1x2", mode=mode, model=Model(layers))
    for length in (20, 100, 200):
        assert_refused(engines, engines.prefill(new_prompt(100)), new_prompt(length))
    engines.assert_serves(new_prompt(100))
    assert warnings("The router must send both engines the same prompt") == 1


def image(identifier, offset=3):
    place = PlaceholderRange(offset=offset, length=20)
    return {"mm_features": [MultiModalFeatureSpec(None, "image", identifier, place)]}


def embeddings(value):
    return {
        "prompt_embeds": torch.full((100, 4), value),
        "prompt_is_token_ids": [position != 50 for position in range(100)],
    }


@modes
def test_all_that_changes_kv_counts(pair, mode):
    """test_adapters.py and test_placeholders.py have the rest."""
    engines = pair("1x1", "1x1", mode=mode)
    for given, asked in [
        ({}, image("cat")),
        (embeddings(1.0), embeddings(2.0)),
    ]:
        prefilled = engines.prefill(new_prompt(100), **given)
        counted = engines.consumer.stats[MISMATCHES]
        reply = decode_as(engines, prefilled, prefilled.prompt, **asked)
        engines.assert_released(prefilled)
        assert engines.consumer.executor.first_computed[reply.id] == 0
        assert engines.consumer.stats[MISMATCHES] == counted + 1
    for given, asked in [
        (image("cat"), image("cat")),
        # As a decoder with --language-model-only is sent it.
        (image("cat"), {}),
        (embeddings(1.0), embeddings(1.0)),
        ({"cache_salt": "a"}, {"cache_salt": "b"}),
    ]:
        prefilled = engines.prefill(new_prompt(100), **given)
        reply = decode_as(engines, prefilled, prefilled.prompt, **asked)
        engines.assert_released(prefilled)
        engines.run_until(lambda: reply.finish_reason)  # noqa: B023
        assert engines.consumer.executor.first_computed[reply.id] == 99


@pytest.mark.parametrize("role", [None, "kv_both"])
def test_media_are_hashed_and_not_numbered_where_kv_moves(start, role):
    """With both of vLLM's caches off, each engine's first image has the same id."""
    renderer = Mock(config=start("1x1", role=role, enable_prefix_caching=False).config)
    renderer.model_config.multimodal_config.mm_processor_cache_gb = 0
    items = Mock(get_all_counts=lambda: {"image": 1})
    ids = BaseRenderer._process_mm_uuids(renderer, {}, items, {}, "first")
    assert ids == ({} if role else {"image": ["first-image-0"]})


@modes
def test_a_sample_that_would_compute_placeholder_tokens_fails(pair, mode):
    engines = pair("1x1", "1x1", mode=mode, d=OFF)
    prefilled = engines.prefill(new_prompt(100))
    _, second = (
        engines.consumer.add([1] * 100, *s) for s in samples(2, prefilled.params)
    )
    engines.assert_failed(second)
    assert "n set to 1" in second.error
    engines.assert_released(prefilled)


def test_another_prompts_positions_are_not_used(pair):
    engines = pair("1x1", "1x1")
    prefilled = engines.prefill(new_prompt(100))
    prefilled.params["mrope_position_delta"] = -7
    for prompt, delta in [(prefilled.prompt, -7), (new_prompt(100), None)]:
        request = engines.consumer.scheduler.requests[
            decode_as(engines, prefilled, prompt).id
        ]
        config, sampling = engines.consumer.config, request.sampling_params
        assert get_transferred_mrope_position_delta(config, sampling) == delta


@modes
@pytest.mark.parametrize("length", [96, 100])
def test_a_prompt_with_its_first_sampled_token_still_transfers(pair, mode, length):
    engines = pair("1x2", "1x2", mode=mode)
    prefilled = engines.prefill(new_prompt(length))
    longer = prefilled.prompt + prefilled.tokens
    engines.assert_transferred(decode_as(engines, prefilled, longer))
    engines.assert_released(prefilled)


def test_a_prefill_that_went_on_generating_still_transfers(pair):
    engines, prompt = pair("1x1", "1x1"), new_prompt(100)
    prefilled = engines.producer.submit(prompt, {"do_remote_decode": True}, 40)
    engines.run_until(lambda: prefilled.finish_reason)
    engines.assert_transferred(engines.decode(prefilled))
    engines.assert_released(prefilled)


@pytest.mark.parametrize("layers", ["FFFF", "MFMF"])
@pytest.mark.parametrize("history", ["exact", "edited", "cut short"])
def test_a_second_turn(pair, layers, history):
    engines = pair("1x2", "1x2", model=Model(layers), extra=TURNS)
    first = engines.decode(engines.prefill(new_prompt(100)), max_tokens=20)
    engines.assert_transferred(first, 20)
    answer = {"exact": first.tokens, "edited": first.tokens[5:], "cut short": []}
    prompt = first.prompt + answer[history] + new_prompt(40 * (history != "cut short"))
    prefilled = engines.producer.submit(prompt, first.params, 1)
    engines.run_until(lambda: prefilled.finish_reason)
    engines.run_until(lambda: engines.consumer.sent[first.id])
    computed_from = engines.producer.executor.first_computed[prefilled.id]
    if history == "exact":
        assert computed_from == 119
    # Full attention can take the first prompt by itself.
    fits = history == "exact" or (history, layers) == ("cut short", "FFFF")
    assert engines.producer.stats[MISMATCHES] == (not fits)
    engines.assert_transferred(engines.decode(prefilled))


@pytest.mark.parametrize(
    ("prefill", "decode", "ids"),
    [("1x1", "1x1", True), ("2x2", "1x3", False), ("1x3", "2x2", False)],
)
def test_legs_sent_at_once_with_different_prompts(pair, warnings, prefill, decode, ids):
    engines = pair(prefill, decode, mode="push", ids=ids)
    for length in (100, 40, 200):
        name = uuid.uuid4().hex
        reply = engines.decode_early(new_prompt(length), name)
        prefilled = engines.prefill(new_prompt(100), name)
        engines.assert_computed(reply)
        engines.assert_released(prefilled)
    causes = {key for key in +engines.consumer.stats if key.startswith("failure:")}
    assert causes == {MISMATCHES}
    assert warnings("The router must send both engines the same prompt") == 1
    engines.assert_serves(new_prompt(150, start=reply.prompt[:BLOCK_SIZE]))


@pytest.mark.parametrize("order", ["abAB", "abBA", "ABab", "ABba", "bA.aB", "A.b.aB"])
def test_two_clients_with_one_request_id(pair, order):
    """Capitals are prefill legs, and a dot is a pause."""
    engines = pair("1x2", "2x2", mode="push")
    engines.assert_serves(new_prompt(10))
    prompts, legs = {"a": new_prompt(100), "b": new_prompt(100)}, {}
    for leg in order:
        if leg == ".":
            engines.run_for_seconds(1)
        elif leg.isupper():
            params = {"do_remote_decode": True}
            legs[leg] = engines.producer.submit(prompts[leg.lower()], params, 1, "one")
        else:
            legs[leg] = engines.decode_early(prompts[leg], "one")
    for leg in "ab":
        judge = engines.assert_right if "." in order else engines.assert_transferred
        judge(legs[leg])
    engines.assert_released(legs["A"], legs["B"])


def test_a_push_whose_router_drops_the_proof_is_still_checked(pair):
    engines = pair("1x2", "1x2", mode="push")
    prefilled = engines.prefill(new_prompt(100))
    del prefilled.params["remote_proof"]
    engines.assert_computed(decode_as(engines, prefilled, new_prompt(100)))
    engines.assert_released(prefilled)


def test_a_push_whose_router_drops_the_block_ids_is_still_paired_rightly(pair):
    engines = pair("1x1", "1x1", mode="push")
    prefilled = [engines.prefill(new_prompt(100), "one") for _ in range(2)]
    for each in reversed(prefilled):
        engines.assert_transferred(engines.decode(each, remote_block_ids=None))
    engines.assert_released(*prefilled)


@pytest.mark.parametrize("proof", ["", "x", "é.é", 5, ["a"], {}])
def test_a_damaged_proof_proves_nothing(pair, proof):
    engines = pair("1x1", "1x1")
    prefilled = engines.prefill(new_prompt(100))
    engines.assert_computed(engines.decode(prefilled, remote_proof=proof))
    engines.assert_released(prefilled)


@modes
@pytest.mark.parametrize("side", ["p", "d"])
def test_with_the_check_off_placeholders_get_the_prefills_kv(pair, mode, side):
    engines = pair("1x1", "1x1", mode=mode, **{side: OFF})
    scheduler = engines.consumer.scheduler
    # The second must not hit the first one's KV in the prefix cache.
    for _ in range(2):
        prefilled = engines.prefill(new_prompt(100))
        reply = decode_as(engines, prefilled, [1] * 100)
        engines.run_until(lambda: reply.id in scheduler.finished_recving_kv_req_ids)  # noqa: B023
        assert not scheduler.requests[reply.id].prefill_stats.num_local_cached_tokens
        engines.assert_released(prefilled)
        assert engines.consumer.executor.first_computed[reply.id] == 99


@modes
def test_a_rejected_request_frees_its_prefill_and_counts_as_no_mismatch(pair, mode):
    """The front end sends a stand-in that has no prompt."""
    engines = pair("1x2", "1x2", mode=mode, model=Model("SFSF"))
    prefilled = engines.prefill(new_prompt(100))
    decode_as(engines, prefilled, [0], abort_immediately=True)
    engines.assert_released(prefilled)
    assert not engines.consumer.stats[MISMATCHES]


@modes
def test_nothing_in_the_parameters_repeats_with_the_prompt(start, mode):
    engines, prompt = Pair(*[start("1x1", mode=mode)] * 2), new_prompt(100)
    one, two = (engines.prefill(prompt).params["remote_proof"] for _ in "12")
    assert set(one.split(".")).isdisjoint(two.split("."))
