# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The one owner of a scheduler's guards over its pool of blocks."""

import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.blocks.quarantine import (
    BlockQuarantine,
)
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.blocks.refusals import (
    Refusals,
)
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.blocks.shares import (
    PeerShares,
    Verdict,
)
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.blocks.stuck import (
    StuckPeers,
)
from vllm.utils.math_utils import cdiv
from vllm.v1.request import Request

if TYPE_CHECKING:
    from vllm.v1.core.kv_cache_manager import KVCacheManager

# What `get_num_new_matched_tokens` returns.
Matched = tuple[int | None, bool]


class BlockGuards:
    """Decides which waiting requests may take blocks, given what transfers hold."""

    def __init__(
        self,
        clock: Callable[[], float],
        manager: "KVCacheManager",
        count_failure: Callable[[str], None],
        share: float = math.inf,
        recomputes: bool = False,
    ) -> None:
        """One producer's loads may hold `share` blocks. If stuck loads fill that, a
        request fails, unless the engine `recomputes` what it cannot load."""
        self._count_failure, self._recomputes = count_failure, recomputes
        self.quarantine = BlockQuarantine(manager)
        self.refusals = Refusals(manager, self.quarantine, count_failure)
        self.stuck_peers = StuckPeers(clock, self.quarantine)
        self.shares = PeerShares(
            share,
            self.quarantine,
            lambda request_id: any(manager.get_blocks(request_id).blocks),
        )
        self._is_out_of_blocks = False

    def admit(self, request: Request, num_local: int, matched: Matched) -> Matched:
        """Pass on what the connector has matched, unless the request cannot start."""
        if matched[0] is None:
            return matched
        facts = request.kv_transfer_facts
        count = 0 if facts.is_peer_stalled else matched[0]
        num_tokens = num_local + count
        if not self.refusals.check_room(request, num_tokens):
            return None, False
        if not count or request.skip_reading_external_kv:
            return 0, False
        needed = self.refusals.blocks_needed(request, num_tokens, is_load=True)
        num_blocks = cdiv(needed * count, num_tokens)
        verdict = self.shares.decide(request, _producer(request), num_blocks)
        if verdict is Verdict.REFUSE and self._recomputes:
            facts.is_peer_stalled = True
            self._count_failure("peer_stalled")
            return 0, False
        if verdict is Verdict.REFUSE:
            reason = "Earlier KV transfers from this request's producer are stuck"
            self.refusals.refuse(request, "peer_stalled", reason)
        return matched if verdict is Verdict.START else (None, False)

    def waits_for_share(self, request: Request) -> bool:
        """Whether `shares.take_turns` will say when to ask about it again."""
        return self.shares.is_waiting(request, _producer(request))

    def on_out_of_blocks(self, request: Request) -> None:
        self._is_out_of_blocks = True
        self.refusals.on_out_of_blocks(request)

    def take_is_crowded(self) -> bool:
        """Whether any request has had to wait for blocks since the last call."""
        was_out, self._is_out_of_blocks = self._is_out_of_blocks, False
        return was_out or self.shares.has_waiting

    def on_step(self) -> None:
        self.shares.on_step()

    def on_loads_ended(self, request_ids: Iterable[str]) -> None:
        """Call this after the quarantine has had the same step's news."""
        self.shares.on_loads_ended(request_ids)


def _producer(request: Request) -> str:
    """A request that loads nothing has parameters that nobody has checked."""
    name = (request.kv_transfer_params or {}).get("remote_engine_id")
    return name if isinstance(name, str) else ""
