"""What a real layer's cache must hold: a checksum of the tokens in every byte.

A rank's share is worked out from the same layer at TP 1, and not from what the
connector is told about it.
"""

import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from vllm.v1.core.single_type_kv_cache_manager import CircularBufferManager
from vllm.v1.kv_cache_interface import MambaSpec


@dataclass
class Share:
    """One rank's part of one layer. `whole` is the layer's spec at TP 1."""

    name: str
    spec: Any
    whole: Any
    group: Any
    cache: torch.Tensor
    rank: int
    tp: int

    @property
    def salt(self) -> int:
        return zlib.crc32(self.name.encode())

    def forward(self, blocks: list[int], hashes: np.ndarray, computed: int) -> bool:
        """Write the new tokens' KV. Returns whether the earlier KV was right."""
        if not isinstance(self.spec, MambaSpec):
            return _attend(self, np.array(blocks), hashes + self.salt, computed)
        size, last = self.group.block_size, computed - 1
        is_right = not computed or np.array_equal(
            *_state(self, blocks[last // size], hashes[last])
        )
        self.write_state(blocks[(len(hashes) - 1) // size], hashes[-1])
        return is_right

    def write_state(self, block: int, prefix_hash: int) -> None:
        page, value = _state(self, block, prefix_hash)
        page[:] = value

    def held(self, count: int, total: int) -> np.ndarray:
        """Which `count` of the layer's `total` heads or channels are this rank's."""
        return self.rank * (total // count) // self.tp * count + np.arange(count)


def _bytes(seeds: np.ndarray, width: int) -> np.ndarray:
    """An added axis of `width` bytes for each seed."""
    words = np.arange(-(-width // 4), dtype=np.uint32) * np.uint32(0x01010101 + 2**13)
    mixed = seeds.astype(np.uint32) * np.uint32(0x9E3779B1)
    return (mixed[..., None] + words).view(np.uint8)[..., :width]


def _first_token_read(share: Share, computed: int, is_ring: bool) -> int:
    params = share.group.manager_config.params
    if is_ring:
        # A ring holds the tokens of the pool that is still open.
        return computed - computed % share.spec.block_size
    if window := getattr(params, "sliding_window", None):
        return max(0, computed - window + 1)
    return 0


def _attend(
    share: Share, blocks: np.ndarray, hashes: np.ndarray, computed: int
) -> bool:
    spec, pages = share.spec, share.cache.view(torch.uint8).numpy()
    _, num_heads, rows_per_page, width = pages.shape
    is_ring = issubclass(share.group.manager_cls, CircularBufferManager)
    heads = share.held(num_heads, share.whole.num_heads) * 7919
    if spec.dtype == torch.uint8:
        # Such a page may keep its scales apart from its rows, so it cannot be cut.
        heads += rows_per_page * 104_729
    tokens_per_row = int(spec.tokens_per_state)

    def rows(start: int, end: int) -> tuple[Any, np.ndarray]:
        """Where the rows that these tokens complete are, and their bytes."""
        numbers = np.arange(start // tokens_per_row, end // tokens_per_row)
        block, offset = np.divmod(numbers, spec.num_states)
        slots = blocks[block * (not is_ring)] * spec.num_states + offset
        page, row = np.divmod(slots, rows_per_page)
        seeds = hashes[(numbers + 1) * tokens_per_row - 1, None] + heads
        return (page, slice(None), row), _bytes(seeds, width)

    place, expected = rows(_first_token_read(share, computed, is_ring), computed)
    is_right = np.array_equal(pages[place], expected)
    kept_from = len(hashes) - spec.block_size if is_ring else 0
    place, values = rows(max(computed, kept_from), len(hashes))
    pages[place] = values
    return is_right


def _state_places(share: Share) -> list[np.ndarray]:
    """For each state, numbers for where this rank's pieces are in the whole."""
    spec, whole = share.spec, share.whole
    if spec.shapes == whole.shapes:
        return [np.arange(np.prod(shape)).reshape(shape) for shape in spec.shapes]
    conv, totals = spec.components["conv"], dict(whole.components["conv"].parts)
    channels = np.concatenate(
        [
            share.held(count, totals[name]) + (index << 20)
            for index, (name, count) in enumerate(conv.parts)
        ]
    )
    window = channels[:, None] * conv.state_len + np.arange(conv.state_len)
    heads = share.held(spec.shapes[1][0], whole.shapes[1][0])
    return [window if conv.dim_first else window.T, heads + (1 << 28)]


def _state(share: Share, block: int, prefix_hash: int) -> tuple[np.ndarray, np.ndarray]:
    """The bytes that a block has, and those of the state after a prefix."""
    spec, seed = share.spec, prefix_hash + share.salt
    parts = [
        _bytes(places + seed, np.prod(shape) * dtype.itemsize // places.size).ravel()
        for places, shape, dtype in zip(_state_places(share), spec.shapes, spec.dtypes)
    ]
    value = np.concatenate(parts)
    return share.cache[block].flatten().view(torch.uint8).numpy()[: value.size], value
