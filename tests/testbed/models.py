"""Small models with random weights, and the answers that transformers gives."""

import json
import random
from pathlib import Path
from typing import NamedTuple

from tests.testbed.cache import cached

VOCABULARY = 1024
NEW_TOKENS = 8
# Below, at and above a 32-token block; several blocks; more than one batch.
PROMPT_LENGTHS = (5, 31, 32, 33, 100, 257, 700)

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
_KINDS = {
    "llama": {"model_type": "llama", "num_hidden_layers": 6, "head_dim": 64},
}


class Case(NamedTuple):
    """A prompt, with its greedy continuation."""

    prompt: list
    tokens: list
    logprobs: list


class Model(NamedTuple):
    path: Path
    cases: list


def random_prompt(length, seed):
    return random.Random(seed).choices(range(3, VOCABULARY), k=length)


def greedy(model, prompt, count=NEW_TOKENS):
    """The continuation by transformers, recomputed for each token with no KV cache."""
    import torch

    tokens, logprobs = [], []
    with torch.inference_mode():
        for _ in range(count):
            logits = model(torch.tensor([prompt + tokens]), use_cache=False).logits
            logprob, token = logits[0, -1].log_softmax(-1).max(-1)
            tokens.append(token.item())
            logprobs.append(logprob.item())
    return Case(prompt, tokens, logprobs)


def generated(kind):
    """The test model of a kind."""

    def build(folder):
        import torch
        import transformers

        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(**_SHAPE | _KINDS[kind])
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        model.save_pretrained(folder)
        cases = [greedy(model, random_prompt(n, seed=n)) for n in PROMPT_LENGTHS]
        (folder / "cases.json").write_text(json.dumps(cases))

    folder = cached(f"model-{kind}", [Path(__file__)], build)
    cases = json.loads((folder / "cases.json").read_text())
    return Model(folder, [Case(*case) for case in cases])
