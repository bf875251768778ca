# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""How an engine's worker holds its KV, as plain data from which a plan is made."""

from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

from vllm.distributed.kv_transfer.layouts.page_encodings import PageEncoding
from vllm.v1.kv_cache_interface import KVCacheGroup, KVCacheSpec


class Pages(NamedTuple):
    """One layer's pages.

    Attributes:
        num_pages: How many there are.
        shapes: Those of their byte views, by component. Each starts `[B, H, N]`.

    """

    num_pages: int
    shapes: Mapping[str, tuple[int, ...]]

    @property
    def rows(self) -> int:
        return next(iter(self.shapes.values()))[2]


class Side(NamedTuple):
    """What any worker says of itself.

    Attributes:
        interleave: How many tokens each DCP rank takes in its turn.
        block_size: The tokens of a kernel's block.
        split: How many of those make one block, at most.
        group_block_sizes: For each cache group, the tokens of one block.
        groups: The cache group of each layer of the model, on any stage.
        pages: Those of each layer that this worker holds.
        encodings: How each of its attention layers stores a page.
        layout: The name of its KV cache layout.

    """

    engine_id: str
    tp_size: int | None
    dcp_size: int
    interleave: int
    block_size: int
    split: int
    group_block_sizes: Sequence[int]
    groups: Mapping[str, int]
    pages: Mapping[str, Pages]
    encodings: Mapping[str, PageEncoding]
    layout: str


class Planner(NamedTuple):
    """The worker that makes the plan, with what only it knows.

    Attributes:
        pulls: Whether it reads. If not, it takes part in pushes.
        cache_groups: Its KV cache groups.
        specs: Those of each layer of the model, on any stage.
        is_hybrid: Whether it needs the hybrid KV cache manager.
        reorderable: The layers whose pages it can put in order after a read.
        converts_layout: Whether it converts pages of another layout after a read.

    """

    side: Side
    pulls: bool
    cache_groups: Sequence[KVCacheGroup]
    specs: Mapping[str, KVCacheSpec]
    is_hybrid: bool = False
    reorderable: Set[str] = frozenset()
    converts_layout: bool = False
