"""The stand-in for a model: its layers, its KV and its tokens."""

import functools
from dataclasses import dataclass

import numpy as np
import torch
import transformers

from tests.testbed.cache import cached
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.kv_cache_interface import AttentionSpec

VOCABULARY = 1000
# What the model samples after it has read wrong KV.
WRONG_TOKEN = 0
WINDOW = 64
_HEAD_SIZE = 4
_PRIME = 2**31 - 1


def prefix_hashes(tokens):
    """For each position, a number that depends on all tokens up to it."""
    hashes, value = [], 1
    for token in tokens:
        value = (value * 1_000_003 + token) % _PRIME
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


def _mix(*numbers):
    value = 0
    for number in numbers:
        value = (value + number + 1) * 48_271 % _PRIME
    return value.astype(np.int32)


class AttentionLayer(AttentionLayerBase):
    """One rank's share of an attention layer."""

    def __init__(self, index, heads, window=None):
        self.index, self.heads, self.window = index, np.array(heads), window

    def get_attn_backend(self):
        return CPUAttentionBackend

    def get_kv_cache_config(self, vllm_config):
        spec = AttentionSpec(
            block_size=vllm_config.cache_config.block_size,
            num_kv_heads=len(self.heads),
            head_size=_HEAD_SIZE,
            dtype=torch.float32,
        )
        if self.window:
            return managers.SlidingWindowManager.layer_config(
                spec, sliding_window=self.window
            )
        return managers.FullAttentionManager.layer_config(spec)

    def forward(self, cache, block_ids, hashes, computed):
        """Write the new tokens' KV. Returns whether the earlier KV was right."""
        pages = cache.view(torch.int32).numpy()  # block, head, token, channel
        first = max(0, computed - self.window + 1) if self.window else 0
        positions = np.arange(first, len(hashes))
        blocks = np.array(block_ids)[positions // pages.shape[2]]
        slots = positions % pages.shape[2]
        kv = _mix(
            hashes[positions, None, None],
            self.index,
            self.heads[:, None],
            np.arange(pages.shape[3]),
        )
        old = computed - first
        right = np.array_equal(pages[blocks[:old], :, slots[:old]], kv[:old])
        pages[blocks[old:], :, slots[old:]] = kv[old:]
        return right


@dataclass(frozen=True)
class Model:
    """A model by its pattern: a letter per layer, F for full attention and S for a
    sliding window."""

    pattern: str
    kv_heads: int = 4

    def layers(self, indices, tp_rank, tp_size):
        """One worker's layers by name."""
        first = tp_rank * self.kv_heads // tp_size
        heads = range(first, first + max(1, self.kv_heads // tp_size))
        return {
            f"model.layers.{i}.attn": AttentionLayer(
                i, heads, WINDOW if self.pattern[i] == "S" else None
            )
            for i in indices
        }

    @property
    def folder(self):
        """Holds a `config.json` of this shape, for vLLM's own configuration."""
        return _config_folder(len(self.pattern), self.kv_heads)


@functools.cache
def _config_folder(layers, kv_heads):
    config = transformers.LlamaConfig(
        architectures=["LlamaForCausalLM"],
        vocab_size=VOCABULARY,
        hidden_size=512,
        num_attention_heads=8,
        num_hidden_layers=layers,
        num_key_value_heads=kv_heads,
    )
    return cached("shape", [config.to_json_string()], config.save_pretrained)
