"""Never a false hit."""

import shutil
from unittest.mock import DEFAULT, patch

import pytest
import torch
from huggingface_hub import ResolvedRevision

from testbed.sim.engine import run_until
from testbed.sim.model import WRONG_TOKEN, Model
from testbed.sim.pair import new_prompt
from testbed.sim.store import CHUNK
from testbed.store import objects as store
from tests.connector.store.checkpoints import MODEL, Checkpoint, weights
from vllm.config import MultiModalConfig, WeightTransferConfig
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange

LENGTH, WHOLE = 2 * CHUNK + 1, 2 * CHUNK
LORA = {"enable_lora": True, "max_loras": 4}


@pytest.mark.parametrize(
    "other",
    [
        {"dtype": "float16"},
        {"kv_cache_dtype": "fp8"},
        {"revision": "v2"},
        {
            "hf_overrides": {
                "rope_parameters": {"rope_type": "default", "rope_theta": 5.0}
            }
        },
        {"load_format": "dummy"},
        {"L2_CACHE_NAMESPACE": "other"},
        {"BLOCK_SIZE": 2 * CHUNK},
    ],
    ids=lambda other: next(iter(other)),
)
def test_another_engine_misses(start, other):
    """The simulated KV is the same in all of these, so only the key tells."""
    prompt = new_prompt(LENGTH)
    start("1x1", MODEL).serve(prompt)
    engine = start("1x1", MODEL, **other)
    assert engine.serve(prompt) == 0
    assert not engine.count("errors")


def test_weights_count_and_their_path_does_not(start, tmp_path):
    def hit(folder):
        return start("1x1", Checkpoint(folder=folder)).serve(prompt)

    prompt = new_prompt(LENGTH)
    assert hit(weights(tmp_path / "a")) == 0
    assert hit(weights(tmp_path / "b")) == WHOLE
    for tensor in (100, 101, 102):
        assert hit(weights(tmp_path / "a", changed=tensor)) == 0


def test_files_that_change_during_start_up(start, tmp_path):
    def hit(version, **options):
        model = Checkpoint(folder=weights(tmp_path / "model", version))
        return start("1x1", model, **options).serve(prompt)

    prompt = new_prompt(LENGTH)
    assert hit(None, prepare=lambda _: weights(tmp_path / "model", changed=7)) == 0
    assert [hit(7), hit(None)] == [0, 0]


def test_an_engine_that_has_reloaded_shares_under_its_new_weights(start, tmp_path):
    """Its prefix cache still had the prompt."""
    old, new = weights(tmp_path / "old"), weights(tmp_path / "new", changed=7)
    engine = start("1x1", Checkpoint(old), enable_prefix_caching=True)
    engine.serve(prompt := new_prompt(LENGTH))
    engine.core.collective_rpc("reload_weights", args=(None, str(new)))
    assert engine.serve(prompt) == 0
    assert start("1x2", Checkpoint(new)).serve(prompt) == WHOLE


def test_a_branch_that_has_moved_misses(start):
    def hit(commit):
        model = Checkpoint(MODEL.folder)
        revision = ResolvedRevision(commit, "main")
        model.adjust = lambda config: setattr(config.model_config, "revision", revision)
        return start("1x1", model).serve(prompt)

    prompt = new_prompt(LENGTH)
    assert [hit("a" * 40), hit("b" * 40), hit("a" * 40)] == [0, 0, WHOLE]


def test_a_layer_with_more_heads_than_the_configuration_names(start):
    def with_four_heads(worker):
        block, attention = torch.nn.Module(), torch.nn.Module()
        attention.get_attn_backend = None
        block.total_num_kv_heads, block.attention = 4, attention
        worker.weights = block

    start("2x1", MODEL, prepare=with_four_heads)
    with pytest.raises(ValueError, match="tensor parallel size of at most 2"):
        start("4x1", MODEL, prepare=with_four_heads)


def image(identifier):
    place = PlaceholderRange(offset=3, length=20)
    return [MultiModalFeatureSpec(None, "image", identifier, place)]


def test_salts_images_and_adapters(start, tmp_path):
    prompt, adapter = new_prompt(LENGTH), weights(tmp_path / "adapter")
    requests = [
        {},
        {"cache_salt": "a"},
        {"cache_salt": "b"},
        {"mm_features": image("cat")},
        {"mm_features": image("dog")},
        {"lora_request": LoRARequest("sql", 1, str(adapter))},
        {"lora_request": LoRARequest("chat", 2, str(adapter))},
    ]
    writer, reader = (start(each, MODEL, **LORA) for each in ("1x1", "2x2"))
    assert {writer.serve(prompt, **fields) for fields in requests} == {0}
    assert {reader.serve(prompt, **fields) for fields in requests} == {WHOLE}

    weights(adapter, changed=7)
    assert start("1x1", MODEL, **LORA).serve(prompt, **requests[-1]) == 0


def test_an_adapter_that_is_replaced(start, tmp_path):
    def hits(lora):
        return [engine.serve(prompt, lora_request=lora) for _ in range(2)]

    engine, prompt = start("1x1", MODEL, **LORA), new_prompt(LENGTH)
    lora = LoRARequest("sql", 1, str(weights(tmp_path / "adapter")))
    engine.core.add_lora(lora)
    assert hits(lora) == [0, WHOLE]
    weights(tmp_path / "adapter", changed=7)
    engine.core.add_lora(LoRARequest("sql", 1, lora.lora_path, load_inplace=True))
    assert hits(lora) == [0, WHOLE]
    assert hits(LoRARequest("remote", 2, "someone/adapter")) == [0, 0]


def test_an_engine_that_takes_weight_updates_shares_until_the_first(start):
    """Another training run may give other weights the same version."""
    engines = [
        start("1x1", MODEL, weight_transfer_config=WeightTransferConfig()) for _ in "ab"
    ]
    prompt = new_prompt(LENGTH)
    assert [engine.serve(prompt) for engine in engines] == [0, WHOLE]
    for engine in engines:
        engine.core.collective_rpc("update_weights", args=(1,))
        engine.core.set_weight_version("1")
    assert [engine.serve(prompt) for engine in engines] == [0, 0]


def test_images_that_are_numbered_and_not_hashed_are_not_stored(start, folder):
    """With both of vLLM's caches off, each engine's first image has the same id."""

    def no_processor_cache(worker):
        config = MultiModalConfig(mm_processor_cache_gb=0)
        worker.vllm_config.model_config.multimodal_config = config

    engine, prompt = start("1x1", MODEL, prepare=no_processor_cache), new_prompt(LENGTH)
    first = image("renderer0-mm-1-image-0")
    assert [engine.serve(prompt, mm_features=first) for _ in range(2)] == [0, 0]
    assert not store.files(folder)
    assert [engine.serve(prompt) for _ in range(2)] == [0, WHOLE]


def change_weights(engine, by):
    with torch.no_grad():
        engine.workers[-1].weights[0][150].add_(by)


@pytest.mark.parametrize("l1", [0, 1])
@pytest.mark.parametrize("when", ["before", "after"])
def test_new_weights_share_nothing_with_the_old(start, l1, when, vllm_log):
    """They may be put in before the reset, or after it."""
    engine, prompt = start("1x2", MODEL, L1_CACHE_ENABLED=l1), new_prompt(LENGTH)
    engine.serve(prompt)
    reply = engine.submit(new_prompt(LENGTH), max_tokens=1)
    run_until(lambda: engine.manager._storing, engine)
    change_weights(engine, when == "before")
    engine.core.reset_prefix_cache(reset_connector=True)
    change_weights(engine, when == "after")
    run_until(lambda: reply.finish_reason, engine)
    assert [engine.serve(prompt) for _ in range(2)] == [0, WHOLE]
    engine.serve(own := new_prompt(LENGTH))
    assert start("1x1", MODEL).serve(own) == 0
    assert "The weights have changed" in vllm_log.text

    # Back on the first weights, it finds what that engine has stored.
    change_weights(engine, -1)
    assert engine.core.reset_prefix_cache(reset_connector=True)
    assert engine.serve(own) == WHOLE


@pytest.mark.parametrize("nixl", [None, 0], ids=["alone", "beside-nixl"])
def test_weights_that_are_reloaded_while_a_prompt_is_computed(start, nixl):
    """A request came between the reset and the reload, and found them unchanged."""
    engine = start("1x1", MODEL, nixl=nixl, max_num_batched_tokens=CHUNK)
    assert engine.core.reset_prefix_cache(reset_connector=True)
    reply = engine.submit(prompt := new_prompt(7 * CHUNK + 1))
    run_until(lambda: reply.id in engine.executor.first_computed, engine)
    engine.core.collective_rpc(lambda worker: change_weights(engine, 1))
    engine.settle()
    assert start("1x1", MODEL).serve(prompt) == CHUNK


def test_a_call_that_leaves_the_weights_alone(start):
    engine, prompt = start("1x1", MODEL), new_prompt(LENGTH)
    engine.core.collective_rpc(lambda worker: None)
    assert [engine.serve(prompt), start("1x2", MODEL).serve(prompt)] == [0, WHOLE]


@pytest.mark.parametrize("nixl", [None, 0], ids=["alone", "beside-nixl"])
def test_after_sleep_an_engine_shares_again(start, nixl):
    engine, other = start("1x2", MODEL, nixl=nixl), start("2x1", MODEL)
    theirs, ours = new_prompt(LENGTH), new_prompt(LENGTH)
    other.serve(theirs)
    # The simulated workers have no device.
    device = dict.fromkeys(["collective_rpc", "sleep"], DEFAULT)
    with patch.multiple(engine.executor, **device):
        engine.core.sleep(level=1)
    with patch.object(engine.executor, "wake_up"):
        engine.core.wake_up()
    assert [engine.serve(theirs), engine.serve(ours)] == [WHOLE, 0]
    assert other.serve(ours) == WHOLE


def test_a_reset_empties_the_l1(start):
    engine = start("1x1", MODEL, L1_CACHE_ENABLED=1, L2_CACHE_BACKEND="")
    engine.serve(prompt := new_prompt(LENGTH))
    assert engine.core.reset_prefix_cache(reset_connector=True)
    assert [engine.serve(prompt) for _ in range(2)] == [0, WHOLE]


def test_a_window_is_not_read_from_blocks_that_were_never_stored(
    start_in_each_format, folder
):
    """VLLM stores the null block where a chunk reaches out of the window."""
    model, prompt = Model("SF", window=CHUNK + 32), new_prompt(4 * CHUNK + 1)
    shorter, start = prompt[: 3 * CHUNK + 1], start_in_each_format
    start("1x1", model).serve(shorter)
    folder.rename(aside := folder.with_name("aside"))

    # It has the longer window in its prefix cache, and nothing before that.
    engine = start("1x1", model, enable_prefix_caching=True, max_num_batched_tokens=32)
    engine.serve(prompt)
    shutil.rmtree(folder)
    engine.manager._index._seen.clear()
    assert engine.serve(prompt) == 4 * CHUNK
    assert any(file.read_bytes()[-24] for file in store.objects(folder))
    shutil.copytree(folder, aside, dirs_exist_ok=True)
    shutil.copytree(aside, folder, dirs_exist_ok=True)

    reader = start("1x1", model)
    assert reader.serve(shorter) == 0
    assert reader.count("errors", "missing")
    assert start("1x1", model).serve(shorter) == 3 * CHUNK


def test_forged_objects_give_wrong_tokens(start, folder):
    """The control: these tests do see what was loaded."""
    prompt = new_prompt(LENGTH)
    start("2x1", MODEL).serve(prompt)
    store.forge(store.objects(folder)[-1])
    reader = start("1x2", MODEL)
    reply = reader.submit(prompt)
    reader.settle()
    assert reply.tokens[0] == WRONG_TOKEN
