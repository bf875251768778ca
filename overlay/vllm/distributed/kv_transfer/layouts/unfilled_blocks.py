# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Keeps a block that a load has filled only in part out of the prefix cache.

A producer keeps a window from the start of one of its own blocks. If the consumer's
blocks are larger, its first one begins earlier, with tokens that nobody can send:

    producer          | . . | w w | w w | w w |
    consumer    | ?   ?   ?   w w | w w   w w |

The request does not attend to them. A later one with a shorter prefix would.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from vllm.config import get_current_vllm_config_or_none

if TYPE_CHECKING:
    from vllm.v1.core.kv_cache_manager import KVCacheManager


class UnfilledBlocks(NamedTuple):
    """All but the last `num_whole` blocks of a request in one KV cache group."""

    request_id: str
    group_id: int
    num_whole: int


def never_cache(manager: "KVCacheManager", reports: Iterable[UnfilledBlocks]) -> None:
    """Call before the loads end, which is when their blocks are cached."""
    for request_id, group_id, num_whole in reports:
        group = manager.coordinator.single_type_managers[group_id]
        if blocks := group.req_to_blocks.get(request_id):
            # Caching resumes after this many blocks.
            group.num_cached_block[request_id] = max(
                group.num_cached_block.get(request_id, 0), len(blocks) - num_whole
            )


def has_sibling_connector() -> bool:
    """For a connector that is being built: whether it is one of several."""
    config = get_current_vllm_config_or_none()
    transfer = config.kv_transfer_config if config else None
    return transfer is not None and transfer.kv_connector == "MultiConnector"


def check_fills_window(layer: str, size: int, remote_size: int) -> None:
    """For a consumer with a sibling connector, which may store any of its blocks.

    Raises:
        NotImplementedError: If a load can leave one of the layer's blocks unfilled.

    """
    if remote_size % size:
        raise NotImplementedError(
            f"The window of {layer} has blocks of {size} tokens here and "
            f"{remote_size} on the producer, so a load may fill one only in part, and "
            "another connector could store it. Use NIXL without MultiConnector here, "
            "or give both engines one --block-size and one tensor parallel size."
        )
