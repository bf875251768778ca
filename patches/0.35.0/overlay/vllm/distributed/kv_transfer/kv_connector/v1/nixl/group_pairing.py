# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Pairs KV blocks by layer when a peer puts its layers in other cache groups.

Block ids are listed per cache group. Groups of one kind list blocks for the same
token positions, so a transfer is planned on positions, in the local groups, and
each layer's positions become the peer's block ids only at the end.
"""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from vllm.v1.kv_cache_interface import KVCacheGroup


def group_kind(group: KVCacheGroup) -> str:
    """Name what decides which token positions a group keeps blocks for."""
    params = group.manager_config.params
    spans = (getattr(params, name, 0) for name in _SPAN_PARAMS)
    return " ".join([group.manager_cls.__name__, *(str(n) for n in spans if n)])


_SPAN_PARAMS = ("sliding_window", "attention_chunk_size", "rswa_window")


def check_same_kinds(local: Mapping[str, str], remote: Mapping[str, str]) -> None:
    """Require one kind of cache for each layer that both sides hold."""
    for name in sorted(local.keys() & remote.keys()):
        if local[name] != remote[name]:
            raise ValueError(
                f"KV layer {name} is cached by {local[name]} here but by "
                f"{remote[name]} on the remote engine. Use the same model "
                "configuration on both sides."
            )


class RegroupedBlocks:
    """A peer's block ids, seen through the local cache groups.

    Attributes:
        positions: For each local group, stand-in block ids counting from 0. Empty
            for a group with no layer to transfer.

    """

    def __init__(
        self,
        block_ids: Sequence[Sequence[int]],
        group_pairs: Iterable[tuple[int, int]],
        kernel_blocks_per_block: Sequence[int],
    ) -> None:
        """Take the peer's lists for one request.

        Args:
            block_ids: The peer's block ids, for each of its groups.
            group_pairs: The local and the peer's group of each layer to transfer.
            kernel_blocks_per_block: How the peer splits a block, by local group.

        Raises:
            ValueError: If lists that must cover the same tokens differ in length.

        """
        self._block_ids = [np.asarray(ids, dtype=np.int64) for ids in block_ids]
        self._splits = kernel_blocks_per_block
        lengths: dict[int, int] = {}
        for local, remote in group_pairs:
            count = len(block_ids[remote])
            if lengths.setdefault(local, count) != count:
                raise ValueError(
                    f"groups of one kind list {lengths[local]} and {count} blocks"
                )
        self.positions = [
            list(range(lengths.get(group, 0))) for group in range(len(self._splits))
        ]

    def resolve(
        self,
        positions: Sequence[Sequence[int]],
        groups: Sequence[int],
        remote_groups: Sequence[int],
    ) -> list[np.ndarray]:
        """Turn the kernel-block positions to transfer into the peer's block ids.

        Args:
            positions: What is left of `positions`, split and trimmed.
            groups: The local group of each pair of regions.
            remote_groups: The peer's group of each pair of regions.

        Returns:
            For each local group, a row of block ids per pair of regions in it.

        """
        resolved = []
        for group, (wanted, split) in enumerate(zip(positions, self._splits)):
            block, part = np.divmod(np.asarray(wanted, dtype=np.int64), split)
            sources = [r for g, r in zip(groups, remote_groups) if g == group]
            rows = {r: self._block_ids[r][block] * split + part for r in set(sources)}
            resolved.append(np.array([rows[r] for r in sources], dtype=np.int64))
        return resolved
