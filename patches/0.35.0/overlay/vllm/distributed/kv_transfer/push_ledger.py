# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A push producer's record of the decode stages that it has yet to write to."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

Blocks = TypeVar("Blocks")

# Duplicate registrations trail the first by a few steps, so this is ample.
_MAX_CLOSED = 65536


@dataclass
class _Push(Generic[Blocks]):
    decode_request_id: str
    blocks: Blocks
    # For each decode stage still to write, its ranks that have yet to register.
    # None until the handshake has shown which stages share our layers.
    unwritten: dict[int, set[int]] | None = None


class PushLedger(Generic[Blocks]):
    """Ties each finished prefill to the one decode request that it is written to.

    A stage is written once, when all its TP ranks that we write to have registered.
    Writing sooner would reach a rank that does not know the request yet, or that
    has failed it. Waiting for all stages would hold up the others when one lags.
    Not thread-safe.
    """

    def __init__(self) -> None:
        self._pushes: dict[str, _Push[Blocks]] = {}
        self._request_ids: dict[str, str] = {}
        self._closed: dict[str, None] = {}

    def open(self, request_id: str, blocks: Blocks, decode_request_id: str) -> None:
        """Start a push from a prefill to the decode request that matched it."""
        self._pushes[request_id] = _Push(decode_request_id, blocks)
        self._request_ids[decode_request_id] = request_id

    def find(self, decode_request_id: str) -> tuple[str, Blocks] | None:
        """The prefill, and its blocks, that a decode request is being sent."""
        request_id = self._request_ids.get(decode_request_id)
        if request_id is None:
            return None
        return request_id, self._pushes[request_id].blocks

    def decode_request_id(self, request_id: str) -> str | None:
        """The decode request that a prefill is being sent to."""
        push = self._pushes.get(request_id)
        return push.decode_request_id if push else None

    def register(
        self,
        decode_request_id: str,
        stage: int,
        rank: int | None,
        targets: Mapping[int, Collection[int]],
    ) -> bool:
        """Record a registration, and return whether to write to its stage now.

        Args:
            decode_request_id: The request that registers.
            stage: The PP rank that registers.
            rank: Its TP rank. A decoder that does not say speaks for all.
            targets: The TP ranks that we write to, by stage.

        """
        if (request_id := self._request_ids.get(decode_request_id)) is None:
            return not self.is_closed(decode_request_id)
        push = self._pushes[request_id]
        if push.unwritten is None:
            push.unwritten = {pp_rank: set(ranks) for pp_rank, ranks in targets.items()}
        if (missing := push.unwritten.get(stage)) is None:
            return False
        missing -= set(missing) if rank is None else {rank}
        return not missing

    def mark_written(self, request_id: str, stage: int) -> None:
        """Record that all writes to a stage have been posted."""
        if (push := self._pushes.get(request_id)) and push.unwritten:
            push.unwritten.pop(stage, None)

    def awaits_stage(self, request_id: str) -> bool:
        """Whether the blocks are still needed for a stage that has not been written."""
        push = self._pushes.get(request_id)
        return push is not None and push.unwritten != {}

    def close(self, request_id: str) -> str | None:
        """End a prefill's push. Returns its decode request, if it had one."""
        if (push := self._pushes.pop(request_id, None)) is None:
            return None
        self._request_ids.pop(push.decode_request_id, None)
        self.refuse(push.decode_request_id)
        return push.decode_request_id

    def refuse(self, decode_request_id: str) -> None:
        """Never write to this decode request again."""
        self._closed[decode_request_id] = None
        if len(self._closed) > _MAX_CLOSED:
            del self._closed[next(iter(self._closed))]

    def is_closed(self, decode_request_id: str) -> bool:
        """Whether a registration is too late, and names blocks that may be reused."""
        return decode_request_id in self._closed
