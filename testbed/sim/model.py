"""The stand-in for a model: its shape and its tokens."""

import functools
from dataclasses import dataclass

import numpy as np
import transformers

from testbed.setup.cache import cached
from testbed.sim.layers import PRIME, AttentionLayer, StateLayer
from testbed.sim.worker import Worker

VOCABULARY = 1000
# What the model samples after it has read wrong KV.
WRONG_TOKEN = 0
WINDOW = 64
BLOCK_SIZE = 32


def prefix_hashes(tokens):
    """For each position, a number that depends on all tokens up to it."""
    hashes, value = [], 1
    for token in tokens:
        value = (value * 1_000_003 + token) % PRIME
        hashes.append(value)
    return np.array(hashes, dtype=np.int64)


def next_token(tokens):
    return 1 + int(prefix_hashes(tokens)[-1]) % (VOCABULARY - 1)


def answer(prompt, count):
    """The right continuation."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


@dataclass(frozen=True)
class Model:
    """A model by its pattern, a letter per layer.

    F is full attention and S a sliding window; L and W are the same with MLA. C is
    attention within chunks of the window's size. M is Mamba2, G is GDN, and `-` is a
    layer with no KV.

    Attributes:
        draft: The pattern of a draft model, which the last stage holds.
        kernel_block: The only block size that the attention kernel takes, if any.
        dim_first: Whether a convolution state has the layout DS. A GPU's default is SD.
        backend: The name under which the attention layers' backend goes.
        by_column: Whether a page holds its keys by column and then its values, as
            those of CPU_ATTN do.
        window_heads: The KV heads of the windows, if they are not `kv_heads`. vLLM
            then gives the two kinds of layer unequal block sizes.
        state_heads: The heads of a recurrent state.
    """

    pattern: str
    kv_heads: int = 4
    draft: str = ""
    kernel_block: int | None = None
    window: int = WINDOW
    head_size: int = 4
    dim_first: bool = False
    backend: str = "TRITON_ATTN"
    by_column: bool = False
    window_heads: int | None = None
    state_heads: int = 8

    worker_class = Worker

    @property
    def engine_args(self):
        return {
            "block_size": BLOCK_SIZE,
            "dtype": "float32",
            "enable_prefix_caching": True,
            "max_model_len": 512,
            "max_num_batched_tokens": 256,
        }

    def adjust(self, config):
        """Say what the `config.json` of a Llama cannot."""
        config.model_config.model_arch_config.is_deepseek_mla = self.uses_mla

    @property
    def has_state(self):
        return bool(set(self.pattern) & set("MG"))

    @property
    def uses_mla(self):
        return bool(set(self.pattern) & set("LW"))

    def layers(self, span, is_last, tp_rank, tp_size):
        """One worker's layers by name."""
        letters = self.pattern + self.draft
        drafts = range(len(self.pattern), len(letters)) if is_last else ()

        def attention(index):
            window = self.window if letters[index] in "SW" else None
            chunk = self.window if letters[index] == "C" else None
            total = (window and self.window_heads) or self.kv_heads
            total = 1 if self.uses_mla else total
            first = tp_rank * total // tp_size
            heads = range(first, first + max(1, total // tp_size))
            return AttentionLayer(index, heads, window, chunk, self)

        layers = {}
        for i in [*span, *drafts]:
            if letters[i] in "MG":
                gdn, page = letters[i] == "G", attention(i)
                layer = StateLayer(i, gdn, tp_rank, tp_size, page, self)
            else:
                layer = attention(i)
            layer.is_draft_layer = i in drafts
            if letters[i] != "-":
                layers[f"model.layers.{i}.mixer"] = layer
        return layers

    @property
    def folder(self):
        """Holds a `config.json` of this shape, for vLLM's own configuration."""
        return _config_folder(len(self.pattern), self.kv_heads)


@functools.cache
def _config_folder(layers, kv_heads):
    config = transformers.LlamaConfig(
        architectures=["LlamaForCausalLM"],
        vocab_size=VOCABULARY,
        hidden_size=24 * 64,
        num_attention_heads=24,
        num_hidden_layers=layers,
        num_key_value_heads=kv_heads,
    )
    return cached("shape", [config.to_json_string()], config.save_pretrained)
