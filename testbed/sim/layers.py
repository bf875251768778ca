"""One rank's share of a layer: its cache spec, and a checksum for a forward pass.

`forward` writes the new tokens' KV and returns whether the earlier KV was right.
"""

import functools
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.mamba import mamba_utils
from vllm.v1.attention.backend import MultipleOf
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    KVCacheLayout,
    MambaSpec,
    MLAAttentionSpec,
    get_kv_quant_mode,
)

PRIME = 2**31 - 1


def _mix(*numbers):
    value = 0
    for number in numbers:
        value = (value + number + 1) * 48_271 % PRIME
    return value.astype(np.int32)


class Context(NamedTuple):
    """A rank's share of the tokens under decode context parallelism."""

    size: int = 1
    rank: int = 0
    interleave: int = 1

    def places(self, positions):
        """Those that this rank holds, and the place of each among them."""
        turns, within = np.divmod(positions, self.interleave)
        rounds, owner = np.divmod(turns, self.size)
        is_held = owner == self.rank % self.size
        return positions[is_held], (rounds * self.interleave + within)[is_held]


@functools.cache
def _backend(name, kernel_block):
    class Backend(CPUAttentionBackend):
        @staticmethod
        def get_name():
            return name

        @staticmethod
        def get_supported_kernel_block_sizes(kv_cache_spec=None):
            return [kernel_block or MultipleOf(8)]

        @classmethod
        def supported_kv_cache_layouts(cls):
            first = KVCacheLayout.LBHNC, KVCacheLayout.BLHNC
            return tuple(dict.fromkeys([*first, *KVCacheLayout]))

    return Backend


class AttentionLayer(AttentionLayerBase):
    kv_cache_dtype = "auto"

    def __init__(self, index, heads, window, chunk, model):
        self.index, self.heads, self.window = index, np.array(heads), window
        self.chunk, self.mla, self.head_size = chunk, model.uses_mla, model.head_size
        self.backend, self.kernel_block = model.backend, model.kernel_block
        self.by_column = model.by_column

    def get_attn_backend(self):
        return _backend(self.backend, self.kernel_block)

    def get_kv_cache_config(self, vllm_config):
        spec = (MLAAttentionSpec if self.mla else AttentionSpec)(
            block_size=vllm_config.cache_config.block_size,
            num_kv_heads=len(self.heads),
            head_size=self.head_size * (2 if self.mla else 1),
            dtype=torch.float32,
            kv_quant_mode=get_kv_quant_mode(self.kv_cache_dtype),
        )
        if self.window:
            config = managers.SlidingWindowManager.layer_config(
                spec, sliding_window=self.window
            )
        elif self.chunk:
            config = managers.ChunkedLocalAttentionManager.layer_config(
                spec, attention_chunk_size=self.chunk
            )
        else:
            config = managers.FullAttentionManager.layer_config(spec)
        return replace(config, is_draft=self.is_draft_layer)

    def _halves(self, pages):
        """Views of the keys and the values, each as block, head, token, channel."""
        count, heads, rows, width = pages.shape
        if not self.by_column:
            return np.split(pages, 2, axis=3)
        keys, values = np.moveaxis(pages.reshape(count, heads, 2, -1), 2, 0)
        return (
            keys.reshape(count, heads, width // 2, rows).swapaxes(2, 3),
            values.reshape(count, heads, rows, width // 2),
        )

    def forward(self, cache, block_ids, block_size, hashes, computed, context):
        pages = cache.view(torch.int32).numpy()  # kernel block, head, token, channel
        first = max(0, computed - self.window + 1) if self.window else 0
        if self.chunk:
            first = computed - computed % self.chunk
        positions, places = context.places(np.arange(first, len(hashes)))
        block, offset = np.divmod(places, block_size)
        rows = np.array(block_ids)[block] * block_size + offset
        blocks, slots = np.divmod(rows, pages.shape[2])
        kv = _mix(
            hashes[positions, None, None],
            self.index,
            self.heads[:, None],
            np.arange(pages.shape[3]),
        )
        old, right = np.count_nonzero(positions < computed), True
        for stored, half in zip(self._halves(pages), np.split(kv, 2, axis=2)):
            right &= np.array_equal(stored[blocks[:old], :, slots[:old]], half[:old])
            stored[blocks[old:], :, slots[old:]] = half[old:]
        return right


class StateLayer(AttentionLayerBase):
    """Mamba2 or GDN: three convolution states and a recurrent one, each sharded."""

    _CONV_ROWS = 3

    def __init__(self, index, gdn, tp_rank, tp_size, attention, model):
        self.index, self.attention, heads = index, attention, model.state_heads
        self.dim_first = dim_first = model.dim_first
        kinds = MambaAttentionBackendEnum
        self.kind = kinds.GDN_ATTN if gdn else kinds.MAMBA2
        channels = (heads, heads, 2 * heads) if gdn else (2 * heads, heads, heads)
        self.parts = {name: n // tp_size for name, n in zip("abc", channels)}
        sizes = [*(n * self._CONV_ROWS for n in channels), heads * 2 * 2]
        whole = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
        *convs, recurrent = (np.split(part, tp_size)[tp_rank] for part in whole)
        conv = np.concatenate(convs).reshape(-1, self._CONV_ROWS)
        conv = conv if dim_first else conv.T
        self.shapes = (conv.shape, (heads // tp_size, 2, 2))
        # For each of this rank's numbers, its place in the unsharded state.
        self.places = np.concatenate([conv.ravel(), recurrent])

    def get_attn_backend(self):
        return self.kind.get_class()

    def get_kv_cache_config(self, vllm_config):
        caching = vllm_config.cache_config.enable_prefix_caching
        page = self.attention.get_kv_cache_config(vllm_config).spec
        spec = MambaSpec(
            shapes=self.shapes,
            dtypes=(torch.float32, torch.float32),
            block_size=page.block_size
            if caching
            else vllm_config.model_config.max_model_len,
            page_size_padded=page.page_size_bytes,
            mamba_type=self.kind,
        )
        spec = mamba_utils.create_conv_temporal_state_spec(
            spec, self.parts, self.dim_first
        )
        return managers.MambaManager.layer_config(spec, enable_prefix_caching=caching)

    def forward(self, cache, block_ids, block_size, hashes, computed, context):
        def state(length):
            page = cache[block_ids[(length - 1) // block_size]].flatten()
            stored = page.view(torch.int32).numpy()[: len(self.places)]
            return stored, _mix(hashes[length - 1], self.index, self.places)

        right = not computed or np.array_equal(*state(computed))
        stored, new = state(len(hashes))
        stored[:] = new
        return right
