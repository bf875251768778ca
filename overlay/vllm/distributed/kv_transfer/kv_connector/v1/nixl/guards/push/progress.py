# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Tells a push producer's workers which blocks each step completes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from vllm.distributed.kv_transfer.kv_checksum.checksum import kv_checksum_enabled
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.request import Request

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroup

# A prompt of one step gains only from the later stages' time, and pays for one more
# write. Below this many tokens, that is not worth it.
_MIN_TOKENS_IN_ONE_STEP = 1024


class Progress(NamedTuple):
    """What one step adds to a prefill.

    Attributes:
        restarts: Whether all earlier progress is void, as after a preemption.
        blocks: For each cache group, the further blocks whose KV is then final.

    """

    restarts: bool
    blocks: list[list[int]]


def grows(group: "KVCacheGroup") -> bool:
    """Whether a group keeps each block that it has filled, and never rewrites it."""
    return group.manager_cls is FullAttentionManager


def streams_kv(vllm_config: "VllmConfig", use_host_buffer: bool) -> bool:
    """Whether a push producer writes during its prefills."""
    config, sizes = vllm_config.kv_transfer_config, vllm_config.parallel_config
    assert config is not None
    return bool(config.get_setting("stream_kv", True)) and not (
        use_host_buffer
        # LIBFABRIC keeps a record of each write until its notification comes, and does
        # not say when the bytes of a write without one have landed.
        or config.get_from_extra_config("backends", ["UCX"]) != ["UCX"]
        or kv_checksum_enabled(vllm_config)
        or sizes.decode_context_parallel_size > 1
        or sizes.prefill_context_parallel_size > 1
    )


@dataclass
class _Told:
    num_preemptions: int
    num_scheduled: int = 0
    num_final: int = 0


class PrefillProgress:
    """The scheduler's unfinished prefills."""

    def __init__(
        self,
        vllm_config: "VllmConfig",
        kv_cache_config: "KVCacheConfig",
        manager: "KVCacheManager",
    ) -> None:
        self._config, self._manager = kv_cache_config, manager
        self._has_stages = vllm_config.parallel_config.pipeline_parallel_size > 1
        # A draft's KV depends on the tokens ahead, so the next step may rewrite it.
        drafts = vllm_config.num_speculative_tokens
        self._margin = drafts + 1 if drafts else 0
        self._requests: dict[str, Request] = {}
        self._told: dict[str, _Told] = {}

    def add(self, request: Request) -> None:
        self._requests[request.request_id] = request

    def remove(self, request: Request) -> None:
        self._requests.pop(request.request_id, None)
        self._told.pop(request.request_id, None)

    def on_step(self, num_scheduled_tokens: Mapping[str, int]) -> dict[str, Progress]:
        """Call before the step's tokens are added to `num_computed_tokens`."""
        news = {}
        for request_id in self._requests.keys() & num_scheduled_tokens.keys():
            request = self._requests[request_id]
            if progress := self._advance(request, num_scheduled_tokens[request_id]):
                news[request_id] = progress
        return news

    def _advance(self, request: Request, count: int) -> Progress | None:
        start, last = request.num_computed_tokens, request.num_prompt_tokens - 1
        told = self._told.get(request.request_id)
        is_worth_it = self._has_stages and count >= _MIN_TOKENS_IN_ONE_STEP
        if told is None and start + count > last and not is_worth_it:
            return None
        restarts = (
            told is None
            or told.num_preemptions != request.num_preemptions
            # Another connector's load has failed, so its tokens are computed after all.
            or start < min(told.num_scheduled, last)
        )
        if told is None or restarts:
            told = self._told[request.request_id] = _Told(request.num_preemptions)
        # The block of the last token goes with the last write.
        before = told.num_final
        told.num_scheduled = start + count
        told.num_final = max(before, min(start + count, last) - self._margin)
        held = self._manager.get_blocks(request.request_id).blocks
        blocks = []
        for index, group in zip(
            self._config.transfer_group_ids, self._config.transfer_groups
        ):
            new = slice(before // group.block_size, told.num_final // group.block_size)
            final = held[index][new] if grows(group) else ()
            blocks.append([block.block_id for block in final])
        return Progress(restarts, blocks) if restarts or any(blocks) else None
