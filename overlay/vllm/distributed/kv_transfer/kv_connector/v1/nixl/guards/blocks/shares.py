# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Limits how much of the pool the loads from one producer can hold.

A producer may freeze at any moment, and then the blocks of all its loads go into
quarantine. So the limit applies to healthy producers too.
"""

import enum
import heapq
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.blocks.quarantine import (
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


def _is_queued(request: Request) -> bool:
    return request.status in (RequestStatus.WAITING, RequestStatus.PREEMPTED)


class _Line:
    """The loads that wait for one producer's share, most urgent first."""

    def __init__(self) -> None:
        self.num_blocks: dict[Request, int] = {}
        # It may also hold some that have left.
        self._heap: list[Request] = []
        # Those that have been told that it is their turn.
        self.called: list[Request] = []

    def join(self, request: Request, num_blocks: int) -> None:
        if request not in self.num_blocks:
            heapq.heappush(self._heap, request)
        self.num_blocks[request] = num_blocks

    def first(self) -> Request | None:
        while self._heap:
            if self._heap[0] in self.num_blocks and _is_queued(self._heap[0]):
                return self._heap[0]
            self.num_blocks.pop(heapq.heappop(self._heap), None)
        return None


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
        self._lines: dict[str, _Line] = {}

    def decide(self, request: Request, peer: str, num_blocks: int) -> Verdict:
        loads, line = self._loads.setdefault(peer, {}), self._lines.get(peer)
        if self._exceeds(self._stuck_blocks(peer), num_blocks):
            verdict = Verdict.REFUSE
        elif line and (first := line.first()) and first < request:
            # No load passes an earlier one, or a large one might wait for ever.
            verdict = Verdict.WAIT
        else:
            held = self._at_most.get(peer, 0)
            if self._exceeds(held, num_blocks):
                held = self._held_blocks(peer)
            verdict = Verdict.WAIT if self._exceeds(held, num_blocks) else Verdict.START
        if verdict is Verdict.WAIT:
            self._lines.setdefault(peer, _Line()).join(request, num_blocks)
        elif line:
            line.num_blocks.pop(request, None)
        if verdict is Verdict.START:
            loads[request.request_id] = _Load(request, num_blocks)
            self._at_most[peer] = self._at_most.get(peer, 0) + num_blocks
        return verdict

    @property
    def has_waiting(self) -> bool:
        return any(line.first() for line in self._lines.values())

    def is_waiting(self, request: Request, peer: str) -> bool:
        """Whether `take_turns` will say when to decide on it again."""
        return peer in self._lines and request in self._lines[peer].num_blocks

    def take_turns(self) -> list[Request]:
        """The waiting loads that may now start, or that would be refused."""
        turns = []
        for peer, line in list(self._lines.items()):
            line.called = [
                each
                for each in line.called
                if _is_queued(each) and each not in line.num_blocks
            ]
            if line.called:
                # They still wait for a slot or for blocks, and are not yet counted.
                continue
            held, stuck = self._held_blocks(peer), self._stuck_blocks(peer)
            while first := line.first():
                num_blocks = line.num_blocks[first]
                if not self._exceeds(stuck, num_blocks):
                    if self._exceeds(held, num_blocks):
                        break
                    held += num_blocks
                del line.num_blocks[first]
                line.called.append(first)
            turns += line.called
            if not (line.called or line.first()):
                del self._lines[peer]
        return turns

    def _exceeds(self, held: int, num_blocks: int) -> bool:
        return bool(held) and held + num_blocks > self._limit

    def _held_blocks(self, peer: str) -> int:
        loads = self._loads.get(peer, {}).values()
        return sum(load.num_blocks for load in loads if self._holds(load))

    def _stuck_blocks(self, peer: str) -> int:
        loads = self._loads.get(peer, {})
        stuck = loads.keys() & self._quarantine.stuck.keys()
        return sum(loads[each].num_blocks for each in stuck)

    def on_loads_ended(self, request_ids: Iterable[str]) -> None:
        """Call this after the quarantine has had the same step's news."""
        for request_id in request_ids:
            if request_id not in self._quarantine:
                for loads in self._loads.values():
                    loads.pop(request_id, None)

    def on_step(self) -> None:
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
