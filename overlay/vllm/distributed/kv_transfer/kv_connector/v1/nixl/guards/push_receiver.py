# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A push consumer's side: its watch over the writes that it has asked for.

Once a producer's worker has a registration, it may write at any time. So giving up
on a request is not enough to reuse its blocks: each such worker must have posted on
its board that the push is over, or be dead.
"""

import contextlib
import enum
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards import messages
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.load_failure import (
    LoadFailure,
    timed_out,
)
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.peers import (
    Address,
    Peers,
)
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.quarantine import (
    QuarantineRequests,
)
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.side_channel import (
    PeerGoneError,
    loopback_hint,
)
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.status_board import (
    ENDS,
    FAILED,
    GAVE_WAY,
    NO_ROOM,
    NO_ROOM_CAPABILITY,
    OTHER_INPUT,
    WAITING,
    Answer,
    BoardReader,
)
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.metadata import (
    HB_NOTIF_PREFIX,
    PUSH_CANCELLATION,
)

_REVIEW_INTERVAL_S = 0.1
# Most pushes end sooner, and then cost no question.
_ASK_INTERVAL_S = 0.25
# Interval (s) at which a registration, or a cancellation, is repeated.
_REPEAT_INTERVAL_S = 2.0
# Long enough for a live producer to acknowledge that we have given up.
_STALLED_AFTER_S = 2.0
# The same, and for a write that was going well to end.
_STALLED_AFTER_ABORT_S = 10.0

# A request that its client has given up on is no failure to count.
ABORTED = "aborted"
# Requests that are to be computed here, whatever the failure policy.
INPUT_MISMATCH = "input_mismatch"
PRODUCER_FULL = "producer_full"
_REFUSED = (
    "The producer has failed to write, or no longer holds this request's KV; see its "
    "log. To retry a request, repeat its prefill too."
)

# Starts a handshake, or returns None if the engine is connected.
Connect = Callable[[str, Address], Future[Any] | None]


class AwaitedState(enum.Enum):
    """A push that ends well is forgotten while MOVING."""

    CONNECTING = enum.auto()
    MOVING = enum.auto()
    # The request has its answer, and its blocks are in quarantine.
    FAILED = enum.auto()


class _Writer(NamedTuple):
    posted: int
    last_progress: float


@dataclass
class Awaited:
    """One request's push.

    Attributes:
        registration: What we send to the producer's workers.
        timeout: The seconds without progress that we allow it.
        writers: By agent name, the workers that have the registration and may write.
        writes_left: How many writes have yet to arrive.
        cause: Why it cannot succeed, or None.
        failed_at: When we gave up on it.
        told_at: When we last sent the registration, or then its cancellation.
        address: Where we reached the producer.
        reconnection: The handshake that follows a broken connection.
        is_gone: Whether the producer has left its address.

    """

    registration: messages.Registration
    timeout: float
    last_progress: float
    next_ask: float
    state: AwaitedState = AwaitedState.CONNECTING
    writers: dict[str, _Writer] = field(default_factory=dict)
    writes_left: int = 0
    cause: str | None = None
    failed_at: float = 0.0
    told_at: float = 0.0
    address: Address | None = None
    reconnection: Future[Any] | None = None
    is_gone: bool = False

    @property
    def engine_id(self) -> str:
        return self.registration["remote_engine_id"]

    def is_writable(self, now: float) -> bool:
        """Whether anything can still write to the blocks of a push that has failed."""
        # A firewall can make a live producer look gone, so outlast its lease.
        outlasted = now - self.failed_at > messages.REGISTRATION_LEASE_S + 1
        return bool(self.writers) and not (self.is_gone and outlasted)


class PushReceiver:
    """The pushes that a worker waits for. `register` and `tell` are for any thread.

    Attributes:
        pushes: By the id of their decode request.

    """

    def __init__(
        self,
        clock: Callable[[], float],
        peers: Peers,
        reader: BoardReader,
        quarantine: QuarantineRequests,
    ) -> None:
        self._clock, self._peers, self._reader = clock, peers, reader
        self._quarantine = quarantine
        self.pushes: dict[str, Awaited] = {}
        self._lock = threading.Lock()
        self._next_review = 0.0

    def admit(
        self, agent: Any, registration: messages.Registration, timeout: float
    ) -> LoadFailure | None:
        """Start a request's deadline, or return why it must not register."""
        request_id, now = registration["request_id"], self._clock()
        peer = self._peers[registration["remote_engine_id"]]
        if peer.is_broken:
            failure = LoadFailure(request_id, "peer_disconnected")
        elif not self.stalled_writers().isdisjoint(peer.agents):
            # Or one frozen peer would put the whole pool in quarantine.
            note = "Earlier pushes are still stuck"
            failure = LoadFailure(request_id, "peer_stalled", note)
        else:
            push = Awaited(registration, timeout, now, now + _ASK_INTERVAL_S)
            self.pushes[request_id] = push
            return None
        # Our other ranks may have registered, and the producer waits for them all.
        self._cancel(agent, registration)
        return failure

    def register(
        self, agent: Any, registration: messages.Registration, num_writes: int
    ) -> bool:
        """Call before sending a registration. False if it must not be sent."""
        peer, now = self._peers[registration["remote_engine_id"]], self._clock()
        with self._lock:
            push = self.pushes.get(registration["request_id"])
            if push is not None and push.state is AwaitedState.CONNECTING:
                push.state, push.writes_left = AwaitedState.MOVING, num_writes
                push.writers = dict.fromkeys(peer.agents, _Writer(0, now))
                push.address, push.told_at = peer.address, now
                is_seen = all(name in self._reader.addresses for name in peer.agents)
                if not is_seen and "prefill_request_id" not in registration:
                    # Nothing shows whether the prefill is still queued or running.
                    push.timeout = registration.get(
                        "registration_timeout", push.timeout
                    )
                return True
        # It ended during the handshake, when the producer could not be told.
        self._cancel(agent, registration)
        return False

    def tell(self, agent: Any, registration: messages.Registration) -> None:
        """Send a repeat or a cancellation, if the producer understands them."""
        peer = self._peers[registration["remote_engine_id"]]
        if PUSH_CANCELLATION in peer.capabilities:
            for name in peer.agents:
                # A broken connection also fails the next question.
                with contextlib.suppress(Exception):
                    agent.send_notif(name, notif_msg=messages.encode(registration))

    def abort(self, request_ids: Iterable[str]) -> None:
        for push in filter(None, map(self.pushes.get, request_ids)):
            push.cause = push.cause or ABORTED

    def count_write(self, request_id: str) -> bool:
        """Note that a write has arrived. Returns whether its push has failed before."""
        if (push := self.pushes.get(request_id)) is None:
            return False
        push.writes_left -= 1
        if push.writes_left == 0:
            push.writers = {}
        return push.state is AwaitedState.FAILED

    def forget(self, ended: Iterable[str]) -> None:
        """These loads are over. A push that has failed is watched until it is safe."""
        with self._lock:
            for request_id in ended:
                push = self.pushes.get(request_id)
                if push is not None and push.state is not AwaitedState.FAILED:
                    del self.pushes[request_id]

    def stalled_writers(self) -> set[str]:
        """The workers that have a board, yet leave a cancellation unacknowledged."""
        now = self._clock()
        return {
            name
            for push in self.pushes.values()
            if push.state is AwaitedState.FAILED
            for name, writer in push.writers.items()
            if name in self._reader.addresses
            # Not by `cause`: one worker's timeout reaches the others as an abort.
            and now - push.failed_at
            > (
                _STALLED_AFTER_S
                if now - writer.last_progress > push.timeout
                else _STALLED_AFTER_ABORT_S
            )
        }

    def review(self, agent: Any, connect: Connect) -> list[LoadFailure]:
        """Ask after each push, and return those that we now give up on."""
        if not self.pushes or (now := self._clock()) < self._next_review:
            return []
        self._next_review = now + _REVIEW_INTERVAL_S
        for answer in self._reader.poll():
            self._record(answer, now)
        failures = []
        for request_id, push in list(self.pushes.items()):
            if push.state is not AwaitedState.FAILED:
                times = [writer.last_progress for writer in push.writers.values()]
                if now - min(times, default=push.last_progress) > push.timeout:
                    push.cause = push.cause or "timeout"
                if push.cause:
                    failures.append(self._give_up(agent, push, push.cause, now))
            if now >= push.next_ask:
                push.next_ask = now + _ASK_INTERVAL_S
                self._ask(agent, connect, push, now)
            if push.state is AwaitedState.FAILED and not push.is_writable(now):
                del self.pushes[request_id]
                self._quarantine.release(request_id)
        return failures

    def _cancel(self, agent: Any, registration: messages.Registration) -> None:
        self.tell(agent, registration | {"cancel": "failed"})

    def _remind(self, agent: Any, push: Awaited) -> None:
        """Repeat a registration, or cancel it if we have given up."""
        # Without a board, only its write can tell us that a worker has finished.
        can_see_end = all(name in self._reader.addresses for name in push.writers)
        if push.state is not AwaitedState.FAILED or not can_see_end:
            self.tell(agent, push.registration)
        elif push.cause == INPUT_MISMATCH:
            self.tell(agent, push.registration | {"cancel": "other_input"})
        elif push.cause == PRODUCER_FULL:
            self.tell(agent, push.registration | {"cancel": "no_room"})
        else:
            self._cancel(agent, push.registration)

    def _record(self, answer: Answer, now: float) -> None:
        """Take note of what a worker's board says."""
        push = self.pushes.get(answer.asker)
        if push is None or (writer := push.writers.get(answer.peer)) is None:
            return
        peer = self._peers[push.engine_id]
        is_new = NO_ROOM_CAPABILITY in peer.capabilities
        if answer.state is not None and answer.state >= GAVE_WAY and not is_new:
            # An older producer counts its steps through these states.
            answer = answer._replace(state=WAITING + answer.state - GAVE_WAY)
        if answer.state is None:
            push.cause = push.cause or "peer_disconnected"
            if answer.peer in peer.agents and not peer.is_broken:
                peer.is_broken = True
                # We cannot reconnect until they have all ended.
                for other in self.pushes.values():
                    if answer.peer in other.writers:
                        other.cause = other.cause or "peer_disconnected"
        elif answer.state in ENDS:
            del push.writers[answer.peer]
            push.last_progress = now
            if answer.state == FAILED:
                push.cause = push.cause or "push_refused"
            elif answer.state == OTHER_INPUT:
                push.cause = push.cause or INPUT_MISMATCH
            elif answer.state == GAVE_WAY:
                push.cause = push.cause or PRODUCER_FULL
        elif answer.state >= WAITING and answer.state != writer.posted:
            push.writers[answer.peer] = _Writer(answer.state, now)
            if answer.state >= NO_ROOM:
                # The prefills in its way may be waiting for this request's blocks.
                push.cause = push.cause or PRODUCER_FULL

    def _give_up(
        self, agent: Any, push: Awaited, cause: str, now: float
    ) -> LoadFailure:
        registration = push.registration
        request_id = registration["request_id"]
        with self._lock:
            push.state = AwaitedState.FAILED
        push.failed_at = push.next_ask = push.told_at = now
        self._quarantine.hold(request_id)
        self._remind(agent, push)
        if cause == "timeout":
            return timed_out(request_id, push.timeout)
        note = _REFUSED if cause == "push_refused" else ""
        if note and not loopback_hint(registration["remote_host"]):
            note += loopback_hint(registration["decode_host"])
        return LoadFailure(request_id, cause, note.rstrip("."))

    def _ask(self, agent: Any, connect: Connect, push: Awaited, now: float) -> None:
        has_failed = push.state is AwaitedState.FAILED
        if has_failed and not self._reconnect(connect, push):
            return
        if push.writers and now - push.told_at > _REPEAT_INTERVAL_S:
            push.told_at = now
            self._remind(agent, push)
        request_id = push.registration["request_id"]
        for name in list(push.writers):
            if name in self._reader.addresses:
                self._reader.ask(name, messages.push_key(push.registration), request_id)
                continue
            try:
                # A producer without a board can only show that it is alive.
                agent.send_notif(name, notif_msg=HB_NOTIF_PREFIX.encode())
            except Exception:
                self._record(Answer(name, request_id, None), now)

    def _reconnect(self, connect: Connect, push: Awaited) -> bool:
        """Whether a failed push's writers can be asked. After a broken connection,
        shake hands again: they are dead if their engine has gone, or has others."""
        if push.reconnection is not None:
            if not push.reconnection.done():
                return False
            push.is_gone = isinstance(push.reconnection.exception(), PeerGoneError)
            push.reconnection = None
        if self._peers[push.engine_id].is_broken or push.is_gone or not push.writers:
            return False
        assert push.address is not None
        if attempt := connect(push.engine_id, push.address):
            push.reconnection = attempt
            return False
        if agents := self._peers[push.engine_id].agents:
            for dead in push.writers.keys() - agents:
                del push.writers[dead]
        return True
