"""`stagewise check --model` gives the bytes and verdicts of vLLM's own classes."""

import json
import os
import subprocess
import sys
from dataclasses import astuple, replace
from typing import get_args

import pytest

from stagewise.check.models import caches
from stagewise.check.models.dtypes import DTYPES, ITEM_BYTES
from stagewise.check.models.model import read_model
from stagewise.check.models.pair import DEFAULT_BLOCK_SIZE, Layout, plan_pair
from testbed.families.needs import NEEDED
from testbed.families.shapes import FAMILIES, Family
from testbed.setup import sandbox
from testbed.setup.cache import CHECKOUT
from vllm.config.cache import CacheConfig, CacheDType

_SMALL = {"num_hidden_layers": 4}
_MLA = _SMALL | {"n_routed_experts": 16}
_PLAIN = {
    "llama4_text": "Llama4",
    "mistral": "Mistral",
    "mixtral": "Mixtral",
    "qwen2": "Qwen2",
    "qwen2_moe": "Qwen2Moe",
    "qwen3": "Qwen3",
    "qwen3_moe": "Qwen3Moe",
    "gemma2": "Gemma2",
    "gemma3_text": "Gemma3",
    "phi3": "Phi3",
    "granite": "Granite",
    "cohere2": "Cohere2",
    "olmo3": "Olmo3",
    "qwen3_next": "Qwen3Next",
    "qwen3_5_text": "Qwen3_5",
}


def _needing(name, model_type, **more):
    return Family(name, model_type, NEEDED[name] | more)


MODELS = {
    **FAMILIES,
    **{key: Family(f"{name}ForCausalLM", key, _SMALL) for key, name in _PLAIN.items()},
    "glm4_moe": _needing("Glm4MoeForCausalLM", "glm4_moe", n_routed_experts=16),
    "minimax_m2": _needing("MiniMaxM2ForCausalLM", "minimax_m2"),
    "deepseek_v2": _needing("DeepseekV2ForCausalLM", "deepseek_v2"),
    "kimi_k2": Family("DeepseekV3ForCausalLM", "kimi_k2", _MLA),
    "shared indexers": replace(FAMILIES["GLM-5"], fields={"index_topk_freq": 4}),
    "MiMo V2 Flash": _needing("MiMoV2FlashForCausalLM", "mimo_v2_flash"),
    "Nemotron Super": _needing("DeciLMForCausalLM", "nemotron-nas"),
}


@pytest.fixture(scope="module")
def build():
    with subprocess.Popen(
        [sys.executable, "-m", "testbed.families.sizes"],
        env=sandbox.with_triton(dict(os.environ)),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:

        def build(family, tp, dtype):
            line = json.dumps([astuple(family), tp, dtype])
            print(line, file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield build


def test_every_dtype_of_vllm_is_accepted():
    assert set(DTYPES) == {*get_args(CacheDType), "float32"}


def test_the_default_block_size():
    assert DEFAULT_BLOCK_SIZE == CacheConfig.DEFAULT_BLOCK_SIZE


def test_every_known_type_is_compared():
    assert {family.model_type for family in MODELS.values()} == caches.KNOWN.keys()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tp", "dtype"), [(1, "auto"), (4, "fp8"), (3, "auto"), (32, "auto")]
)
@pytest.mark.parametrize("name", MODELS)
def test_against_the_class(build, tmp_path, name, tp, dtype):
    if name == "GLM-5.3-Flash":
        dtype = "auto"  # Hopper has no FP8 kernel for it.
    real = build(MODELS[name], tp, dtype)
    (tmp_path / "config.json").write_text(json.dumps(real["config"]))
    model = read_model(str(tmp_path))
    assert model.why_unknown() is None
    count, item_bytes = len(model.layers), ITEM_BYTES[dtype]
    arguments = CHECKOUT, False, model, Layout(1, 1), Layout(tp, 1), item_bytes
    if "error" in real:
        print(real["error"])
        with pytest.raises(ValueError, match="cannot split|starts only"):
            plan_pair(*arguments)
        return
    (read,) = plan_pair(*arguments)
    assert read.bytes_per_token == round(sum(real["layers"].values()))
    assert {str(i) for i in range(count) if model.caches(i)} == real["layers"].keys()
