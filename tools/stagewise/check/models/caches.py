"""What an attention layer keeps for each token.

`tests/families/test_check.py` compares each type in `KNOWN` with vLLM's own class. The
census finds the other types that are `plain`.
"""

from collections.abc import Callable
from dataclasses import dataclass

from stagewise.check.models.model_config import Config

# Scales are 32 bits for each 128 numbers in FP8, and 8 bits for each 32 in MXFP4.
_FP8, _MXFP4 = 1 + 4 / 128, 1 / 2 + 1 / 32


@dataclass(frozen=True)
class Cache:
    """One of a layer's caches.

    Attributes:
        heads: Its KV heads. A cache that every rank keeps whole has one.
        values: The numbers for each head and token that have the KV cache's dtype.
        fixed_bytes: The bytes for each head and token that do not depend on it.
        fp8_bytes: The bytes for each head and token in FP8, if it has its own format.
    """

    heads: int
    values: int = 0
    fixed_bytes: float = 0
    fp8_bytes: float = 0

    def bytes_per_token(self, tp: int, item_bytes: int) -> float:
        """For all ranks. Those beyond the number of heads each keep a copy."""
        size = self.values * item_bytes + self.fixed_bytes
        return max(self.heads, tp) * (item_bytes == 1 and self.fp8_bytes or size)


def kv_heads(config: Config) -> int:
    """By any of the names that models give it. MLA's latent vector counts as one."""
    is_one = config.get("multi_query") and not config.get("new_decoder_architecture")
    if is_one or config.get("kv_lora_rank"):
        return 1
    keys = ["num_key_value_heads", "num_kv_heads", "num_attention_groups"]
    keys += ["multi_query_group_num"] * bool(config.get("multi_query_attention"))
    return config.number(*keys, default=config.number("num_attention_heads", "n_head"))


def plain(config: Config, layer: int = 0) -> list[Cache]:
    """Keys and values by head, or MLA's latent vector."""
    if config.get("kv_lora_rank"):
        rope = config.get("qk_rope_head_dim") and config.number("qk_rope_head_dim")
        return [Cache(1, config.number("kv_lora_rank") + (rope or 0))]
    heads = config.number("num_attention_heads", "n_head")
    if any(map(config.get, sizes := ("head_dim", "attention_head_dim", "kv_channels"))):
        size = config.number(*sizes)
    else:
        size = config.number("hidden_size", "n_embd", "n_embed") // heads
    return [Cache(kv_heads(config), size + config.number("v_head_dim", default=size))]


def _sparse_latent(config: Config) -> Cache:
    """On Hopper, FP8 keeps the rotary part at 16 bits."""
    latent, values = config.number("kv_lora_rank"), plain(config)[0].values
    return Cache(1, values, fp8_bytes=latent * _FP8 + 2 * (values - latent))


def _sparse_mla(config: Config, layer: int) -> list[Cache]:
    if config.listed("indexer_types"):
        shares = config.of_layer(layer, "indexer_types") == "shared"
    elif isinstance(pattern := config.get("index_topk_pattern"), str):
        shares = pattern[layer : layer + 1] == "S"
    else:
        first = config.number("index_skip_topk_offset", default=2) - 1
        period = config.number("index_topk_freq", default=1)
        shares = max(layer - first, 0) % period != 0
    size = config.number("index_head_dim") / config.number("index_kpool", default=1)
    return [_sparse_latent(config), *[Cache(1, 0, size * _FP8)] * (not shares)]


def _kimi_linear(config: Config, layer: int) -> list[Cache]:
    sparse = config.part("dsa_config")
    if layer + 1 not in sparse.listed("dsa_layers", "layers"):
        return plain(config)
    size = 2 * sparse.number("index_head_dim", default=64)
    return [_sparse_latent(config), Cache(1, 0, size * _MXFP4)]


def _deepseek_v4(config: Config, layer: int) -> list[Cache]:
    """A window of tokens, and a row for each `ratio` tokens. Both are always FP8."""
    if config.listed("compress_ratios"):
        fields = {"compress_ratios": config.of_layer(layer, "compress_ratios")}
        ratio = Config(config.name, fields).number("compress_ratios", default=1)
    else:
        kind = str(config.of_layer(layer, "layer_types"))
        ratio = config.part("compress_rates").number(kind, default=1)
    row = config.number("head_dim") + config.number("qk_rope_head_dim") + 8
    indexer = config.number("index_head_dim") * _FP8 * (ratio == 4)
    return [Cache(1, 0, row + (ratio > 1) * (row + indexer) / ratio)]


def _gemma_4(config: Config, layer: int) -> list[Cache]:
    if by_layer := config.part("per_layer_config").fields:
        key = next(
            (key for key in by_layer if (key.lstrip("0") or "0") == f"{layer}"), ""
        )
        return plain(config.part("per_layer_config").part(key).over(config))
    if config.of_layer(layer, "layer_types") != "full_attention":
        return plain(config)
    keys = ["num_global_key_value_heads"] * bool(config.get("attention_k_eq_v"))
    heads = config.number(*keys, "num_key_value_heads")
    return [Cache(heads, 2 * config.number("global_head_dim", default=512))]


def _minimax_m3(config: Config, layer: int) -> list[Cache]:
    if (legacy := config.part("sparse_attention_config")).fields:
        is_sparse = legacy.of_layer(layer, "sparse_attention_freq")
    else:
        is_sparse = config.of_layer(layer, "layer_types") != "full_attention"
    size = legacy.over(config).number("sparse_index_dim", "index_head_dim")
    return plain(config) + [Cache(1, 0, 2 * size)] * bool(is_sparse)


def _mimo_v2(config: Config, layer: int) -> list[Cache]:
    if not config.of_layer(layer, "hybrid_layer_pattern"):
        return plain(config)
    size = config.number("swa_head_dim")
    values = size + config.number("swa_v_head_dim", default=size)
    return [Cache(config.number("swa_num_key_value_heads"), values)]


def _nemotron_nas(config: Config, layer: int) -> list[Cache]:
    block = Config(config.name, {"block": config.of_layer(layer, "block_configs")})
    attention = block.part("block").part("attention")
    if attention.get("no_op"):
        return []
    heads = config.number("num_attention_heads") // attention.number("n_heads_in_group")
    return [Cache(max(heads, 1), plain(config)[0].values)]


def _qwen_38(config: Config, layer: int) -> list[Cache]:
    size = config.number("indexer_head_dim") / config.number("indexer_compress_ratio")
    return [*plain(config), Cache(1, 0, 2 * size)]


_PLAIN = """
    llama llama4_text mistral mixtral qwen2 qwen2_moe qwen3 qwen3_moe gemma2 gemma3_text
    phi3 glm4_moe gpt_oss granite cohere2 olmo3 minimax_m2 deepseek_v2 deepseek_v3
    kimi_k2 nemotron_h qwen3_next qwen3_5_text qwen3_5_moe_text
"""
KNOWN: dict[str, Callable[[Config, int], list[Cache]]] = {
    **dict.fromkeys(_PLAIN.split(), plain),
    **dict.fromkeys(["deepseek_v32", "glm_moe_dsa", "glm5_next_text"], _sparse_mla),
    "deepseek_v4": _deepseek_v4,
    "gemma4_text": _gemma_4,
    "kimi_linear": _kimi_linear,
    "mimo_v2_flash": _mimo_v2,
    "minimax_m3_vl_text": _minimax_m3,
    "nemotron-nas": _nemotron_nas,
    "qwen4_exp_text": _qwen_38,
}
AFTER_0_10 = {
    *(name for name, rule in KNOWN.items() if rule not in (plain, _nemotron_nas)),
    *("olmo3", "minimax_m2", "qwen3_5_text", "qwen3_5_moe_text"),
}
