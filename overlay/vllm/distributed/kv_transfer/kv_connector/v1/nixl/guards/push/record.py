# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""All that a producer's worker knows of one push."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vllm.distributed.kv_transfer.checks.input_proof import ANY_INPUT, proves
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards import timing
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.push.ends import PushEnd
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.push.messages import (
    Registration,
)


class PushState(enum.Enum):
    """A push goes through these in order. It may skip any, and ends from any."""

    COMPUTING = enum.auto()
    UNCLAIMED = enum.auto()
    WRITING = enum.auto()
    # No further write starts. The blocks wait for a cancellation, or for their lease.
    STOPPED = enum.auto()
    # The same, but the blocks are freed when the writes in flight have ended.
    CANCELLED = enum.auto()


class Write(NamedTuple):
    """A registration for the worker to act on, with its prefill."""

    request_id: str
    blocks: Any
    registration: Registration


@dataclass
class Claim:
    """One decode request's registrations, by the PP and TP rank that sent them."""

    key: str
    first: Registration
    arrived_at: float
    expected_at: float
    by_rank: dict[tuple[int, int | None], tuple[Registration, float]] = field(
        default_factory=dict
    )
    # The first of its own prefills that it has waited for.
    prefill_id: str | None = None
    # The step in which its prefill was first found to be late.
    late_at_step: int | None = None

    @property
    def input_id(self) -> str | None:
        """None if it must get no other request's prefill of the same input."""
        # One that has given up may have no prefill, and would take a later request's.
        has_own = self.first.get("cancel") in (None, "cached", "aborted")
        is_exact = "prefill_request_id" in self.first
        return self.first.get("input_id") if has_own and not is_exact else None

    def add(self, registration: Registration, now: float) -> None:
        rank = registration.get("decode_pp_rank", 0), registration.get("decode_tp_rank")
        self.by_rank[rank] = registration, now

    def names(self, request_id: str, push: "Push") -> bool:
        """Whether it asks for this prefill, going by ids that clients can repeat."""
        if exact := self.first.get("prefill_request_id"):
            return exact == request_id
        return self.first["transfer_id"] == push.transfer_id or (
            push.input_id is not None and push.input_id == self.input_id
        )

    def owns(self, request_id: str, push: "Push") -> bool:
        """Whether it asks for this prefill, and nothing shows their inputs differ."""
        proof = self.first.get("proof")
        if proof is None and ANY_INPUT not in push.input_digests:
            proof = self.first.get("input_proof")
        return self.names(request_id, push) and (
            proof is None
            or not push.input_digests
            or proves(proof, *push.input_digests)
        )

    def lacks_media_of(self, pushes: Mapping[str, "Push"]) -> bool:
        """Whether it fits none of them, and has only the text of one with media."""
        text, whole = self.first.get("text_proof"), self.first.get("whole_proof")
        digests = [each for push in pushes.values() for each in push.input_digests]
        return (
            not any(self.owns(*each) for each in pushes.items())
            and proves(text, *digests)
            and not proves(whole, *digests)
        )

    def is_waiting(self, stage: int, rank: int, now: float) -> bool:
        """Whether a worker has registered, lately enough to be waiting still."""
        heard = self.by_rank.get((stage, rank)) or self.by_rank.get((stage, None))
        if heard is None:
            return False
        repeats = "registration_timeout" in self.first
        return not repeats or now - heard[1] <= timing.REGISTRATION_LEASE_S


@dataclass
class Writing:
    """A push's writes in flight: to whom, how many blocks they hold, and since when."""

    peer: str
    address: str
    num_blocks: int
    started_at: float
    is_stuck: bool = False
    is_in_quarantine: bool = False
    # Whether `PushWrites.review` finds its end. If not, its caller reports that.
    is_watched: bool = True


@dataclass
class Push:
    """One prefill on one worker, from its arrival until nothing reads its blocks."""

    transfer_id: str
    state: PushState = PushState.COMPUTING
    num_tokens: int | None = None
    input_digests: Sequence[bytes] = ()
    # Only while its `transfer_id` is made up, and no heartbeat has named it.
    input_id: str | None = None
    finished_at: float = 0.0
    request_name: str | None = None
    blocks: Any = ()
    claim: Claim | None = None
    # The decode stages still to write. None until the handshake has shown them.
    unwritten: set[int] | None = None
    # What to post if it ends before all is sent.
    early_end: PushEnd = PushEnd.FAILED
    writing: Writing | None = None
    # By decode stage, the writes that wait for their consumer's share or connection.
    put_off: dict[int, Write] = field(default_factory=dict)
    # Whether the scheduler has been told that it is sent, because it is stuck.
    is_reported: bool = False
