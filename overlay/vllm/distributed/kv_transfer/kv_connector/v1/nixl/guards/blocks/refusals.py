# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Fails the requests for which stuck blocks leave no room.

Such a request would wait for as long as a peer stays frozen, and the scheduler lets
no other pass it.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.blocks.quarantine import (
    BlockQuarantine,
)
from vllm.logger import init_logger
from vllm.outputs import RequestError

if TYPE_CHECKING:
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.request import Request

logger = init_logger(__name__)


class Refusals:
    """The scheduler's waiting requests that are to end with an error."""

    def __init__(
        self,
        manager: "KVCacheManager",
        quarantine: BlockQuarantine,
        count_failure: Callable[[str], None],
    ) -> None:
        self._manager, self._quarantine = manager, quarantine
        self._count_failure = count_failure
        self._errors: dict[str, RequestError] = {}

    def explain(self) -> str | None:
        """What keeps blocks out of the pool, for the operator."""
        if not self._quarantine.stuck:
            return None
        peers = ", ".join(sorted(self._quarantine.stuck_addresses))
        return (
            f"{self._quarantine.num_stuck_blocks} KV cache blocks are in quarantine, "
            f"because transfers with {peers} are stuck and may still use them"
        )

    def blocks_needed(
        self, request: "Request", num_computed_tokens: int, is_load: bool = False
    ) -> int:
        """The blocks for all of a request's tokens, if it starts from that many."""
        num_tokens = min(request.num_tokens, self._manager.max_model_len)
        needed: int = self._manager.coordinator.get_num_blocks_to_allocate(
            request_id=request.request_id,
            num_tokens=num_tokens,
            new_computed_blocks=self._manager.empty_kv_cache_blocks.blocks,
            num_encoder_tokens=0,
            total_computed_tokens=num_computed_tokens,
            num_local_computed_tokens=0,
            num_tokens_main_model=num_tokens,
            # A prefill recycles the blocks of a window, but a load does not.
            apply_admission_cap=not is_load,
            prefill_end=request.num_prompt_tokens,
            num_prompt_tokens=request.num_prompt_tokens,
        )
        return needed

    def check_room(self, request: "Request", num_computed_tokens: int) -> bool:
        """Refuse a request that is larger than the rest of the pool. Returns
        whether it may go on."""
        if stuck := self._quarantine.num_stuck_blocks:
            # Less the null block.
            room = self._manager.block_pool.num_gpu_blocks - 1 - stuck
            if self.blocks_needed(request, num_computed_tokens) > room:
                self._refuse_for_room(request)
        return request.request_id not in self._errors

    def on_out_of_blocks(self, request: "Request") -> None:
        """Refuse it if no other request has blocks to give back. `check_room` does
        not know of the few that the scheduler keeps in reserve."""
        if stuck := self._quarantine.num_stuck_blocks:
            pool = self._manager.block_pool
            used = pool.num_gpu_blocks - 1 - pool.get_num_free_blocks()
            groups = self._manager.get_blocks(request.request_id).blocks
            if used <= stuck + sum(not b.is_null for group in groups for b in group):
                self._refuse_for_room(request)

    def refuse(self, request: "Request", cause: str, reason: str) -> None:
        if request.request_id not in self._errors:
            message = f"{reason} ({cause}). Retry on another engine."
            self._errors[request.request_id] = RequestError(cause, message, True)
            self._count_failure(cause)
            logger.warning(
                "Request %s: %s %s.", request.request_id, message, self.explain()
            )

    def take(self) -> dict[str, RequestError]:
        errors, self._errors = self._errors, {}
        return errors

    def _refuse_for_room(self, request: "Request") -> None:
        reason = "Stuck KV transfers leave too little of the KV cache for this request"
        self.refuse(request, "no_room", reason)
