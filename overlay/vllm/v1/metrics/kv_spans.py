# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The lengths that a test of an engine's KV has to go beyond."""

from vllm.config import VllmConfig
from vllm.transformers_utils.deepseek_v4_utils import get_compress_ratios

# DeepSeek V4's indexer chooses among entries that each stand for so many tokens.
_COMPRESSED = 4


def kv_spans(vllm_config: VllmConfig) -> dict[str, int]:
    """In tokens, those that the engine has of these.

    `step` is a chunk of a long prefill. `window` and `chunk` are how far a layer can
    look back. `indexer` is how many tokens a sparse attention chooses; until a prompt
    has more, the indexer's cache makes no difference.
    """
    config = getattr(vllm_config.model_config, "hf_text_config", None)

    def size(name: str) -> int:
        value = getattr(config, name, None)
        return value if isinstance(value, int) else 0

    ratio = _COMPRESSED if get_compress_ratios(config) else 1
    spans = {
        "step": vllm_config.scheduler_config.max_num_batched_tokens,
        "window": size("sliding_window"),
        "chunk": size("attention_chunk_size"),
        "indexer": size("index_topk") * ratio
        or size("index_topk_blocks") * size("index_block_size")
        or size("indexer_budget"),
    }
    return {name: tokens for name, tokens in spans.items() if tokens}
