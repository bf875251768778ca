"""What some architectures need beyond the defaults of a configuration class.

These are fields that checkpoints have and vLLM reads. An architecture that lacks an
entry here shows in the census as one that could not be built.
"""

from typing import Any

from testbed.families.shapes import FAMILIES

Fields = dict[str, Any]

# A checkpoint brings the configuration class of each of these. The class of a model
# with the same fields takes its place.
STAND_INS = {
    **dict.fromkeys(
        [
            *("BailingMoeForCausalLM", "BailingMoeV2ForCausalLM"),
            *("InternLM2ForCausalLM", "OrionForCausalLM", "PanguEmbeddedForCausalLM"),
            *("SolarForCausalLM", "Step1ForCausalLM"),
        ],
        "llama",
    ),
    "MiMoForCausalLM": "qwen2",
    "MiMoV2ForCausalLM": "mimo_v2_flash",
    "PanguUltraMoEForCausalLM": "deepseek_v3",
    "Rnj1ForCausalLM": "gemma3_text",
}
# Where the name leads to another model type.
TYPES = {
    "DeciLMForCausalLM": "nemotron-nas",
    "KimiK3ForConditionalGeneration": "kimi_k3",
    "Step5ForConditionalGeneration": "step5_vl",
}

_BAILING = {
    "first_k_dense_replace": 1,
    "num_experts": 16,
    "num_experts_per_tok": 2,
    "num_shared_experts": 1,
    "moe_intermediate_size": 1024,
    "norm_topk_prob": True,
    "embedding_dropout": 0.0,
    "use_bias": False,
    "use_qkv_bias": False,
}
_CHATGLM = {
    "seq_length": 32768,
    "original_rope": True,
    "num_layers": 8,
    "tie_word_embeddings": False,
}
_DEEPSEEK_V2 = {
    "n_group": 1,
    "topk_group": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 1408,
}
_DEEPSEEK_V41 = FAMILIES["DeepSeek V4"].fields | {
    "hidden_size": 4096,
    "vocab_size": 129280,
    "num_attention_heads": 64,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 1024,
    "o_lora_rank": 1024,
    "o_groups": 8,
    "index_head_dim": 128,
    "index_n_heads": 32,
    "index_topk": 512,
    "sliding_window": 128,
    "hc_mult": 4,
    "hc_eps": 1e-6,
    "hc_sinkhorn_iters": 20,
    "rms_norm_eps": 1e-6,
    "hidden_act": "silu",
    "moe_intermediate_size": 2048,
    "n_shared_experts": 1,
    "num_experts_per_tok": 6,
    "norm_topk_prob": True,
    "swiglu_limit": 10.0,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "compress_ratios": [0, 2, 2, 2, 2, 2, 1, 1],
    "kv_source_layer_ids": [1, 3, 6],
    "index_source_layer_ids": [1, 3, 6],
}
_HUNYUAN = {"head_dim": 128, "num_key_value_heads": 8}
_INKLING = {
    "use_embed_norm": True,
    "local_layer_ids": [0, 1, 2, 4, 5, 6],
    "q_bias": False,
    "o_bias": False,
    "use_gate_bias": True,
    "use_global_scale": True,
    "norm_after_topk": True,
    "gate_activation": "sigmoid",
    "final_logit_softcapping": None,
}
_LFM2 = {
    "block_dim": 2560,
    "block_ff_dim": 4096,
    "conv_dim": 2560,
    "layer_types": ["conv", "conv", "full_attention", "conv"] * 2,
}
_MIMO_V2 = {
    "hybrid_layer_pattern": [0, 1, 1, 1] * 2,
    "swa_num_attention_heads": 64,
    "swa_num_key_value_heads": 8,
    "swa_head_dim": 192,
    "swa_v_head_dim": 128,
    "sliding_window_size": 128,
    "layernorm_epsilon": 1e-5,
    "moe_layer_freq": [0] * 8,
}
_NAS_BLOCKS = [
    {
        "attention": {"no_op": not group, "n_heads_in_group": group},
        "ffn": {"no_op": False, "ffn_mult": 1.0},
    }
    for group in (8, None, 16, 8) * 2
]
_STEP_3_5 = {
    "use_moe_router_bias": True,
    "need_fp32_gate": True,
    "norm_expert_weight": True,
    "moe_router_scaling_factor": 3.0,
    "moe_layers_enum": "3,4,5,6,7",
}
_STEP_5 = _STEP_3_5 | {
    "max_seq_len": 32768,
    "num_attention_heads": 64,
    "num_attention_groups": 4,
    "head_dim": 192,
    "layer_types": ["full_attention", "sliding_attention"] * 4,
    "sliding_window": 512,
    "use_head_wise_attn_gate": True,
    "sparse_config": {"enabled": True},
}
_STEP_3 = {
    "moe_layers_enum": "4,5,6,7",
    "max_position_embedding": 32768,
    "tie_word_embeddings": False,
}

# The fields of the language model.
NEEDED: dict[str, Fields] = {
    "AfmoeForCausalLM": {
        "score_func": "sigmoid",
        "route_norm": True,
        "n_group": 1,
        "topk_group": 1,
    },
    "BailingMoeForCausalLM": _BAILING,
    "BailingMoeV2ForCausalLM": _BAILING,
    "BailingMoeV3VLForConditionalGeneration": {"no_kda_lora": True},
    "ChatGLMForConditionalGeneration": _CHATGLM,
    "ChatGLMModel": _CHATGLM,
    "DeciLMForCausalLM": {"block_configs": _NAS_BLOCKS},
    "DeepseekV2ForCausalLM": _DEEPSEEK_V2,
    "DeepseekV41ForCausalLM": _DEEPSEEK_V41,
    "Exaone4_5_ForConditionalGeneration": {"model_type": "exaone4"},
    "FalconForCausalLM": {"num_attention_heads": 64, "hidden_size": 4096},
    "Gemma4ForConditionalGeneration": FAMILIES["Gemma 4 26B"].fields,
    "Gemma4UnifiedForConditionalGeneration": FAMILIES["Gemma 4 26B"].fields,
    "Glm4MoeForCausalLM": {"head_dim": 128},
    "Glm4MoeLiteForCausalLM": {"first_k_dense_replace": 1},
    "Glm4vMoeForConditionalGeneration": {"head_dim": 128, "use_qk_norm": False},
    "Glm5NextForConditionalGeneration": FAMILIES["GLM-5.3-Flash"].fields,
    "HYV3ForCausalLM": {
        "first_k_dense_replace": 1,
        "expert_hidden_dim": 1536,
        "route_norm": True,
    },
    "HunYuanDenseV1ForCausalLM": _HUNYUAN,
    "HunYuanMoEV1ForCausalLM": _HUNYUAN,
    "InklingForCausalLM": _INKLING,
    "InklingForConditionalGeneration": _INKLING,
    "KimiK31ForConditionalGeneration": FAMILIES["Kimi K3.1"].fields,
    "KimiK3ForConditionalGeneration": FAMILIES["Kimi K3"].fields,
    "KimiVLForConditionalGeneration": _DEEPSEEK_V2,
    "Lfm2ForCausalLM": _LFM2,
    "Lfm2MoeForCausalLM": _LFM2,
    "Lfm2VlForConditionalGeneration": _LFM2,
    "LongcatFlashForCausalLM": {
        "mla_scale_q_lora": True,
        "mla_scale_kv_lora": True,
        "num_layers": 4,
        "zero_expert_type": "identity",
    },
    "MiMoV2FlashForCausalLM": _MIMO_V2,
    "MiMoV2ForCausalLM": _MIMO_V2,
    "MiniMaxM2ForCausalLM": {"rotary_dim": 64, "scoring_func": "sigmoid"},
    "NemotronForCausalLM": {"num_key_value_heads": 8},
    "Qwen3VLMoeForConditionalGeneration": {"norm_topk_prob": True},
    "Qwen4ExpForConditionalGeneration": FAMILIES["Qwen3.8-Flash-Next"].fields,
    "SolarForCausalLM": {f"bskcn_{n}": [] for n in range(1, 5)} | {"bskcn_tv": [1, 1]},
    "Step3TextForCausalLM": _STEP_3,
    "Step3VLForConditionalGeneration": _STEP_3
    | {"architectures": ["Step3TextForCausalLM"]},
    "Step3p5ForCausalLM": _STEP_3_5,
    "Step5ForCausalLM": _STEP_5,
    "Step5ForConditionalGeneration": _STEP_5 | {"architectures": ["Step5ForCausalLM"]},
}
# The fields of a model's other parts.
BESIDE_THE_TEXT: dict[str, Fields] = {
    "CohereCompassForConditionalGeneration": {"tie_word_embeddings": True},
    "DeepseekV41ForCausalLM": _DEEPSEEK_V41,
    "Gemma4ForConditionalGeneration": {"vision_config": {}},
    "Gemma4UnifiedForConditionalGeneration": {"vision_config": {}},
    "LightOnOCRForConditionalGeneration": {
        "vision_feature_layer": -1,
        "projector_hidden_act": "gelu",
        "multimodal_projector_bias": False,
    },
}
