"""KV moves only between engines with the same weights and settings.

The simulated KV depends on neither, so these tests look at what was loaded.
"""

import dataclasses
import functools
import json
import typing
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from testbed.sim.engine import run_until
from testbed.sim.model import BLOCK_SIZE
from testbed.sim.pair import Pair, new_prompt
from tests.connector.store.checkpoints import MODEL, Checkpoint, weights
from vllm.config import VllmConfig

modes = pytest.mark.parametrize("mode", ["pull", "push"])
ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 5.0}}
JUDGED = Path(__file__).with_name("judged_fields.txt")


@pytest.fixture
def serving(start, tmp_path):
    """Starts an engine on a folder, after writing a version of the weights there."""

    def serving(version=None, folder="model", layout="1x1", **options):
        model = Checkpoint(weights(tmp_path / folder, version))
        return start(layout, model, **options)

    return serving


def assert_declined(engines, prefilled=None):
    prefilled = prefilled or engines.prefill(new_prompt(100))
    counted = engines.consumer.stats["failure:model_mismatch"]
    engines.assert_right(reply := engines.decode(prefilled))
    loaded = engines.consumer.executor.first_computed[reply.id]
    assert not loaded, "it loaded the KV of another model"
    assert engines.consumer.stats["failure:model_mismatch"] == counted + 1
    engines.assert_released(prefilled)


def config_classes(cls):
    yield cls
    for field in dataclasses.fields(cls):
        for each in field.type, *typing.get_args(field.type):
            # A draft has configurations of its own, of the target's classes.
            is_config = isinstance(each, type) and dataclasses.is_dataclass(each)
            if is_config and cls.__name__ != "SpeculativeConfig":
                yield from config_classes(each)


def test_every_field_of_the_configuration_is_judged():
    """If this fails, decide whether the field can change KV. If it cannot, add it to
    `HARMLESS`, unless its whole section is there. Then list it in the file."""
    from vllm.distributed.kv_transfer.identity.config_facts import HARMLESS

    fields = {
        f"{cls.__name__}.{field.name}"
        for cls in config_classes(VllmConfig)
        for field in dataclasses.fields(cls)
    }
    listed = {f"{cls}.{name}" for cls, names in HARMLESS.items() for name in names}
    lines = [line.split() for line in JUDGED.read_text().splitlines() if line[0] != "#"]
    others = {f"{cls}.{name}" for cls, *names in lines for name in names}
    assert fields == listed | others and not listed & others


def test_a_field_that_nobody_has_judged_counts(serving, monkeypatch):
    from vllm.distributed.kv_transfer.identity.config_facts import HARMLESS

    monkeypatch.setitem(HARMLESS, "ModelConfig", HARMLESS["ModelConfig"] - {"seed"})
    assert_declined(Pair(serving(), serving(seed=3)))


@modes
def test_other_weights_under_one_path(serving, mode):
    assert_declined(Pair(serving(mode=mode), serving(7, mode=mode)))


@modes
@pytest.mark.parametrize(
    "other",
    [
        {"hf_overrides": ROPE},
        {"load_format": "dummy"},
        {"additional_config": {"of_a_plugin": 1}},
        {"env": {"VLLM_MOE_ROUTING_SIMULATION_STRATEGY": "uniform_random"}},
    ],
    ids=lambda other: next(iter(other)),
)
def test_another_setting(serving, vllm_log, mode, other):
    assert_declined(Pair(serving(mode=mode), serving(mode=mode, **other)))
    logged = [r.message for r in vllm_log.records if "identity for KV:" in r.message]
    assert len(set(logged[0].split()) ^ set(logged[1].split())) in (1, 2)


@modes
def test_one_model_under_two_paths(serving, mode):
    engines = Pair(serving(mode=mode), serving(folder="copy", mode=mode))
    engines.assert_serves(new_prompt(100))


@modes
def test_what_does_not_change_kv(serving, mode):
    harmless = {
        "additional_config": {"gdn_prefill_backend": "triton"},
        "block_size": 48,
        "blocks": 40,
        "max_model_len": 300,
        "max_num_seqs": 3,
        "model_impl": "vllm",
        "seed": 3,
        "served_model_name": "other",
    }
    decoder = serving(folder="copy", layout="2x2", mode=mode, **harmless)
    Pair(serving(mode=mode), decoder).assert_serves(new_prompt(100))


def test_the_length_counts_only_where_it_changes_the_rope(serving):
    factors = {"short_factor": [1.0] * 32, "long_factor": [2.0] * 32}
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 256}
    overrides = {"rope_parameters": rope | factors | {"rope_theta": 1e4, "factor": 8}}
    with_length = functools.partial(serving, hf_overrides=overrides)
    producer = with_length(max_model_len=512)
    Pair(producer, with_length(max_model_len=400)).assert_serves(new_prompt(100))
    assert_declined(Pair(producer, with_length(max_model_len=256)))


def test_legs_that_are_sent_at_once(serving):
    engines = Pair(serving(mode="push"), serving(7, mode="push"))
    reply = engines.decode_early(prompt := new_prompt(100), "x")
    prefilled = engines.prefill(prompt, "x")
    engines.assert_computed(reply)
    engines.assert_released(prefilled)


@modes
def test_the_model_is_checked_though_the_input_is_not(serving, mode):
    off = {"mode": mode, "extra": {"check_input": False}}
    assert_declined(Pair(serving(**off), serving(7, **off)))


def test_files_that_change_during_start_up(serving, tmp_path, vllm_log):
    """Which of the two it has loaded is not known."""
    swapped = serving(prepare=lambda _: weights(tmp_path / "model", changed=7))
    assert "changed while they were loaded" in vllm_log.text
    for version in None, 7:
        assert_declined(Pair(swapped, serving(version)))


def test_weights_that_cannot_be_read_need_a_name(serving):
    with pytest.raises(ValueError, match='Add "weights_id"'):
        serving(load_format="tensorizer")
    one, same, other = (
        serving(load_format="tensorizer", weights_id=name) for name in "aab"
    )
    Pair(one, same).assert_serves(new_prompt(100))
    assert_declined(Pair(one, other))


def reload(engine, folder, version):
    path = str(weights(folder, version))
    engine.core.collective_rpc("reload_weights", kwargs={"weights_path": path})


@modes
@pytest.mark.parametrize("when", ["before its leg", "while its leg waits"])
def test_a_reload_between_the_legs(serving, tmp_path, mode, when):
    engines = Pair(serving(mode=mode), serving(mode=mode, layout="1x2"))
    prefilled = engines.prefill(new_prompt(100))
    reply = when == "while its leg waits" and engines.decode(prefilled)
    reload(engines.consumer, tmp_path / "new", 7)
    engines.assert_computed(reply or engines.decode(prefilled))
    engines.assert_released(prefilled)

    # Its weights are now those of an engine that has started from the new files.
    Pair(serving(7, mode=mode), engines.consumer).assert_serves(new_prompt(100))
    reload(engines.producer, tmp_path / "new", 7)
    engines.assert_serves(new_prompt(100))


@modes
def test_a_producer_offers_no_kv_of_its_old_weights(serving, tmp_path, mode):
    """Nobody has reset its prefix cache, and one prefill is half done."""
    producer = serving(mode=mode, max_num_batched_tokens=BLOCK_SIZE)
    engines = Pair(producer, serving(7, "new", mode=mode))
    warm = producer.submit(new_prompt(100))
    run_until(lambda: warm.finish_reason, producer)
    mixed = producer.submit(new_prompt(100), {"do_remote_decode": True}, 1)
    producer.step()
    reload(producer, tmp_path / "new", 7)
    run_until(lambda: mixed.finish_reason, producer)
    assert_declined(engines, mixed)
    for earlier in warm, mixed:
        prefilled = engines.prefill(earlier.prompt)
        assert producer.executor.first_computed[prefilled.id] == 0
        assert engines.consumer.scheduler.reset_prefix_cache()
        engines.assert_transferred(engines.decode(prefilled))
        engines.assert_released(prefilled)


@modes
def test_engines_that_have_taken_the_same_update(serving, mode):
    engines = Pair(serving(mode=mode), serving(mode=mode, layout="2x2"))
    both = engines.producer.core, engines.consumer.core

    def update(core, version=None):
        core.collective_rpc("update_weights", args=(1,))
        if version:
            core.set_weight_version(version)

    # A label alone changes nothing.
    both[1].set_weight_version("start")
    engines.assert_serves(new_prompt(100))
    for core in both:
        update(core)
    assert_declined(engines)
    for core in both:
        core.set_weight_version("1")
    engines.assert_serves(new_prompt(100))

    update(both[0], "1")
    assert_declined(engines)
    both[0].set_weight_version("2")
    assert_declined(engines)
    update(both[1], "2")
    engines.assert_serves(new_prompt(100))


@pytest.mark.parametrize("how", ["a call", "a reset", "too few bytes for a sample"])
def test_other_ways_to_change_weights(serving, how):
    engines = Pair(serving(), serving())
    core, (worker,) = engines.consumer.core, engines.consumer.workers
    core.collective_rpc(lambda _: None)
    core.reset_prefix_cache()
    engines.assert_serves(new_prompt(100))
    if how == "a call":
        core.collective_rpc(lambda each: each.update_weights(1))
    elif how == "a reset":
        worker.update_weights(1)
        core.reset_prefix_cache()
    else:
        core.collective_rpc("update_weights", args=(0,))
    assert_declined(engines)


def test_a_checkpoint_that_replaces_only_some_tensors(serving, tmp_path):
    from safetensors.torch import save_file

    engines = Pair(serving(), serving(7))
    (part := tmp_path / "part").mkdir()
    save_file({"0": torch.ones(3)}, part / "model.safetensors")
    for engine in engines.producer, engines.consumer:
        engine.core.collective_rpc("reload_weights", args=(None, str(part)))
    assert_declined(engines)


def test_a_trainers_files_do_not_count(serving, tmp_path):
    (weights(tmp_path / "trained") / "optimizer.pt").write_bytes(b"state")
    Pair(serving(), serving(folder="trained")).assert_serves(new_prompt(100))


def test_an_update_of_the_draft_alone(serving):
    engines = Pair(serving(), serving())
    core, (worker,) = engines.consumer.core, engines.consumer.workers
    worker.start_draft_weight_update = worker.finish_weight_update = lambda: None
    core.collective_rpc("start_draft_weight_update")
    core.collective_rpc("update_weights", args=(0,))
    core.collective_rpc("finish_weight_update")
    engines.assert_serves(new_prompt(100))
    core.collective_rpc("update_weights", args=(0,))
    assert_declined(engines)


@pytest.mark.parametrize("is_sample_whole", [False, True])
def test_a_reload_from_a_place_that_has_no_name(serving, is_sample_whole):
    """Only the sample of the memory can then show that nothing has changed."""
    offloaded = {} if is_sample_whole else {"offload_group_size": 2}
    engines = Pair(serving(), serving(**offloaded))
    engines.assert_serves(new_prompt(100))
    engines.consumer.workers[0].reload_weights = lambda *_: None
    engines.consumer.core.collective_rpc("reload_weights", args=(None, "s3://a/b"))
    if is_sample_whole:
        engines.assert_serves(new_prompt(100))
    else:
        assert_declined(engines)


def test_a_reload_from_the_models_own_path(serving, tmp_path):
    old, engine = serving(folder="old"), serving()
    weights(tmp_path / "model", changed=7)
    engine.core.collective_rpc("reload_weights")
    assert_declined(Pair(old, engine))
    Pair(serving(7, "new"), engine).assert_serves(new_prompt(100))


def test_an_update_of_weights_whose_memory_cannot_be_sampled(serving):
    def hide(worker):
        worker.get_model = Mock(side_effect=NotImplementedError)

    engines = Pair(serving(), serving(prepare=hide))
    engines.assert_serves(new_prompt(100))
    engines.consumer.core.collective_rpc("update_weights", args=(1,))
    assert_declined(engines)


def test_files_that_an_index_lists_in_another_folder(serving, tmp_path):
    def with_shard(version, folder):
        weights(tmp_path / folder / "shards", version)
        index = {"weight_map": {"0": "shards/model.safetensors"}}
        Path(tmp_path, folder, "model.safetensors.index.json").write_text(
            json.dumps(index)
        )
        return serving(folder=folder)

    producer = with_shard(None, "a")
    Pair(producer, with_shard(None, "b")).assert_serves(new_prompt(100))
    assert_declined(Pair(producer, with_shard(7, "c")))


def test_a_model_on_the_hub_counts_by_its_commit(start):
    def from_the_hub(revision):
        model = Checkpoint(MODEL.folder)

        def adjust(config):
            config.model_config.model = "org/name"
            config.model_config.revision = revision

        model.adjust = adjust
        return start("1x1", model)

    one, same, other = (from_the_hub(40 * digit) for digit in "112")
    Pair(one, same).assert_serves(new_prompt(100))
    assert_declined(Pair(one, other))
    with pytest.raises(ValueError, match='known commit on the Hub. Add "weights_id"'):
        from_the_hub("main")


def test_llama_4s_temperature_tuning_follows_the_length(serving):
    overrides = {"attn_temperature_tuning": True, "max_position_embeddings": 1 << 16}
    tuned = functools.partial(serving, hf_overrides=overrides, blocks=1100)
    producer = tuned(max_model_len=32768)
    Pair(producer, tuned(max_model_len=512)).assert_serves(new_prompt(100))
    assert_declined(Pair(producer, tuned(max_model_len=32769)))
