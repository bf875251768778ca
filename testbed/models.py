"""Small models with random weights, and the answers that transformers gives."""

import inspect
import itertools
import json
import random
from pathlib import Path
from typing import NamedTuple

from testbed.setup.cache import CHECKOUT, ON_0_10, VLLM_VERSION, cached

VOCABULARY = 1024
NEW_TOKENS = 8
# Below, at and above a 32-token block; where a 64-token window leaves a block;
# several blocks; more than one batch.
PROMPT_LENGTHS = (5, 31, 32, 33, 95, 257, 700)

_SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 4096,
    # Large enough for the answer to depend on every layer's KV.
    "initializer_range": 0.08,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_GEMMA = {"head_dim": 64, "query_pre_attn_scalar": 64, "sliding_window": 64}
_GEMMA2 = _GEMMA | {"model_type": "gemma2", "attn_logit_softcapping": None}
_KINDS = {
    "llama": {"model_type": "llama", "num_hidden_layers": 6, "head_dim": 64},
    # For benchmarks, in which the model is to take as little time as it can.
    "speck": {
        "model_type": "llama",
        "num_hidden_layers": 2,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
    },
    "gemma2": _GEMMA2 | {"num_hidden_layers": 6},
    "gemma2-42": _GEMMA2 | {"num_hidden_layers": 42},
    "gemma3": _GEMMA | {"model_type": "gemma3_text", "num_hidden_layers": 14},
    "gpt-oss": {
        "model_type": "gpt_oss",
        "num_hidden_layers": 6,
        "head_dim": 64,
        "sliding_window": 64,
        "intermediate_size": 384,  # vLLM wants TP x PP to divide it.
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
    },
    "mla": {
        "model_type": "deepseek_v3",
        "num_hidden_layers": 6,
        "first_k_dense_replace": 6,
        "num_key_value_heads": 8,
        "q_lora_rank": 64,
        "moe_intermediate_size": 64,
        "n_routed_experts": 8,
        "n_group": 2,
        "topk_group": 1,
        "num_experts_per_tok": 2,
    },
    "glm": {
        "model_type": "glm4_moe",
        "num_hidden_layers": 4,
        "head_dim": 64,
        # Every layer is dense, and so is a draft layer.
        "first_k_dense_replace": 5,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 128,
    },
    "granite": {
        "model_type": "granitemoehybrid",
        "num_hidden_layers": 6,
        "layer_types": ["mamba", "mamba", "attention"] * 2,
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "shared_intermediate_size": 256,
        "mamba_n_heads": 8,
        "mamba_d_head": 64,
        "mamba_d_state": 16,
        "mamba_n_groups": 2,
        "mamba_chunk_size": 32,
        "position_embedding_type": "nope",
    },
    "nemotron-h": {
        "model_type": "nemotron_h",
        "hybrid_override_pattern": "M-M*-M*-",
        "head_dim": 64,
        "mamba_num_heads": 8,
        "mamba_head_dim": 64,
        "ssm_state_size": 16,
        "n_groups": 2,
        "chunk_size": 32,
    },
    "qwen3-next": {
        "model_type": "qwen3_next",
        "num_hidden_layers": 6,
        "layer_types": ["linear_attention", "linear_attention", "full_attention"] * 2,
        "num_experts": 2,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 128,
        "shared_expert_intermediate_size": 128,
        "head_dim": 64,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 64,
        "linear_value_head_dim": 64,
    },
}
# For TP 2 and TP 3 alike.
_KINDS["llama-6-heads"] = _KINDS["llama"] | {
    "hidden_size": 384,
    "intermediate_size": 384,
    "num_attention_heads": 6,
    "num_key_value_heads": 6,
    "vocab_size": 1152,
}
# Its state is large enough for vLLM to choose the block size by it.
_KINDS["granite-wide"] = _KINDS["granite"] | {
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "mamba_d_state": 64,
}
_KINDS["glm-moe"] = _KINDS["glm"] | {"first_k_dense_replace": 1}
_KINDS["qwen3.5"] = _KINDS["qwen3-next"] | {
    "model_type": "qwen3_5_text",
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
_KINDS["mla-8"] = _KINDS["mla"] | {"num_hidden_layers": 8, "first_k_dense_replace": 8}
# vLLM's CPU kernels for these take nothing wider.
_BFLOAT16 = {"qwen3-next"}
# For logprobs, by whether the engine computes in bfloat16. In float32 only the order
# of additions differs from transformers.
_TOLERANCE = {False: 2e-3, True: 0.15}
_ENGINE_ARGS = {
    "qwen3-next": ["--dtype=bfloat16"],
    "mla": [
        "--attention-backend=CPU_MLA",
        '--compilation-config={"custom_ops": ["none"]}',
    ],
}
_ENGINE_ARGS["mla-8"] = _ENGINE_ARGS["mla"]
if ON_0_10:
    for _kind in ("gemma2", "gemma2-42"):
        _KINDS[_kind] |= {"hidden_act": "gelu_pytorch_tanh"}
    # That release counts the prompt tokens that it did not compute only per request.
    _ENGINE_ARGS = dict.fromkeys(
        _KINDS, ("--enable-prompt-tokens-details", "--swap-space=0")
    )


class Case(NamedTuple):
    """A prompt, with its greedy continuation."""

    prompt: list
    tokens: list
    logprobs: list
    tolerance: float = _TOLERANCE[False]


class Model(NamedTuple):
    path: Path
    cases: list
    engine_args: tuple = ()


def random_prompt(length, seed):
    return random.Random(seed).choices(range(3, VOCABULARY), k=length)


def greedy(model, prompt, count=NEW_TOKENS, margin=0.0):
    """The continuation by transformers, recomputed for each token with no KV cache.

    It is None if some token leads the next best by less than `margin`.
    """
    import torch

    tokens, logprobs = [], []
    with torch.inference_mode():
        for _ in range(count):
            logits = model(torch.tensor([prompt + tokens]), use_cache=False).logits
            (logprob, second), (token, _) = logits[0, -1].log_softmax(-1).topk(2)
            if logprob - second < margin:
                return None
            tokens.append(token.item())
            logprobs.append(logprob.item())
    return Case(prompt, tokens, logprobs)


def generated(kind):
    """The test model of a kind."""
    tolerance = _TOLERANCE[kind in _BFLOAT16]

    def build(folder):
        import torch
        import transformers

        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(**_SHAPE | _KINDS[kind])
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        if kind in _BFLOAT16:
            for weights in model.parameters():
                weights.data = weights.data.bfloat16().float()
        model.save_pretrained(folder)
        cases = []
        for length in PROMPT_LENGTHS:
            prompts = (random_prompt(length, seed) for seed in itertools.count(length))
            found = (greedy(model, prompt, margin=tolerance) for prompt in prompts)
            cases.append(next(filter(None, found))._replace(tolerance=tolerance))
        (folder / "cases.json").write_text(json.dumps(cases))

    recipe = [_SHAPE, _KINDS[kind], PROMPT_LENGTHS, NEW_TOKENS, tolerance]
    inputs = [repr(recipe), inspect.getsource(build), inspect.getsource(greedy)]
    inputs.append(VLLM_VERSION)  # Each has its own transformers.
    folder = cached(f"model-{kind}", inputs, build)
    cases = json.loads((folder / "cases.json").read_text())
    return Model(folder, [Case(*case) for case in cases], _ENGINE_ARGS.get(kind, ()))


def reference(model):
    """The model as transformers runs it."""
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(model.path).eval()


def fine_tuned(model):
    """The same model, with other weights and so other answers."""

    def build(folder):
        import torch

        torch.manual_seed(1)
        tuned = reference(model)
        for weights in tuned.parameters():
            weights.data += 0.3 * weights.data.std() * torch.randn_like(weights)
        tuned.save_pretrained(folder)

    folder = cached("model-tuned", [model.path.name, inspect.getsource(build)], build)
    tuned = model._replace(path=folder)
    return tuned._replace(cases=longer_cases(tuned, NEW_TOKENS))


def longer_cases(model, count):
    """A model's cases, continued for more tokens."""
    truth = reference(model)
    return [greedy(truth, case.prompt, count) for case in model.cases]


def with_tokenizer(model):
    """The same model, with a byte-level BPE tokenizer and a chat template."""

    def build(folder):
        from tokenizers import ByteLevelBPETokenizer
        from transformers import PreTrainedTokenizerFast

        # Its merges are learnt from any English at hand, and fill the vocabulary.
        bpe, special = ByteLevelBPETokenizer(), ["<pad>", "<s>", "</s>"]
        text = (CHECKOUT / "LICENSE").read_text().split("\n")
        bpe.train_from_iterator(text, VOCABULARY, 1, False, special)
        PreTrainedTokenizerFast(
            tokenizer_object=bpe._tokenizer,
            chat_template="{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}",
            **dict(zip(["pad_token", "bos_token", "eos_token"], special)),
        ).save_pretrained(folder)
        weights = reference(model)
        # It never ends an answer by itself.
        weights.lm_head.weight.data[: len(special)] = 0
        weights.save_pretrained(folder)

    inputs = [model.path.name, inspect.getsource(build)]
    return Model(cached("model-with-tokenizer", inputs, build), [], model.engine_args)


def pooling_args(folder):
    """For serving embeddings, which needs a tokenizer though prompts are token ids."""
    from tokenizers import Tokenizer
    from tokenizers.models import WordLevel
    from transformers import PreTrainedTokenizerFast

    words = WordLevel({str(i): i for i in range(VOCABULARY)}, unk_token="0")
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words)).save_pretrained(folder)
    args = ["--runner=pooling", "--convert=embed", "--kv-cache-memory-bytes=128M"]
    return [*args, "--no-skip-tokenizer-init", f"--tokenizer={folder}"]
