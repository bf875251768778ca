# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A push consumer's watch over the writes that it has asked for.

Once a producer's worker has a registration, it may write at any time. So giving up
on a request is not enough to reuse its blocks: each such worker must have posted on
its board that the push is over, or be dead.
"""

import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.nixl.status_board import (
    FAILED,
    SENT,
    WAITING,
    Answer,
)

# Most pushes end sooner, and then cost no question.
_ASK_INTERVAL_S = 0.25
# Long enough for a live producer to acknowledge that we have given up.
_STALLED_AFTER_S = 2.0
# The same, and for a write that was going well to end.
_STALLED_AFTER_ABORT_S = 10.0
# A producer starts no write on an older registration, so a consumer repeats it.
REGISTRATION_LEASE_S = 5.0


class _Writer(NamedTuple):
    state: int
    last_progress: float


@dataclass
class Awaited:
    """One request's push.

    Attributes:
        registration: What we send to the producer's workers.
        timeout: The seconds without progress that we allow it.
        writers: By agent name, the workers that have the registration and may write.
        failure: Why it cannot succeed, or None.
        abandoned_at: When we gave up on it, or None.
        told_at: When we last sent the registration, or then its cancellation.
        address: The arguments of the handshake that reached the producer.
        is_gone: Whether the producer has since left that address.

    """

    registration: dict[str, Any]
    timeout: float
    last_progress: float
    next_ask: float
    writers: dict[str, _Writer] = field(default_factory=dict)
    failure: str | None = None
    abandoned_at: float | None = None
    told_at: float = 0.0
    address: tuple[Any, ...] = ()
    is_gone: bool = False

    @property
    def engine_id(self) -> str:
        return str(self.registration["remote_engine_id"])


class PushWatch:
    """The pushes that a worker waits for. Only `register` is for other threads."""

    def __init__(self) -> None:
        self.pushes: dict[str, Awaited] = {}
        self._lock = threading.Lock()

    def add(self, registration: dict[str, Any], timeout: float, now: float) -> None:
        push = Awaited(registration, timeout, now, now + _ASK_INTERVAL_S)
        self.pushes[registration["request_id"]] = push

    def register(
        self,
        request_id: str,
        agents: Iterable[str],
        address: tuple[Any, ...],
        now: float,
    ) -> bool:
        """Call before sending a registration. False if it must not be sent."""
        with self._lock:
            push = self.pushes.get(request_id)
            if push is None or push.abandoned_at is not None:
                return False
            push.writers = dict.fromkeys(agents, _Writer(0, now))
            push.address, push.told_at = address, now
            return True

    def record(self, answer: Answer, now: float) -> None:
        """Take note of what a worker's board says."""
        push = self.pushes.get(answer.asker)
        if push is None or (writer := push.writers.get(answer.peer)) is None:
            return
        if answer.state is None:
            push.failure = push.failure or "peer_disconnected"
        elif answer.state in (SENT, FAILED):
            del push.writers[answer.peer]
            push.last_progress = now
            if answer.state == FAILED:
                push.failure = push.failure or "push_refused"
        elif answer.state >= WAITING and answer.state != writer.state:
            push.writers[answer.peer] = _Writer(answer.state, now)

    def fail_pushes_from(self, agent: str) -> None:
        """The connection to this worker has broken."""
        for push in self.pushes.values():
            if agent in push.writers:
                push.failure = push.failure or "peer_disconnected"

    def abandoned(self, engine_id: str) -> Iterator[Awaited]:
        return (
            push
            for push in self.pushes.values()
            if push.abandoned_at is not None and push.engine_id == engine_id
        )

    def harmless(self, now: float) -> list[str]:
        """The abandoned pushes whose blocks nothing can write to any more."""
        return [
            request_id
            for request_id, push in self.pushes.items()
            if push.abandoned_at is not None
            # A firewall can make a live producer look gone, so outlast its lease.
            and (
                not push.writers
                or push.is_gone
                and now - push.abandoned_at > REGISTRATION_LEASE_S + 1
            )
        ]

    def abandon_failed(self, now: float) -> Iterator[tuple[str, Awaited]]:
        """Give up on the pushes that have failed or stalled, and yield them."""
        for request_id, push in list(self.pushes.items()):
            if push.abandoned_at is not None:
                continue
            times = (writer.last_progress for writer in push.writers.values())
            if now - min(times, default=push.last_progress) > push.timeout:
                push.failure = push.failure or "timeout"
            if push.failure:
                with self._lock:
                    push.abandoned_at = push.next_ask = now
                yield request_id, push

    def due(self, now: float) -> Iterator[tuple[str, Awaited]]:
        """The pushes whose writers should be asked again."""
        for request_id, push in self.pushes.items():
            if now >= push.next_ask:
                push.next_ask = now + _ASK_INTERVAL_S
                yield request_id, push

    def stalled_writers(self, now: float) -> set[str]:
        """The workers that leave a cancellation unacknowledged."""
        return {
            agent
            for push in self.pushes.values()
            if push.abandoned_at is not None
            for agent, writer in push.writers.items()
            # Not by `failure`: one worker's timeout reaches the others as an abort.
            if now - push.abandoned_at
            > (
                _STALLED_AFTER_S
                if now - writer.last_progress > push.timeout
                else _STALLED_AFTER_ABORT_S
            )
        }
