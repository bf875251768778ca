"""Any architecture of vLLM's as a family, with its configuration class's defaults."""

import re
from typing import Any

from testbed.families.shapes import FAMILIES, Family

_LAYERS = {"num_hidden_layers": 8}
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
    if "text_config" not in classes[model_type].sub_configs:
        return Family(name, model_type)
    return Family(name, model_type, {"text_config": _LAYERS})
