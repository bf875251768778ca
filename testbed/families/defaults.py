"""Any architecture of vLLM's as a family, with its configuration class's defaults."""

import inspect
import re
from typing import Any

from testbed.families.needs import BESIDE_THE_TEXT, NEEDED, STAND_INS, TYPES
from testbed.families.shapes import FAMILIES, TEXT_KEYS, Family

_TEXT = {"num_hidden_layers": 8, "max_position_embeddings": 32768}
_KIND = re.compile(r"(ForCausalLM|ForConditionalGeneration|(LMHead)?Model)$")


class _Fields(dict[str, Any]):
    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return _Fields(self[name]) if isinstance(self[name], dict) else self[name]


def register_nemotron_nas() -> None:
    """Its configuration class comes with the weights, so this stands in for it."""
    from transformers import AutoConfig, LlamaConfig

    class Config(LlamaConfig):
        model_type = "nemotron-nas"

        def __init__(self, block_configs: Any = (), **fields: Any) -> None:
            super().__init__(**fields)
            self.block_configs = [_Fields(each) for each in block_configs]

    AutoConfig.register(Config.model_type, Config)


def _config_classes() -> dict[str, Any]:
    """By model type. vLLM's own take the place of transformers'."""
    from transformers import CONFIG_MAPPING

    from vllm.transformers_utils.config import _CONFIG_REGISTRY

    return {
        name: mapping[name]
        for mapping in (CONFIG_MAPPING, _CONFIG_REGISTRY)
        for name in mapping.keys()  # noqa: SIM118
    }


def _squeezed(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def _model_type(name: str, classes: dict[str, Any]) -> str | None:
    from transformers.models.auto import modeling_auto

    stem = _squeezed(_KIND.sub("", name))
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
        *(t for t, c in classes.items() if _squeezed(c.__name__) == f"{stem}config"),
        *(t for t in classes if _squeezed(t) == stem),
    ]
    # A class with parts may be shared with the architecture of its text alone.
    is_text = name.endswith("ForCausalLM")
    return min(
        types, key=lambda t: is_text and bool(_text_key(classes[t])), default=None
    )


def _text_key(config_class: Any) -> str | None:
    """The field that holds its language model, if it has other parts too."""
    names = {*config_class.sub_configs, *inspect.signature(config_class).parameters}
    return next((key for key in TEXT_KEYS if key in names), None)


def family_named(name: str) -> Family:
    """One of `FAMILIES`, or an architecture.

    Raises:
        LookupError: If only a checkpoint's own code could configure it.
    """
    if name in FAMILIES:
        return FAMILIES[name]
    if known := [each for each in FAMILIES.values() if each.architecture == name]:
        return known[0]
    classes = _config_classes()
    if not (model_type := (TYPES | STAND_INS).get(name) or _model_type(name, classes)):
        raise LookupError("only a checkpoint has its configuration class")
    fields = NEEDED.get(name, {})
    if key := _text_key(classes[model_type]):
        fields = {key: _TEXT | fields} | BESIDE_THE_TEXT.get(name, {})
    return Family(name, model_type, fields)
