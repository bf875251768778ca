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
from stagewise.check.models.model import ARCHITECTURES, read_model
from stagewise.check.models.pair import Layout, plan_pair
from testbed.families.shapes import FAMILIES, Family
from testbed.maintain import architectures
from testbed.setup import sandbox
from testbed.setup.cache import CHECKOUT
from vllm.config.cache import CacheDType

_SMALL = {"num_hidden_layers": 4}
_MLA = _SMALL | {"n_routed_experts": 16}
_MINIMAX_M2 = _SMALL | {"rotary_dim": 64, "scoring_func": "sigmoid"}
_DEEPSEEK_V2 = _MLA | {
    "n_group": 1,
    "topk_group": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 1408,
}
_BLOCKS = [
    {
        "attention": {"no_op": not group, "n_heads_in_group": group},
        "ffn": {"no_op": False, "ffn_mult": 1.0},
    }
    for group in (8, None, 16, 8)
]
_MIMO = _SMALL | {
    "hybrid_layer_pattern": [0, 1, 1, 0],
    "swa_num_attention_heads": 64,
    "swa_num_key_value_heads": 8,
    "swa_head_dim": 192,
    "swa_v_head_dim": 128,
    "sliding_window_size": 128,
    "layernorm_epsilon": 1e-5,
    "moe_layer_freq": [0] * 4,
}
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
MODELS = {
    **FAMILIES,
    **{key: Family(f"{name}ForCausalLM", key, _SMALL) for key, name in _PLAIN.items()},
    "glm4_moe": Family("Glm4MoeForCausalLM", "glm4_moe", _MLA | {"head_dim": 128}),
    "minimax_m2": Family("MiniMaxM2ForCausalLM", "minimax_m2", _MINIMAX_M2),
    "deepseek_v2": Family("DeepseekV2ForCausalLM", "deepseek_v2", _DEEPSEEK_V2),
    "kimi_k2": Family("DeepseekV3ForCausalLM", "kimi_k2", _MLA),
    "shared indexers": replace(FAMILIES["GLM-5"], fields={"index_topk_freq": 4}),
    "MiMo V2 Flash": Family("MiMoV2FlashForCausalLM", "mimo_v2_flash", _MIMO),
    "Nemotron Super": Family(
        "DeciLMForCausalLM", "nemotron-nas", _SMALL | {"block_configs": _BLOCKS}
    ),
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


@pytest.mark.slow
def test_the_list_of_architectures(tmp_path):
    """`make release` writes it."""
    command = [sys.executable, "-m", architectures.__name__, file := tmp_path / "list"]
    subprocess.run(command, env=sandbox.with_triton(dict(os.environ)), check=True)
    assert ARCHITECTURES.read_text() == file.read_text()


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
    assert model.why_unknown is None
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
