# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Pairs KV blocks by layer when a peer puts its layers in other cache groups.

Block ids are listed per cache group. Groups of one kind list blocks for the same
token positions, so a transfer is planned on positions, and each layer's positions
become the peer's block ids only at the end.
"""

from collections.abc import Mapping, Sequence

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
    """A peer's block ids, where a local group's layers are in several of its groups.

    Attributes:
        positions: For each of the peer's groups, stand-in block ids counting from 0.

    """

    def __init__(
        self, block_ids: Sequence[Sequence[int]], stand_ins: Sequence[int]
    ) -> None:
        """Take the peer's lists for one request.

        Args:
            block_ids: The peer's kernel block ids, for each of its groups.
            stand_ins: For each local group, the peer's group to plan it against.

        """
        self._block_ids = [np.asarray(ids, dtype=np.int32) for ids in block_ids]
        self._stand_ins = stand_ins
        self.positions = [list(range(len(ids))) for ids in block_ids]

    def resolve(
        self,
        positions: Sequence[Sequence[int]],
        range_groups: Mapping[int, Sequence[int]],
    ) -> list[np.ndarray]:
        """Turn the positions to transfer into the peer's block ids.

        Args:
            positions: For each local group, what is left of its stand-in's positions.
            range_groups: For each local group, the peer's group of each byte range.

        Returns:
            For each local group, a row of block ids per byte range.

        Raises:
            ValueError: If lists that must cover the same tokens differ in length.

        """
        resolved = []
        for group, wanted in enumerate(positions):
            sources = range_groups.get(group, ())
            rows = {}
            for source in set(sources):
                ids, planned = (
                    self._block_ids[g] for g in (source, self._stand_ins[group])
                )
                if len(ids) != len(planned):
                    raise ValueError(
                        f"Groups of one kind list {len(planned)} and {len(ids)} blocks."
                    )
                rows[source] = ids[np.asarray(wanted, dtype=np.intp)]
            resolved.append(np.array([rows[s] for s in sources], dtype=np.int32))
        return resolved
