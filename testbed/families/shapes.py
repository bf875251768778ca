"""The families: real widths, few layers and few experts.

A field that is left out has the default of the family's configuration class.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from testbed.setup.cache import cached

MTP = {"method": "mtp", "num_speculative_tokens": 2}
# Where a model that has other parts keeps the fields of its language model.
TEXT_KEYS = "text_config", "language_config", "llm_config"


@dataclass(frozen=True)
class Family:
    architecture: str
    model_type: str
    fields: dict[str, Any] = field(default_factory=dict)

    @property
    def layers(self) -> int:
        return int(self.fields.get("num_hidden_layers", 8))

    @property
    def has_mtp(self) -> bool:
        return bool(self.fields.keys() & {*_MTP, "mtp_num_hidden_layers"})

    @property
    def folder(self) -> Path:
        """Holds the family's `config.json`."""
        config = {
            "architectures": [self.architecture],
            "model_type": self.model_type,
            "dtype": "bfloat16",
            "num_hidden_layers": self.layers,
            "max_position_embeddings": 32768,
        }
        text = json.dumps(config | self.fields)
        return cached(
            "family", [text], lambda to: (to / "config.json").write_text(text)
        )


def _heads(query: int, kv: int) -> dict[str, int]:
    return {"num_attention_heads": query, "num_key_value_heads": kv}


def _gemma(hidden: int, query: int, window_kv: int, global_kv: int) -> Family:
    fields = _heads(query, window_kv) | {
        "num_hidden_layers": 12,
        "hidden_size": hidden,
        "hidden_size_per_layer_input": 0,
        "sliding_window": 1024,
        "num_global_key_value_heads": global_kv,
        "global_head_dim": 512,
        "attention_k_eq_v": True,
    }
    return Family("Gemma4ForCausalLM", "gemma4_text", fields)


_MTP = {"num_nextn_predict_layers": 1}
_KIMI_K3 = {
    "hidden_size": 7168,
    "num_attention_heads": 96,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "mla_use_nope": True,
    "linear_attn_config": {
        "num_heads": 96,
        "head_dim": 128,
        "short_conv_kernel_size": 4,
        "kda_layers": [1, 2, 3, 5, 6, 7],
        "full_attn_layers": [4, 8],
    },
}
_DEEPSEEK_V4 = {
    "compress_ratios": [0, 0, *[4, 128] * 3, 0],
    "n_routed_experts": 16,
    "expert_dtype": "fp8",
    "quantization_config": {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "scale_fmt": "ue8m0",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    },
}
_GLM_FLASH = {
    "n_routed_experts": 16,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "mhc": True,
    "mla_use_nope": True,
    "index_kpool": 4,
    "indexer_rope_interleave": True,
}
_QWEN_35 = _heads(32, 2) | {
    "hidden_size": 4096,
    "linear_num_value_heads": 64,
    "mamba_ssm_dtype": "float32",
    "num_experts": 16,
    "moe_intermediate_size": 1024,
    "shared_expert_intermediate_size": 1024,
    "mtp_num_hidden_layers": 1,
}
_QWEN_38 = {
    "num_experts": 16,
    "output_gate_type": "sigmoid",
    "partial_rotary_factor": 0.25,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
    "indexer_head_dim": 128,
    "indexer_kv_heads": 1,
    "indexer_n_heads": 4,
    "ple_layer_ids": [2],
    "ngram_vocab_size_base": 1000,
    "eos_token_id": 1,
    "mtp_num_hidden_layers": 1,
}
_NEMOTRON = {
    "num_hidden_layers": 12,
    "hybrid_override_pattern": "MEM*EMEM*EME",
    "num_key_value_heads": 2,
    "moe_intermediate_size": 2688,
    "moe_shared_expert_intermediate_size": 5376,
}
_MINIMAX = {
    "layer_types": ["full_attention"] * 3 + ["minimax_m3_sparse"] * 5,
    "mlp_layer_types": ["dense"] * 3 + ["sparse"] * 5,
}
_LLAMA = _heads(64, 8) | {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 4,
}

FAMILIES = {
    "Llama 3 70B": Family("LlamaForCausalLM", "llama", _LLAMA),
    "gpt-oss": Family("GptOssForCausalLM", "gpt_oss"),
    "Kimi K2": Family("DeepseekV3ForCausalLM", "deepseek_v3", _heads(64, 64) | _MTP),
    "DeepSeek V3.2": Family("DeepseekV32ForCausalLM", "deepseek_v32", _MTP),
    "GLM-5": Family("GlmMoeDsaForCausalLM", "glm_moe_dsa", _MTP),
    "MiniMax M3": Family("MiniMaxM3SparseForCausalLM", "minimax_m3_vl_text", _MINIMAX),
    "Gemma 4 26B": _gemma(2816, 16, 8, 2),
    "Gemma 4 31B": _gemma(5376, 32, 16, 4),
    "Kimi K3": Family("KimiLinearForCausalLM", "kimi_linear", _KIMI_K3),
    "Qwen3.5": Family("Qwen3_5MoeForCausalLM", "qwen3_5_moe_text", _QWEN_35),
    "Nemotron 3": Family("NemotronHForCausalLM", "nemotron_h", _NEMOTRON | _MTP),
    "DeepSeek V4": Family("DeepseekV4ForCausalLM", "deepseek_v4", _DEEPSEEK_V4 | _MTP),
    "Kimi K3.1": Family(
        "KimiLinearForCausalLM",
        "kimi_linear",
        _KIMI_K3 | {"dsa_config": {"dsa_layers": [4, 8]}},
    ),
    "GLM-5.3-Flash": Family("Glm5NextForCausalLM", "glm5_next_text", _GLM_FLASH),
    "Qwen3.8-Flash-Next": Family("Qwen4ExpForCausalLM", "qwen4_exp_text", _QWEN_38),
}
