"""What a model's `config.json` says about its KV cache."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stagewise.check.documents import json_fault, json_object, read_text
from stagewise.errors import StagewiseError

MAX_LAYERS = 10_000
ATTENTION, STATE, NOTHING = "attention", "state", "none"
_PATTERN = {"*": ATTENTION, "M": STATE}
# What transformers assumes, and these models' files therefore leave out.
_DEFAULTS = {
    "gemma3_text": {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
}
_ONLY_STATE = {"mamba", "mamba2", "falcon_mamba"}


@dataclass(frozen=True)
class Model:
    """A model's shape.

    Attributes:
        layers: What each layer keeps: `ATTENTION`, `STATE` or `NOTHING`.
        heads: The number of attention heads.
        kv_heads: The number of KV heads; 1 for MLA.
        head_values: The numbers that a KV head keeps for each token.
        is_mla: Whether every rank keeps the same latent vectors.
        has_state: Whether any layer has Mamba or similar state.
        has_window: Whether any layer sees only its latest tokens.
        split_over_workers: A size that TP x PP must divide, or 0.
    """

    layers: list[str]
    heads: int
    kv_heads: int
    head_values: int
    is_mla: bool
    has_state: bool
    has_window: bool
    split_over_workers: int = 0


def read_model(name: str) -> Model:
    """The model in a folder or a `config.json`, or with a name on the hub."""
    text = read_text(str(_locate(name)))
    if (config := json_object(text)) is None:
        raise _bad(name, f"its config.json is not a JSON object: {json_fault(text)}")
    for key in ("thinker_config", "text_config", "llm_config", "language_config"):
        if isinstance(config.get(key), dict):
            config = config[key]

    config = _DEFAULTS.get(str(config.get("model_type")), {}) | config

    def number(*keys: str, default: int | None = None) -> int:
        value = next((config[key] for key in keys if config.get(key)), default)
        if type(value) is not int or value < 1:
            raise _bad(name, f"its config.json gives no positive {keys[0]}")
        return value

    kinds = _listed_layers(config)
    count = number("num_hidden_layers", "n_layer", "num_layers", default=len(kinds))
    if count > MAX_LAYERS:
        raise _bad(name, f"it has more than {MAX_LAYERS:,} layers")
    if config.get("model_type") in _ONLY_STATE:
        return Model([STATE] * count, 0, 1, 0, False, True, False)
    if isinstance(indices := config.get("attn_layer_indices"), list):
        kinds = [ATTENTION if i in indices else STATE for i in range(count)]
    elif len(kinds) != count:
        period = number("attn_layer_period", "full_attention_interval", default=1)
        offset = config.get("attn_layer_offset", period - 1)
        kinds = [ATTENTION if i % period == offset else STATE for i in range(count)]
    if config.get("num_kv_shared_layers"):
        shared = min(number("num_kv_shared_layers"), count)
        kinds[count - shared :] = [NOTHING] * shared

    heads = number("num_attention_heads", "n_head")
    if is_mla := bool(config.get("kv_lora_rank")):
        kv_heads, values = 1, number("kv_lora_rank") + number("qk_rope_head_dim")
    else:
        default = 1 if config.get("multi_query") else heads
        if config.get("new_decoder_architecture"):
            default = number("num_kv_heads", default=heads)
        kv_heads = number(
            "num_key_value_heads", "multi_query_group_num", default=default
        )
        width = number("hidden_size", "n_embd", default=heads) // heads
        size = number("head_dim", "attention_head_dim", default=width)
        values = size + number("v_head_dim", default=size)
    has_state = STATE in kinds or any(key.startswith("mamba_") for key in config)
    has_window = config.get("use_sliding_window") is not False and any(
        config.get(key) for key in ("sliding_window", "attention_chunk_size")
    )
    split = number("intermediate_size") if config.get("model_type") == "gpt_oss" else 0
    return Model(kinds, heads, kv_heads, values, is_mla, has_state, has_window, split)


def _listed_layers(config: dict[str, Any]) -> list[str]:
    if isinstance(pattern := config.get("hybrid_override_pattern"), str):
        return [_PATTERN.get(letter, NOTHING) for letter in pattern]
    listed = config.get("layer_types") or config.get("layers_block_type")
    return [_kind(str(each)) for each in listed] if isinstance(listed, list) else []


def _kind(name: str) -> str:
    if any(word in name for word in ("mamba", "linear", "conv")):
        return STATE
    return NOTHING if name in ("mlp", "moe") else ATTENTION


def _locate(name: str) -> Path:
    path = Path(name)
    if path.exists() or name.endswith(".json") or name.startswith((".", "/")):
        return path / "config.json" if path.is_dir() else path
    import huggingface_hub

    try:
        return Path(huggingface_hub.hf_hub_download(name, "config.json"))
    except Exception as error:  # Its errors share no class, and differ by release.
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise _bad(name, f"it is no path, and the hub says: {cause}") from None


def _bad(name: str, cause: str) -> StagewiseError:
    return StagewiseError(
        "bad-model", f"cannot use the model {name}: {cause}. Pass its config.json."
    )
