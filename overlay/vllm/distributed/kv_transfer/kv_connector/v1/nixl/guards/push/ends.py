# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Each way in which a push can end, and what follows from it on both sides."""

import enum

from vllm.distributed.kv_transfer.checks import kv_proof
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards import status_board


class PushEnd(enum.Enum):
    """Where several share a `state` or a `cancel`, a peer takes it for the first.

    Attributes:
        state: What the producer posts on its board.
        cancel: What the consumer says when it gives up for this reason.
        cause: The label in `vllm:nixl_failures`.
        advice: If it has any, the consumer logs this and computes the prompt,
            whatever its `kv_load_failure_policy`.

    """

    FAILED = status_board.FAILED, "failed", "push_refused"
    TIMED_OUT = status_board.FAILED, "failed", "timeout"
    DISCONNECTED = status_board.FAILED, "failed", "peer_disconnected"
    # Its client has given up, which is no failure to count.
    ABORTED = status_board.FAILED, "failed", "aborted"
    SENT = status_board.SENT, "", ""
    OTHER_INPUT = (
        status_board.OTHER_INPUT,
        "other_input",
        kv_proof.INPUT_MISMATCH,
        kv_proof.ADVICE[kv_proof.INPUT_MISMATCH]
        + " Here the cause may also be other weights or settings.",
    )
    # When the request is about to compute, the scheduler ends it with this error.
    LACKS_MEDIA = (
        status_board.LACKS_MEDIA,
        "media",
        kv_proof.MISSING_INPUT,
        kv_proof.OTHER_MEDIA.message,
    )
    GAVE_WAY = (
        status_board.GAVE_WAY,
        "no_room",
        "producer_full",
        (
            "The producer's KV cache is full of prefills that no consumer has room "
            "for, so a prompt that waited behind them is computed here. If this is "
            "frequent, add decode capacity or have the router wait for each prefill."
        ),
    )
    EXPIRED = (
        status_board.EXPIRED,
        "expired",
        "lease_expired",
        (
            "A prefill's lease ended before this engine asked for it, so its prompt "
            "is computed here. Was this engine stalled or cut off?"
        ),
    )
    NO_PREFILL = (
        status_board.NO_PREFILL,
        "absent",
        "no_prefill",
        (
            "A decode leg's prefill has not reached the producer, so its prompt is "
            "computed here. Check that the router sends both legs, and that the "
            "producer accepts them."
        ),
    )

    def __init__(self, state: int, cancel: str, cause: str, advice: str = "") -> None:
        self.state, self.cancel, self.cause, self.advice = state, cancel, cause, advice

    @property
    def recomputes(self) -> bool:
        return bool(self.advice)

    @classmethod
    def posted_as(cls, state: int) -> "PushEnd":
        """The end that one of the board's `ENDS` stands for."""
        return next(end for end in cls if end.state == state)

    @classmethod
    def cancelled_as(cls, cancel: str | None) -> "PushEnd":
        """The end to post for a cancellation."""
        return next((end for end in cls if end.cancel == cancel), cls.FAILED)
