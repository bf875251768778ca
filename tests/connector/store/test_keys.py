"""Never a false hit, and the stored format."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import ResolvedRevision
from safetensors.torch import save_file

from testbed import store
from testbed.sim.engine import run_until
from testbed.sim.model import WRONG_TOKEN, Model
from testbed.sim.pair import new_prompt
from testbed.sim.store import CHUNK
from vllm.config import MultiModalConfig, WeightTransferConfig
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange

MODEL = Model("FF", kv_heads=2)
LENGTH, WHOLE = 2 * CHUNK + 1, 2 * CHUNK


def weights(folder, changed=None):
    """A folder with the model's configuration and 300 tensors, of which one differs."""
    shutil.copytree(MODEL.folder, folder, dirs_exist_ok=True)
    tensors = {str(i): torch.full((50, 50), i + (i == changed) / 8) for i in range(300)}
    save_file(tensors, folder / "model.safetensors")
    return folder


class Checkpoint:
    """A model in a folder of the test's."""

    def __init__(self, folder, model=MODEL):
        self.folder, self._model = folder, model

    def __getattr__(self, name):
        return getattr(self._model, name)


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


def test_a_branch_that_has_moved_misses(start):
    def hit(commit):
        def pin(worker):
            worker.vllm_config.model_config.revision = ResolvedRevision(commit, "main")

        return start("1x1", MODEL, prepare=pin).serve(prompt)

    prompt = new_prompt(LENGTH)
    assert [hit("a" * 40), hit("b" * 40), hit("a" * 40)] == [0, 0, WHOLE]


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
    writer, reader = start("1x1", MODEL), start("2x2", MODEL)
    assert {writer.serve(prompt, **fields) for fields in requests} == {0}
    assert {reader.serve(prompt, **fields) for fields in requests} == {WHOLE}

    weights(adapter, changed=7)
    assert start("1x1", MODEL).serve(prompt, **requests[-1]) == 0


def test_an_adapter_that_is_replaced(start, tmp_path):
    def hits(lora):
        return [engine.serve(prompt, lora_request=lora) for _ in range(2)]

    engine, prompt = start("1x1", MODEL), new_prompt(LENGTH)
    engine.executor.add_lora = lambda lora: True
    lora = LoRARequest("sql", 1, str(weights(tmp_path / "adapter")))
    engine.core.add_lora(lora)
    assert hits(lora) == [0, WHOLE]
    weights(tmp_path / "adapter", changed=7)
    assert hits(lora) == [0, 0]
    engine.core.add_lora(lora)
    assert hits(lora) == [0, WHOLE]
    assert hits(LoRARequest("remote", 2, "someone/adapter")) == [0, 0]


def test_an_engine_that_takes_weight_updates_shares_nothing(start):
    prompt = new_prompt(LENGTH)
    start("1x1", MODEL, weight_transfer_config=WeightTransferConfig()).serve(prompt)
    assert start("1x1", MODEL).serve(prompt) == 0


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


@pytest.mark.parametrize("l1", [0, 1])
def test_nothing_from_before_a_reset_is_a_hit(start, l1):
    engine, prompt = start("1x2", MODEL, L1_CACHE_ENABLED=l1), new_prompt(LENGTH)
    engine.serve(prompt)
    reply = engine.submit(new_prompt(LENGTH), max_tokens=1)
    run_until(lambda: engine.manager._storing, engine)
    assert engine.scheduler.reset_connector_cache()
    run_until(lambda: reply.finish_reason, engine)
    assert [engine.serve(prompt) for _ in range(2)] == [0, WHOLE]


def test_a_window_is_not_read_from_blocks_that_were_never_stored(start, folder):
    """VLLM stores the null block where a chunk reaches out of the window."""
    model, prompt = Model("SF", window=CHUNK + 32), new_prompt(4 * CHUNK + 1)
    shorter = prompt[: 3 * CHUNK + 1]
    start("1x1", model).serve(shorter)
    markers = store.markers(folder)

    # It has the longer window in its prefix cache, and nothing before that.
    engine = start("1x1", model, enable_prefix_caching=True, max_num_batched_tokens=32)
    engine.serve(prompt)
    for marker in store.markers(folder):
        marker.unlink()
    engine.manager._index._seen.clear()
    assert engine.serve(prompt) == 4 * CHUNK
    empty_blocks = [file.read_bytes()[-24] for file in store.objects(folder)]
    assert any(empty_blocks)
    for marker in markers:
        marker.write_bytes(store.sealed(bytes.fromhex(marker.name), b""))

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


FORMAT_1 = Path(__file__).with_name("format-1.json")


def test_format_1(start, folder, tmp_path):
    """Every release writes, and so reads, these very names and bytes."""
    found = {}
    for pattern in ("FS", "LL", "MF"):
        shape = Model(pattern, kv_heads=2, dim_first=True, backend="CPU_ATTN")
        model = Checkpoint(weights(tmp_path / pattern), shape)
        start("2x1", model).serve(list(range(1, CHUNK + 2)))
    for file in store.files(folder):
        data = file.read_bytes()
        payload = data[: -store.TRAILER_BYTES]
        assert data == store.sealed(bytes.fromhex(file.name), payload)
        found[str(file.relative_to(folder))] = hashlib.sha256(data).hexdigest()[:16]
    assert found == json.loads(FORMAT_1.read_text())
