"""What a model's `config.json` says about its layers."""

from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from stagewise.check.models import caches
from stagewise.check.models.caches import Cache
from stagewise.check.models.model_config import Config, read_config

ARCHITECTURES = Path(__file__).with_name("architectures.txt")
MAX_LAYERS = 10_000
ATTENTION, STATE, NOTHING = "attention", "state", "none"
_PATTERN = {"*": ATTENTION, "M": STATE}
_ONLY_STATE = {"mamba", "mamba2", "falcon_mamba"}
_ONLY_PACKED = {"deepseek_v4", "glm5_next_text", "qwen4_exp_text"}
_SPLIT = (
    "num_attention_heads",
    "linear_num_key_heads",
    "linear_num_heads",
    "mamba_num_heads",
    "o_groups",
    "vocab_size",
)
_VOCABULARY_PADDING = 64


@dataclass(frozen=True)
class Model:
    """A model's shape.

    Attributes:
        config: Its `config.json`.
        layers: What each layer keeps: `ATTENTION`, `STATE` or `NOTHING`.
    """

    config: Config
    layers: list[str]

    @property
    def why_unknown(self) -> str | None:
        """Why its caches cannot be told from its `config.json`, if they cannot."""
        if not (model_type := self.config.model_type):
            return "Its config.json names no model_type."
        if model_type not in caches.KNOWN:
            return f"The caches of the model type {model_type!r} are not known here."
        for name in map(str, self.config.listed("architectures")):
            if not name.endswith(("ForCausalLM", "ForConditionalGeneration")):
                return f"The architecture {name!r} is not known to generate text."
            if name not in _architectures():
                return f"vLLM has no class of its own for the architecture {name!r}."
        return None

    def caches(self, layer: int) -> list[Cache]:
        """Those of a layer that grow with each token."""
        rule = caches.KNOWN.get(self.config.model_type, caches.plain)
        return rule(self.config, layer) if self.layers[layer] == ATTENTION else []

    @cached_property
    def first_with_shared_kv(self) -> int:
        """From this layer on, some layers reuse others' KV, so all need one stage."""
        count = len(self.layers)
        if not self.config.get("num_kv_shared_layers"):
            return count
        own = max(count - self.config.number("num_kv_shared_layers"), 0)
        kinds = [*map(str, self.config.listed("layer_types"))]
        # Each reuses the KV of the last layer of its own kind that has any.
        last = {kind: i for i, kind in enumerate(kinds[:own])}
        return min((last[kind] for kind in kinds[own:] if kind in last), default=own)

    def may_end_a_stage(self, layers: int) -> bool:
        """Whether a stage can end after so many of the model's layers."""
        return layers <= self.first_with_shared_kv or layers == len(self.layers)

    @property
    def without_stages(self) -> str | None:
        """Its architecture, if vLLM cannot run that with pipeline stages."""
        names = map(str, self.config.listed("architectures")[:1])
        return next((n for n in names if _architectures().get(n) is False), None)

    @property
    def split_over_ranks(self) -> dict[str, int]:
        """The sizes that TP must divide, by their fields."""
        config, keys = self.config, list(_SPLIT)
        keys += ["num_key_value_heads"] * (config.model_type == "gpt_oss")
        # A single group is copied to every rank.
        keys += ["n_groups"] * (config.get("n_groups") != 1)
        sizes = {key: config.number(key) for key in keys if config.get(key)}
        if "vocab_size" in sizes:
            sizes["vocab_size"] += -sizes["vocab_size"] % _VOCABULARY_PADDING
        return sizes

    @property
    def is_mla(self) -> bool:
        return bool(self.config.get("kv_lora_rank"))

    @property
    def has_state(self) -> bool:
        fields = self.config.fields
        return STATE in self.layers or any(key.startswith("mamba_") for key in fields)

    @property
    def has_window(self) -> bool:
        keys = "sliding_window", "sliding_window_size", "attention_chunk_size"
        is_off = self.config.get("use_sliding_window") is False
        return not is_off and any(map(self.config.get, keys))

    @property
    def is_only_packed(self) -> bool:
        """Whether it allows only layouts that keep a block's layers together."""
        config = self.config
        return config.model_type in _ONLY_PACKED or bool(config.get("dsa_config"))

    @property
    def split_over_workers(self) -> int:
        """A size that TP x PP must divide, or 0."""
        is_split = self.config.model_type == "gpt_oss"
        return self.config.number("intermediate_size") if is_split else 0


@cache
def _architectures() -> dict[str, bool]:
    """Those of the newest vLLM, and whether each supports pipeline stages."""
    rows = map(str.split, ARCHITECTURES.read_text().splitlines())
    return {name: support == "stages" for name, support in rows}


def read_model(name: str) -> Model:
    """The model in a folder or a `config.json`, or with a name on the hub."""
    config = read_config(name)
    kinds = _listed_layers(config)
    keys = "num_hidden_layers", "n_layer", "num_layers", "decoder_layers"
    if config.model_type not in caches.KNOWN and not any(map(config.get, keys)):
        return Model(config, kinds)
    count = config.number(*keys, default=len(kinds))
    if count > MAX_LAYERS:
        raise config.fault(f"it has more than {MAX_LAYERS:,} layers")
    if config.model_type in _ONLY_STATE:
        kinds = [STATE] * count
    elif indices := config.listed("attn_layer_indices"):
        kinds = [ATTENTION if i in indices else STATE for i in range(count)]
    elif numbers := config.part("linear_attn_config").listed("kda_layers"):
        kinds = [STATE if i + 1 in numbers else ATTENTION for i in range(count)]
    elif len(kinds) != count:
        period = config.number(
            "attn_layer_period", "full_attention_interval", default=1
        )
        offset = config.fields.get("attn_layer_offset", period - 1)
        kinds = [ATTENTION if i % period == offset else STATE for i in range(count)]
    if config.get("num_kv_shared_layers"):
        shared = min(config.number("num_kv_shared_layers"), count)
        kinds[count - shared :] = [NOTHING] * shared
    return Model(config, kinds)


def _listed_layers(config: Config) -> list[str]:
    if isinstance(pattern := config.get("hybrid_override_pattern"), str):
        return [_PATTERN.get(letter, NOTHING) for letter in pattern]
    return [_kind(str(n)) for n in config.listed("layer_types", "layers_block_type")]


def _kind(name: str) -> str:
    if any(word in name for word in ("mamba", "linear", "conv")):
        return STATE
    return NOTHING if name in ("mlp", "moe") else ATTENTION
