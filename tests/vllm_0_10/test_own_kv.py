"""A request uses only KV that it would have computed itself, over real NIXL."""

import time
from unittest.mock import Mock

import pytest
import torch

from testbed.v0_10.rig import (
    UNCHECKED,
    WINDOWED,
    Side,
    assert_computes,
    assert_decodes,
    assert_fails,
    assert_transfers,
    engine_config,
    model_output,
    new_prompt,
    new_scheduler,
    prefill,
    submit,
)
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.multimodal.processing import BaseMultiModalProcessor
from vllm.plugins import load_general_plugins
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.single_type_kv_cache_manager import ChunkedLocalAttentionManager
from vllm.v1.kv_cache_interface import ChunkedLocalAttentionSpec
from vllm.v1.request import RequestStatus

load_general_plugins()

NOT_HELD = "does not hold these blocks"


@pytest.fixture(scope="module", params=["1x1-1x1", "1x3:0,3,3-2x2"])
def engines(request):
    producer, consumer = request.param.split("-")
    return Side(producer, blocks=16), Side(consumer)


def assert_released(producer, consumer):
    producer.step_until(lambda: consumer.step() or not producer.used_blocks, seconds=5)


def overwrite(producer):
    producer.step_until(lambda: not producer.used_blocks)
    producer.complete(new_prompt(15 * 16 - 1))


def test_a_decode_leg_that_is_sent_twice(engines):
    (producer, consumer), prompt = engines, new_prompt(40)
    leg = prefill(producer, prompt)
    assert_decodes(consumer, prompt, *leg)
    overwrite(producer)
    assert_fails(consumer, prompt, *leg, NOT_HELD)


def test_a_decode_leg_that_comes_late(engines, monkeypatch):
    (producer, consumer), prompt = engines, new_prompt(40)
    monkeypatch.setenv("VLLM_NIXL_ABORT_REQUEST_TIMEOUT", "0")
    leg = prefill(producer, prompt)
    overwrite(producer)
    assert_fails(consumer, prompt, *leg, NOT_HELD)
    # Nothing of it has stayed in the prefix cache.
    assert_computes(consumer, prompt, "later", None)


def test_blocks_of_another_prefill(engines):
    (producer, consumer), prompts = engines, (new_prompt(40), new_prompt(40))
    (name, params), (_, other) = legs = [prefill(producer, p) for p in prompts]
    mixed = params | {"remote_block_ids": other["remote_block_ids"]}
    assert_fails(consumer, prompts[0], name, mixed, NOT_HELD)
    for prompt, leg in zip(prompts, legs):
        assert_decodes(consumer, prompt, *leg)
    assert_released(*engines)


@pytest.mark.parametrize("is_same", [True, False], ids=["retry", "another client"])
def test_a_prefill_whose_id_is_still_held(engines, is_same):
    (producer, consumer), first = engines, new_prompt(40)
    name, old = prefill(producer, first)
    second = first if is_same else new_prompt(40)
    _, new = prefill(producer, second, request_id=name)
    assert_fails(consumer, first, name, old, NOT_HELD)
    assert_decodes(consumer, second, name, new)
    assert_released(*engines)
    producer.complete(first + new_prompt(5))
    assert not producer.wrong


@pytest.mark.parametrize("change", ["first", "last but one", "shorter", "longer"])
def test_legs_with_different_prompts(engines, change):
    (producer, consumer), prompt = engines, new_prompt(40)
    told = {
        "first": [prompt[0] + 1, *prompt[1:]],
        "last but one": [*prompt[:-2], prompt[-2] + 1, prompt[-1]],
        "shorter": prompt[:20],
        "longer": prompt + new_prompt(2),
    }[change]
    assert_computes(consumer, told, *prefill(producer, prompt))
    assert_released(*engines)


def test_a_prompt_with_its_first_sampled_token(engines):
    (producer, consumer), prompt = engines, new_prompt(40)
    assert_decodes(consumer, [*prompt, 7], *prefill(producer, prompt))
    assert_released(*engines)


@pytest.mark.parametrize("ids", ["cmpl-{}-0 cmpl-{}-1", "0_chatcmpl-{} 1_chatcmpl-{}"])
def test_only_its_namesake_loads_a_prefill_with_siblings(engines, ids):
    """As with `n`, or a list that repeats a prompt. One's parameters go to both."""
    (producer, consumer), prompt = engines, new_prompt(40)
    names = ids.replace("{}", str(time.time_ns())).split()
    params = [prefill(producer, prompt, request_id=name) for name in names][-1][1]
    assert_computes(consumer, prompt, names[0], params)
    assert_decodes(consumer, prompt, names[1], params)
    assert_released(*engines)


def test_kv_with_no_proof():
    producer = Side("1x2")
    for consumer, check in (
        (Side("1x1"), assert_computes),
        (Side("1x1", **UNCHECKED), assert_decodes),
    ):
        name, params = prefill(producer, prompt := new_prompt(40))
        params.pop("remote_proof", None)
        check(consumer, prompt, name, params)
        assert_released(producer, consumer)


def with_picture(name):
    place = PlaceholderRange(offset=2, length=8)
    return [MultiModalFeatureSpec(None, "image", name, place)] if name else None


def test_media(engines, monkeypatch):
    """The rig has no encoder, so its engines find the picture already encoded."""
    (producer, consumer), prompt = engines, new_prompt(40)
    for side in engines:
        monkeypatch.setattr(
            side.scheduler,
            "_try_schedule_encoder_inputs",
            lambda _, __, count, budget: ([], count, budget),
        )
    for told in "dog", None, "cat":
        name, params = prefill(producer, prompt, mm_features=with_picture("cat"))
        reply = consumer.complete(
            prompt, params, 1, name, mm_features=with_picture(told)
        )
        assert ("the same media" in str(reply.stop_reason)) == (told != "cat")
    assert consumer.computed[name] == 1
    assert_released(*engines)


def test_a_prefill_that_has_generated_past_its_window():
    producer, consumer = Side("1x1", **WINDOWED), Side("1x1", **WINDOWED)
    prompt = new_prompt(100)
    assert_computes(consumer, prompt, *prefill(producer, prompt, max_tokens=40))
    assert_transfers(producer, consumer)


def test_a_shorter_prefix_with_chunked_attention():
    producer, consumer = Side("1x1", chunked=True), Side("1x1", chunked=True)
    long = new_prompt(200)
    assert_decodes(consumer, long, *prefill(producer, long))
    consumer.complete(long[:48] + new_prompt(5))
    assert not consumer.wrong, "wrong tokens"


def test_a_chunk_that_is_no_multiple_of_the_block_size():
    """Nothing is cached, so the second chunk's first block has tokens of the first."""
    spec = ChunkedLocalAttentionSpec(16, 1, 1, torch.half, False, 40)
    (hit,) = ChunkedLocalAttentionManager.find_longest_cache_hit(
        [bytes([i]) for i in range(3)], 50, [0], BlockPool(8, True), spec, False
    )
    assert not hit


def test_a_stale_leg_does_not_release_the_retrys_prefill(engines):
    (producer, consumer), prompt = engines, new_prompt(40)
    name, old = prefill(producer, prompt)
    _, new = prefill(producer, prompt, request_id=name)
    late = Side("1x1")
    assert_computes(late, new_prompt(40), name, old)
    until = time.monotonic() + 1
    late.step_until(lambda: producer.step() or time.monotonic() > until)
    assert_decodes(consumer, prompt, name, new)
    assert_released(*engines)


def test_a_retry_is_judged_afresh(engines):
    (producer, consumer), prompt = engines, new_prompt(40)
    name, params = prefill(producer, prompt)
    consumer.submit(prompt, params, 1, name)
    consumer.scheduler.connector.get_num_new_matched_tokens(
        consumer.scheduler.requests[name], 0
    )
    consumer.scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)
    assert_computes(consumer, new_prompt(40), name, params)
    assert_released(*engines)


@pytest.mark.parametrize("how", ["1x2", "async"])
def test_a_retry_gets_no_token_of_its_aborted_namesake(how):
    is_async = how == "async"
    config = engine_config("1x1" if is_async else how, async_scheduling=is_async)
    scheduler = new_scheduler(config, 32)
    name = submit(scheduler, new_prompt(40))
    in_flight = scheduler.schedule()
    scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)
    submit(scheduler, new_prompt(40), request_id=name)
    scheduler.schedule()
    scheduler.update_from_output(in_flight, model_output({name: True}))
    assert not scheduler.requests[name].num_output_tokens


def test_a_host_buffer_under_multi_connector_is_refused():
    child = {"kv_connector": "NixlConnector", "kv_role": "kv_both"}
    config = engine_config("1x1")
    config.kv_transfer_config.kv_connector = "MultiConnector"
    config.kv_transfer_config.kv_connector_extra_config = {
        "connectors": [child | {"kv_buffer_device": "cpu"}]
    }
    with pytest.raises(ValueError, match="use it by itself"):
        new_scheduler(config, 32)


def test_a_picture_is_not_named_by_the_models_path():
    def name(path):
        processor = Mock(info=Mock(model_id=path))
        items = {"image": [torch.ones(2)]}
        return BaseMultiModalProcessor._hash_mm_items(processor, items, {}, {})

    assert name("/a") == name("/b")


def test_a_host_buffer_gets_every_chunk():
    options = {"max_num_batched_tokens": 64, "max_num_seqs": 8}
    config = engine_config("1x1", transfer={"kv_buffer_device": "cpu"}, **options)
    scheduler = new_scheduler(config, 32)
    fields = "remote_block_ids", "remote_engine_id", "remote_host", "remote_port"
    params = dict.fromkeys(fields) | {"do_remote_decode": True}
    name = submit(scheduler, new_prompt(150), params)
    for _ in range(3):
        saved = scheduler.schedule().kv_connector_metadata.reqs_to_save
        (held,) = scheduler.kv_cache_manager.get_block_ids(name)
        assert name in saved and saved[name].local_block_ids == held


def identity_of(weights_id=None, **arguments):
    from vllm.distributed.kv_transfer.model_identity import ModelIdentity

    return ModelIdentity(engine_config("1x1", **arguments), weights_id)


def test_what_names_a_model():
    own = identity_of().digest
    assert identity_of(max_model_len=512, block_size=32).digest == own
    assert identity_of(hf_overrides={"rope_theta": 5.0}).digest != own
    assert identity_of("new").digest not in (own, identity_of("old").digest)
    scaled = {"calculate_kv_scales": True}
    assert identity_of(**scaled).digest != identity_of(**scaled).digest


def test_weights_that_cannot_be_read_need_a_name():
    from vllm.distributed.kv_transfer.model_identity import ModelIdentity

    config = engine_config("1x1")
    config.model_config.model_weights = "s3://bucket/model"
    with pytest.raises(ValueError, match="weights_id"):
        ModelIdentity(config, None)


def test_weights_that_change_in_memory():
    identity, model = identity_of(), torch.nn.Linear(8, 8)
    worker = Mock(vllm_config=engine_config("1x1"), get_model=lambda: model)
    identity.bind(lambda call: [call(worker)])
    before = identity.digest
    identity.check_weights()
    assert identity.digest == before
    model.weight.data += 1
    identity.check_weights()
    assert identity.digest != before


def test_adapters_count_by_their_files(tmp_path):
    def name(identity, folder, content=None):
        if content:
            (tmp_path / folder).mkdir(exist_ok=True)
            (tmp_path / folder / "adapter_model.bin").write_bytes(content)
        return identity.adapter(LoRARequest("sql", 1, str(tmp_path / folder)))

    identity = identity_of()
    first = name(identity, "a", b"old")
    assert name(identity_of(), "b", b"old") == first != name(identity_of(), "c", b"new")
    time.sleep(0.02)
    # A worker may now have either.
    assert name(identity, "a", b"new") not in (first, name(identity_of(), "c"))
