"""Any architecture of vLLM's as a family, with its configuration class's defaults."""

import re
from typing import Any

from testbed.families.shapes import FAMILIES, Family

_TEXT = {"num_hidden_layers": 8, "max_position_embeddings": 32768}
_LFM2 = {
    "block_dim": 2560,
    "block_ff_dim": 4096,
    "conv_dim": 2560,
    "layer_types": ["conv", "conv", "full_attention", "conv"] * 2,
}
_HUNYUAN = {"head_dim": 128, "num_key_value_heads": 8}
# By model type, what checkpoints have and vLLM reads, though the class has no default.
_NEEDED: dict[str, dict[str, Any]] = {
    "afmoe": {"score_func": "sigmoid", "route_norm": True},
    "chatglm": {"seq_length": 32768},
    "deepseek_v2": {
        "n_group": 1,
        "topk_group": 1,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 1408,
    },
    "falcon": {"num_attention_heads": 64, "hidden_size": 4096},
    "glm4_moe": {"head_dim": 128},
    "glm4_moe_lite": {"first_k_dense_replace": 1},
    "glm4v_moe": {"head_dim": 128},
    "hunyuan_v1_dense": _HUNYUAN,
    "hunyuan_v1_moe": _HUNYUAN,
    "hy_v3": {"first_k_dense_replace": 1},
    "lfm2": _LFM2,
    "lfm2_moe": _LFM2,
    "lfm2_vl": _LFM2,
}
_KIND = re.compile(r"For(CausalLM|ConditionalGeneration)$")


def _config_classes() -> dict[str, Any]:
    """By model type. vLLM's own take the place of transformers'."""
    from transformers import CONFIG_MAPPING

    from vllm.transformers_utils.config import _CONFIG_REGISTRY

    return {
        name: mapping[name]
        for mapping in (CONFIG_MAPPING, _CONFIG_REGISTRY)
        for name in mapping.keys()  # noqa: SIM118
    }


def family_named(name: str) -> Family:
    """One of `FAMILIES`, or an architecture.

    Raises:
        LookupError: If only a checkpoint's own code could configure it.
    """
    if name in FAMILIES:
        return FAMILIES[name]
    if known := [each for each in FAMILIES.values() if each.architecture == name]:
        return known[0]
    from transformers.models.auto import modeling_auto

    classes = _config_classes()
    stem = _KIND.sub("", name).lower()
    types = [
        *(
            model_type
            for mapping in (
                modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
                modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
            )
            for model_type, architecture in mapping.items()
            if architecture == name
        ),
        *(t for t, cls in classes.items() if cls.__name__.lower() == f"{stem}config"),
    ]
    if not types:
        raise LookupError("neither transformers nor vLLM has its configuration class")
    # A class with parts may be shared with the architecture of its text alone.
    is_text = name.endswith("ForCausalLM")
    model_type = min(types, key=lambda t: is_text and bool(classes[t].sub_configs))
    fields = _NEEDED.get(model_type, {})
    if "text_config" in classes[model_type].sub_configs:
        fields = {"text_config": _TEXT | fields}
    return Family(name, model_type, fields)
