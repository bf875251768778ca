"""A decoder that lacks a prompt's media never computes from the placeholders."""

import pytest
import torch

from testbed.sim.engine import run_until, samples
from testbed.sim.model import Model, answer
from testbed.sim.pair import Pair, new_prompt
from vllm.multimodal.inputs import (
    MultiModalBatchedField,
    MultiModalFeatureSpec,
    MultiModalFieldElem,
    MultiModalKwargsItem,
    PlaceholderRange,
)
from vllm.outputs import RequestError

PLACEHOLDER, AT, LENGTH = 1005, 3, 40
modes = pytest.mark.parametrize("mode", ["pull", "push"])
policies = pytest.mark.parametrize("policy", ["fail", "recompute"])


class Pictures(Pair):
    """The simulated KV depends on tokens alone, so a picture stands for some."""

    def __init__(self, producer, consumer):
        super().__init__(producer, consumer, ids=True)
        self.pixels = {}
        for engine in producer, consumer:
            engine.executor._advance = self._seeing(engine, engine.executor._advance)

    def _seeing(self, engine, advance):
        def seeing(step, req_id, computed):
            sequence = engine.executor._sequences[req_id]
            name = req_id.rpartition("-")[0].rpartition("_")[2]
            if name in self.pixels:
                sequence.tokens[AT : AT + LENGTH] = self.pixels[name]
                sequence.corrupt |= engine is self.consumer and computed < AT + LENGTH
            return advance(step, req_id, computed)

        return seeing

    def picture(self, name):
        self.pixels[name] = new_prompt(LENGTH)
        return media(name)

    def assert_sees(self, reply, name, count=4):
        self.finish(reply)
        assert not reply.error, reply.error
        truth = [*reply.prompt[:AT], *self.pixels[name], *reply.prompt[AT + LENGTH :]]
        assert reply.tokens == answer(truth, count), "wrong tokens"

    def assert_explained(self, reply, cure):
        self.assert_failed(reply)
        assert cure in reply.error


def media(name, embeds=None):
    place, data = PlaceholderRange(AT, LENGTH), None
    if embeds is not None:
        field = MultiModalFieldElem(embeds, MultiModalBatchedField())
        data = MultiModalKwargsItem({"image_embeds": field})
    return {"mm_features": [MultiModalFeatureSpec(data, "image", name, place)]}


def question(length=100):
    prompt = new_prompt(length)
    prompt[AT : AT + LENGTH] = [PLACEHOLDER] * LENGTH
    return prompt


@pytest.fixture(params=["named", "unnamed"])
def pictures(start, request):
    """The model's configuration names its placeholder token, or does not."""
    named = {"image_token_id": PLACEHOLDER} if request.param == "named" else {}

    def pictures(p=None, d=None, **both):
        both |= {"model": Model("FF"), "hf_overrides": named}
        engines = Pictures(*(start("1x1", **both | (own or {})) for own in (p, d)))
        engines.knows_placeholders = bool(named)
        return engines

    return pictures


def test_the_scheduler_computes_no_token_that_must_be_loaded(start):
    engine = start("1x1", role=None)
    reply = engine.submit(new_prompt(100))
    engine.scheduler.requests[reply.id].must_load = 50, RequestError("a", "the cure")
    run_until(lambda: reply.finish_reason, engine)
    assert (reply.error, reply.tokens) == ("the cure", []), "no error"


@modes
def test_the_same_question_about_two_pictures(pictures, mode):
    engines, prompt = pictures(mode=mode), question()
    for name in "cat", "dog":
        prefilled = engines.prefill(prompt, name, **engines.picture(name))
        engines.assert_sees(engines.decode(prefilled), name)
        engines.assert_released(prefilled)
    # Nor does a request without a picture get one's KV.
    engines.assert_computed(engines.consumer.submit(prompt))


@modes
@pytest.mark.parametrize("caches", [False, True])
def test_a_preemption(pictures, mode, caches):
    engines = pictures(
        mode=mode,
        d={"blocks": 11, "enable_prefix_caching": caches, "max_model_len": 256},
    )
    legs = {n: engines.prefill(question(120), n, **engines.picture(n)) for n in "ab"}
    first, second = (engines.decode(leg, max_tokens=100) for leg in legs.values())
    engines.assert_sees(first, "a", 100)
    engines.finish(second)
    if second.error:
        assert "Retry both legs" in second.error and 0 not in second.tokens
    else:
        assert caches
        engines.assert_sees(second, "b", 100)
    engines.assert_drained()


@modes
@policies
def test_a_second_sample(pictures, mode, policy):
    engines = pictures(mode=mode, policy=policy)
    prefilled = engines.prefill(question(), "cat", **engines.picture("cat"))
    first, second = (
        engines.consumer.add(prefilled.prompt, *each)
        for each in samples(2, prefilled.params, name="cat")
    )
    engines.assert_explained(second, "n set to 1")
    engines.assert_sees(first, "cat")
    engines.assert_released(prefilled)


@modes
def test_a_failed_load(pictures, mode):
    engines = pictures(mode=mode, policy="recompute")
    prefilled = engines.prefill(question(), "cat", **engines.picture("cat"))
    (engines.consumer if mode == "pull" else engines.producer).break_nixl(0)
    engines.assert_explained(engines.decode(prefilled), "Retry both legs")


@modes
def test_another_model(pictures, mode):
    engines = pictures(mode=mode, d={"load_format": "dummy"})
    prefilled = engines.prefill(question(), "cat", **engines.picture("cat"))
    engines.assert_explained(engines.decode(prefilled), "missing_input")
    engines.assert_released(prefilled)


@pytest.mark.parametrize("pictures", ["named"], indirect=True)
def test_no_proof(pictures):
    engines = pictures()
    prefilled = engines.prefill(question(), "cat", **engines.picture("cat"))
    engines.assert_explained(
        engines.decode(prefilled, remote_proof=None), "missing_input"
    )
    engines.assert_released(prefilled)


@modes
@pytest.mark.parametrize("is_trusted", [False, True])
def test_a_dummy_picture(pictures, mode, is_trusted):
    """Dynamo gives one to the decoder of Qwen's vision models."""
    engines = pictures(mode=mode, d={"extra": {"check_input": not is_trusted}})
    prompt = question()
    for name in "cat", "dog":
        prefilled = engines.prefill(prompt, name, **engines.picture(name))
        reply = engines.consumer.submit(
            prompt, prefilled.params, 4, name, **media("dummy")
        )
        if is_trusted:
            engines.assert_sees(reply, name)
        else:
            engines.assert_explained(reply, "set check_input to false")
        engines.assert_released(prefilled)


@modes
def test_a_prompt_that_ends_in_a_picture(pictures, mode):
    """The decoder would compute the last token."""
    engines = pictures(mode=mode)
    prefilled = engines.prefill(question(AT + LENGTH), "cat", **engines.picture("cat"))
    engines.assert_explained(engines.decode(prefilled), "ends in text")
    engines.assert_released(prefilled)


@policies
@pytest.mark.parametrize("decoder_has", ["nothing", "a dummy"])
def test_legs_that_are_sent_at_once(pictures, policy, decoder_has):
    engines, prompt = pictures(mode="push", policy=policy), question()
    for name in "cat", "dog":
        own = media("dummy") if decoder_has == "a dummy" else {}
        reply = early(engines, prompt, name, **own)
        prefilled = engines.prefill(prompt, name, **engines.picture(name))
        if engines.knows_placeholders and not own:
            engines.assert_sees(reply, name)
        else:
            engines.assert_explained(reply, "Send both engines the same media")
        engines.assert_released(prefilled)


@pytest.mark.matrix
def test_a_producer_that_is_full(pictures):
    engines = pictures(mode="push", p={"blocks": 6, "max_model_len": 160})
    engines.prefill(new_prompt(128))
    prompt, params = question(), {"do_remote_decode": True, "transfer_id": "cat"}
    engines.producer.submit(prompt, params, 1, "cat", **engines.picture("cat"))
    engines.assert_explained(engines.decode_early(prompt, "cat"), "missing_input")


@modes
def test_positions_that_the_router_has_dropped(pictures, mode):
    """Without the media, M-RoPE's positions come from the prefill's reply."""
    engines, params = pictures(mode=mode), {"do_remote_decode": True}
    for name, changes in ("cat", {}), ("dog", {"mrope_position_delta": None}):
        own = params | {"transfer_id": name}
        prefilled = engines.producer.submit(
            question(), own, 1, name, **engines.picture(name)
        )
        engines.producer.scheduler.requests[prefilled.id].mrope_position_delta = -30
        engines.finish(prefilled)
        reply = engines.decode(prefilled, **changes)
        if changes:
            engines.assert_explained(reply, "the prefill's whole reply")
        else:
            engines.assert_sees(reply, name)


@pytest.mark.parametrize("is_dummy", [False, True])
def test_embeddings_of_one_value_are_a_dummy_even_with_no_proof(pair, is_dummy):
    engines = pair("1x1", "1x1")
    own = media("x", torch.full((LENGTH, 8), 3.0) if is_dummy else torch.eye(LENGTH))
    prefilled = engines.prefill(question(), **media("cat"))
    params = prefilled.params | {"remote_proof": None}
    reply = engines.consumer.submit(prefilled.prompt, params, **own)
    (engines.assert_failed if is_dummy else engines.assert_computed)(reply)
    engines.assert_released(prefilled)


def early(engines, prompt, name, **own):
    params = {"do_remote_prefill": True, "remote_request_id": name, "transfer_id": name}
    params |= engines.producer.address
    return engines.consumer.submit(prompt, params, 4, name, **own)


def test_a_trusted_dummy_in_legs_that_are_sent_at_once(pictures):
    engines = pictures(mode="push", d={"extra": {"check_input": False}})
    prompt = question()
    for name in "cat", "dog":
        reply = early(engines, prompt, name, **media("dummy"))
        prefilled = engines.prefill(prompt, name, **engines.picture(name))
        engines.assert_sees(reply, name)
        engines.assert_released(prefilled)


@pytest.mark.parametrize("how", ["pull", "push", "at once"])
@pytest.mark.parametrize("differs", ["weights", "media settings"])
def test_the_same_picture_under_another_model(pair, how, differs):
    """The decoder has the picture, so it computes the prompt."""
    other = {"load_format": "dummy"} if differs == "weights" else {}
    mode = "pull" if how == "pull" else "push"
    engines, prompt = pair("1x1", "1x1", mode=mode, d=other, ids=True), question()
    if differs == "media settings":
        proofs = engines.consumer.scheduler.connector.connector_scheduler.proofs
        proofs.identity.facts.media["mm_encoder_attn_dtype"] = "fp8"
        engines.assert_serves(new_prompt(100))
    reply = how == "at once" and early(engines, prompt, "cat", **media("cat"))
    prefilled = engines.prefill(prompt, "cat", **media("cat"))
    engines.assert_computed(
        reply or engines.consumer.submit(prompt, prefilled.params, **media("cat"))
    )
    engines.assert_released(prefilled)
