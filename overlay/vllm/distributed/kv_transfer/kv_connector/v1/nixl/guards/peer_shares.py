# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Limits how much of the pool the loads from one producer can hold.

A producer may freeze at any moment, and then the blocks of all its loads go into
quarantine. So the limit applies to healthy producers too.
"""

import enum
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.quarantine import (
    BlockQuarantine,
)
from vllm.v1.request import Request, RequestStatus


def share_limit(kv_transfer_config: Any, num_blocks: int) -> float:
    """How many blocks one peer's transfers may hold."""
    share = kv_transfer_config.get_setting("max_peer_share", 0.5, "KV caches")
    if share > 1:
        raise ValueError(
            "max_peer_share in kv_connector_extra_config must be at most 1, "
            f"not {share}."
        )
    return float(share * (num_blocks - 1))


class Verdict(enum.Enum):
    START = enum.auto()
    WAIT = enum.auto()
    # It would have to wait for blocks that are stuck.
    REFUSE = enum.auto()


class _Load(NamedTuple):
    request: Request
    num_blocks: int


class PeerShares:
    """The scheduler's loads, by producer. One load may always start, however large."""

    def __init__(
        self,
        limit: float,
        quarantine: BlockQuarantine,
        has_blocks: Callable[[str], bool],
    ) -> None:
        self._limit, self._quarantine, self._has_blocks = limit, quarantine, has_blocks
        self._loads: dict[str, dict[str, _Load]] = {}
        # No producer's loads hold more blocks than this. Some may have ended since.
        self._at_most: dict[str, int] = {}
        # The producers for which a load has had to wait in this step.
        self._full: set[str] = set()

    def decide(self, request: Request, peer: str, num_blocks: int) -> Verdict:
        loads = self._loads.setdefault(peer, {})
        is_stuck = loads.keys() & self._quarantine.stuck.keys()
        stuck = sum(loads[each].num_blocks for each in is_stuck)
        if stuck and stuck + num_blocks > self._limit:
            return Verdict.REFUSE
        # No load passes an earlier one, or a large one might wait for ever.
        if peer in self._full:
            return Verdict.WAIT
        held = self._at_most.get(peer, 0)
        if held + num_blocks > self._limit:
            held = sum(load.num_blocks for load in loads.values() if self._holds(load))
        if held and held + num_blocks > self._limit:
            self._full.add(peer)
            return Verdict.WAIT
        loads[request.request_id] = _Load(request, num_blocks)
        self._at_most[peer] = self._at_most.get(peer, 0) + num_blocks
        return Verdict.START

    def on_loads_ended(self, request_ids: Iterable[str]) -> None:
        """Call this after the quarantine has had the same step's news."""
        for request_id in request_ids:
            if request_id not in self._quarantine:
                for loads in self._loads.values():
                    loads.pop(request_id, None)

    def on_step(self) -> None:
        self._full.clear()
        self._loads = {
            peer: live
            for peer, loads in self._loads.items()
            if (live := {key: each for key, each in loads.items() if self._holds(each)})
        }
        self._at_most = {
            peer: sum(load.num_blocks for load in loads.values())
            for peer, loads in self._loads.items()
        }

    def _holds(self, load: _Load) -> bool:
        """The scheduler may not have found the blocks for a load that could start."""
        request = load.request
        return (
            request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
            or request.request_id in self._quarantine
            # An aborted load keeps its blocks until it ends.
            or (request.is_finished() and self._has_blocks(request.request_id))
        )
