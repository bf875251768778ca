# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Pairs KV blocks by layer when a peer puts its layers in other cache groups.

Block ids are listed per cache group. Groups of one kind list blocks for the same
token positions, so a layer's blocks pair whichever group of its kind it is in.
"""

from collections.abc import Mapping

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


def splits_a_group(local: Mapping[str, int], remote: Mapping[str, int]) -> bool:
    """Whether the layers of one local group are in several of the peer's, given the
    group of each layer. One list of blocks then pairs with several."""
    pairs = {(group, remote[name]) for name, group in local.items() if name in remote}
    return len(pairs) > len(dict(pairs))
