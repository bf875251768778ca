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
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards import timing
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.backlog import Backlog
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.blocks.quarantine import (
    QuarantineRequests,
)
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.load_failure import (
    LoadFailure,
    timed_out,
)
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.peers.channel import (
    loopback_hint,
)
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.peers.lost import (
    Connect,
    LostPeer,
    Probe,
)
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.peers.records import (
    Address,
    Peers,
)
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.push import messages
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.push.ends import PushEnd
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.status_board import (
    ABSENT,
    ABSENT_CAPABILITY,
    ENDS,
    EXPIRED,
    LACKS_MEDIA,
    NO_PREFILL,
    NO_ROOM,
    PROOF_CAPABILITY,
    WAITING,
    Answer,
    BoardReader,
)
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.metadata import HB_NOTIF_PREFIX

# For each capability, newest first, the lowest state that is no count of steps.
_FIRST_STATES = ((ABSENT_CAPABILITY, NO_PREFILL), (PROOF_CAPABILITY, LACKS_MEDIA))
_REFUSED = (
    "The producer has failed to write, or no longer holds this request's KV; see its "
    "log. To retry a request, repeat its prefill too."
)
_NO_TRANSFER_ID = (
    "The router set no transfer_id in kv_transfer_params, so check that it gives the "
    "prefill and the decode request the same X-Request-Id."
)


class AwaitedState(enum.Enum):
    """A push that ends well is forgotten while MOVING."""

    CONNECTING = enum.auto()
    MOVING = enum.auto()
    # The request has its answer, and its blocks are in quarantine.
    FAILED = enum.auto()


class GivenUp(NamedTuple):
    """A push that has failed, with a note for the log."""

    request_id: str
    end: PushEnd
    note: str


class _Writer(NamedTuple):
    posted: int
    last_progress: float


class _Silence(NamedTuple):
    """What is found out about a worker whose board has stopped answering."""

    engine: LostPeer
    worker: LostPeer | None


@dataclass
class Awaited:
    """One request's push.

    Attributes:
        registration: What we send to the producer's workers.
        timeout: The seconds without progress that we allow it.
        seconds: How much longer its bytes may need.
        writers: By agent name, the workers that have the registration and may write.
        writes_left: How many writes have yet to arrive.
        end: Why it cannot succeed, or None.
        failed_at: When we gave up on it.
        told_at: When we last sent the registration, or then its cancellation.
        address: Where we reached the producer.
        ports: The `worker_ports` that the producer had then.
        lost: The search for the producer, once its connection has broken.
        lost_workers: The same for each of the writers that has a port.
        is_stuck: Whether the scheduler has been told that the quarantine may last.

    """

    registration: messages.Registration
    timeout: float
    last_progress: float
    next_ask: float
    seconds: float = 0.0
    state: AwaitedState = AwaitedState.CONNECTING
    writers: dict[str, _Writer] = field(default_factory=dict)
    writes_left: int = 0
    end: PushEnd | None = None
    failed_at: float = 0.0
    told_at: float = 0.0
    address: Address | None = None
    ports: dict[str, Address] = field(default_factory=dict)
    lost: LostPeer | None = None
    lost_workers: dict[str, LostPeer] = field(default_factory=dict)
    is_stuck: bool = False

    def fail(self, end: PushEnd) -> None:
        """The first reason counts."""
        self.end = self.end or end

    @property
    def engine_id(self) -> str:
        return self.registration["remote_engine_id"]

    def is_writable(self, now: float) -> bool:
        """Whether anything can still write to the blocks of a push that has failed."""
        # A firewall can make a live producer look gone, so outlast its lease.
        outlasted = now - self.failed_at > timing.REGISTRATION_LEASE_S + 1
        is_gone = self.lost is not None and self.lost.is_gone
        return not all(
            is_gone and outlasted and self.has_ended(name) for name in self.writers
        )

    def has_ended(self, writer: str) -> bool:
        """Whether a worker has gone with its engine. One on another node can write
        on after the engine's leader has died."""
        if writer not in self.ports:
            return True
        return writer in self.lost_workers and self.lost_workers[writer].is_gone

    def stalled_writers(self, now: float) -> set[str]:
        """Those that have had time to end a push that has failed."""
        if self.state is not AwaitedState.FAILED:
            return set()
        return {
            name
            for name, writer in self.writers.items()
            # Not by `end`: one worker's timeout reaches the others as an abort.
            if now - self.failed_at
            > (
                timing.STALLED_AFTER_S
                if now - writer.last_progress > self.timeout
                else timing.STALLED_AFTER_ABORT_S + self.seconds
            )
        }


class PushReceiver:
    """The pushes that a worker waits for. `register` and `tell` are for any thread.

    Attributes:
        pushes: By the id of their decode request.
        probe_worker: Probes a worker's port on its engine's own host. Its result
            counts only once that host has answered on the side channel's port.
        is_crowded: Whether other requests wait for the blocks that pushes hold.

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
        self.probe_worker: Probe | None = None
        self.is_crowded = False
        # By agent: since when a question has been open, and what has come of that.
        self._asked_at: dict[str, float] = {}
        self._silences: dict[str, _Silence] = {}
        # The ids of those that have failed. Only they can have stalled writers.
        self._failed: set[str] = set()
        self._backlog = Backlog(clock)
        self._lost: dict[tuple[str, Address], LostPeer] = {}
        self._lock = threading.Lock()
        self._next_review = 0.0

    def admit(
        self,
        agent: Any,
        registration: messages.Registration,
        timeout: float,
        seconds: float = 0.0,
    ) -> LoadFailure | None:
        """Start a request's deadline, or return why it must not register.

        Its bytes may need so many `seconds` beyond the timeout.
        """
        request_id, now = registration["request_id"], self._clock()
        peer = self._peers[registration["remote_engine_id"]]
        if peer.is_broken:
            failure = LoadFailure(request_id, "peer_disconnected")
        elif not self.stalled_writers().isdisjoint(peer.agents):
            # Fail at once, or one frozen peer could tie up the whole block pool.
            note = "Earlier pushes are still stuck"
            failure = LoadFailure(request_id, "peer_stalled", note)
        else:
            push = Awaited(
                registration, timeout, now, now + timing.ASK_INTERVAL_S, seconds
            )
            self.pushes[request_id] = push
            self._backlog.add(request_id, push.engine_id, seconds)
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
                push.ports = peer.worker_ports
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
        if peer.capabilities:
            for name in peer.agents:
                # A broken connection also fails the next question.
                with contextlib.suppress(Exception):
                    agent.send_notif(name, notif_msg=messages.encode(registration))

    def abort(self, request_ids: Iterable[str]) -> None:
        for push in filter(None, map(self.pushes.get, request_ids)):
            push.fail(PushEnd.ABORTED)

    def count_write(self, request_id: str) -> bool:
        """Note that a write has arrived. Returns whether its push has failed before."""
        if (push := self.pushes.get(request_id)) is None:
            return False
        push.writes_left -= 1
        self._backlog.note_arrival(request_id)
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
                    self._backlog.remove(request_id)

    def write_off(self, request_ids: Iterable[str]) -> None:
        """The operator says that the producer of these failed pushes is dead."""
        for push in filter(None, map(self.pushes.get, request_ids)):
            if push.state is AwaitedState.FAILED:
                push.writers = {}
                self._peers[push.engine_id].is_broken = True

    def stalled_writers(self) -> set[str]:
        """The workers that have a board, yet leave a cancellation unacknowledged."""
        now = self._clock()
        return {
            name
            for push in filter(None, map(self.pushes.get, self._failed))
            for name in push.stalled_writers(now)
            if name in self._reader.addresses
        }

    def review(self, agent: Any, connect: Connect, probe: Probe) -> list[GivenUp]:
        """Ask after each push, and return those that we now give up on."""
        if not self.pushes or (now := self._clock()) < self._next_review:
            return []
        self._next_review = now + timing.REVIEW_INTERVAL_S
        for answer in self._reader.poll():
            self._record(answer, now)
            if answer.state is not None:
                self._asked_at.pop(answer.peer, None)
                self._silences.pop(answer.peer, None)
        self._probe_silent_workers(probe, now)
        failures = []
        for request_id, push in list(self.pushes.items()):
            if push.state is not AwaitedState.FAILED:
                times = [writer.last_progress for writer in push.writers.values()]
                last_progress = min(times, default=push.last_progress)
                if self._backlog.is_overdue(request_id, last_progress, push.timeout):
                    push.fail(PushEnd.TIMED_OUT)
                if self._does_without_prefill(push, now):
                    push.fail(PushEnd.NO_PREFILL)
                if push.end:
                    failures.append(self._give_up(agent, push, push.end, now))
            is_reachable = self._follow_producer(push, connect, probe, now)
            if is_reachable and now >= push.next_ask:
                push.next_ask = now + timing.ASK_INTERVAL_S
                self._ask(agent, push, now)
            if push.state is AwaitedState.FAILED and not push.is_writable(now):
                del self.pushes[request_id]
                self._failed.discard(request_id)
                self._quarantine.release(request_id)
            elif not push.is_stuck and push.stalled_writers(now):
                push.is_stuck = True
                assert push.address is not None
                address = f"{push.address.host}:{push.address.port}"
                self._quarantine.mark_stuck(request_id, address)
        searches = (
            lost
            for push in self.pushes.values()
            for lost in (push.lost, *push.lost_workers.values())
            if lost
        )
        self._lost = {
            (lost.engine_id, lost.address): lost
            for lost in searches
            if not (lost.is_gone or lost.is_back)
        }
        return failures

    def _probe_silent_workers(self, probe: Probe, now: float) -> None:
        """Gather the proof of their death, for when the connection breaks."""
        pushes = {name: push for push in self.pushes.values() for name in push.writers}
        self._asked_at = {
            name: self._asked_at.get(name, now)
            for name in pushes
            if self._reader.is_reading(name)
        }
        self._silences = {n: each for n, each in self._silences.items() if n in pushes}
        for name, asked_at in self._asked_at.items():
            if now - asked_at < timing.SILENT_AFTER_S:
                continue
            push = pushes[name]
            if name not in self._silences and push.address is not None:
                port = push.ports.get(name)
                self._silences[name] = _Silence(
                    LostPeer(push.engine_id, push.address, now),
                    port and LostPeer(push.engine_id, port, now),
                )
            for search in filter(None, self._silences.get(name, ())):
                search.search(now, probe, None)

    def _does_without_prefill(self, push: Awaited, now: float) -> bool:
        """Whether to compute a prompt whose prefill has not reached the producer."""
        registration = push.registration
        is_late = now - push.last_progress > timing.PREFILL_WAIT_S
        return (
            registration.get("may_compute", False)
            and (self.is_crowded or (is_late and registration["paired_by_request_id"]))
            and any(writer.posted == ABSENT for writer in push.writers.values())
        )

    def _cancel(self, agent: Any, registration: messages.Registration) -> None:
        self.tell(agent, registration | {"cancel": "failed"})

    def _remind(self, agent: Any, push: Awaited) -> None:
        """Repeat a registration, or cancel it if we have given up."""
        # Without a board, only its write can tell us that a worker has finished.
        can_see_end = all(name in self._reader.addresses for name in push.writers)
        if push.end is None or push.state is not AwaitedState.FAILED or not can_see_end:
            self.tell(agent, push.registration)
        else:
            cancel: Any = push.end.cancel
            is_aborted = push.end is PushEnd.ABORTED
            self.tell(
                agent, push.registration | {"cancel": cancel, "is_aborted": is_aborted}
            )

    def _record(self, answer: Answer, now: float) -> None:
        """Take note of what a worker's board says."""
        push = self.pushes.get(answer.asker)
        if push is None or (writer := push.writers.get(answer.peer)) is None:
            return
        peer = self._peers[push.engine_id]
        # An older producer counts its steps through the states that it lacks.
        known = (first for has, first in _FIRST_STATES if has in peer.capabilities)
        first = next(known, EXPIRED if peer.capabilities else 256)
        if answer.state is not None and NO_PREFILL <= answer.state < first:
            answer = answer._replace(state=WAITING + answer.state - NO_PREFILL)
        if answer.state is None:
            push.fail(PushEnd.DISCONNECTED)
            if answer.peer in peer.agents and not peer.is_broken:
                peer.is_broken = True
                # We cannot reconnect until they have all ended.
                for other in self.pushes.values():
                    if answer.peer in other.writers:
                        other.fail(PushEnd.DISCONNECTED)
        elif answer.state in ENDS:
            del push.writers[answer.peer]
            push.last_progress = now
            if (end := PushEnd.posted_as(answer.state)) is not PushEnd.SENT:
                push.fail(end)
        elif answer.state == ABSENT:
            push.writers[answer.peer] = writer._replace(posted=ABSENT)
        elif answer.state >= WAITING and answer.state != writer.posted:
            push.writers[answer.peer] = _Writer(answer.state, now)
            self._backlog.renew(answer.asker)
            if answer.state >= NO_ROOM:
                # The prefills in its way may be waiting for this request's blocks.
                push.fail(PushEnd.GAVE_WAY)

    def _give_up(self, agent: Any, push: Awaited, end: PushEnd, now: float) -> GivenUp:
        registration = push.registration
        request_id = registration["request_id"]
        with self._lock:
            push.state = AwaitedState.FAILED
        self._failed.add(request_id)
        push.failed_at = push.next_ask = push.told_at = now
        self._quarantine.hold(request_id)
        self._backlog.remove(request_id)
        self._remind(agent, push)
        note = ""
        if end is PushEnd.TIMED_OUT:
            note = timed_out(request_id, push.timeout).note
        elif end is PushEnd.FAILED:
            note = _REFUSED
            if not loopback_hint(registration["remote_host"]):
                note += loopback_hint(registration["decode_host"])
        is_exact = "prefill_request_id" in registration
        if note and registration.get("paired_by_request_id") and not is_exact:
            note = f"{_NO_TRANSFER_ID} {note}"
        return GivenUp(request_id, end, note.rstrip("."))

    def _ask(self, agent: Any, push: Awaited, now: float) -> None:
        if push.writers and now - push.told_at > timing.REPEAT_INTERVAL_S:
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

    def _follow_producer(
        self, push: Awaited, connect: Connect, probe: Probe, now: float
    ) -> bool:
        """Whether a push's writers can be asked. After a broken connection they are
        dead if their engine has gone, or has other workers now."""
        if push.state is not AwaitedState.FAILED or not push.writers:
            return True
        peer = self._peers[push.engine_id]
        if push.lost is None and (peer.is_broken or not peer.agents):
            assert push.address is not None
            known = (self._silences.get(name) for name in push.writers)
            gone = (each.engine for each in known if each and each.engine.is_gone)
            push.lost = next(gone, None) or self._search(push, push.address, now)
        for name in push.writers.keys() & push.ports.keys():
            if push.lost is not None or name not in peer.agents:
                port, silence = push.ports[name], self._silences.get(name)
                if silence and silence.worker and silence.worker.is_gone:
                    push.lost_workers[name] = silence.worker
                elif name not in push.lost_workers:
                    push.lost_workers[name] = self._search(push, port, now)
                is_beside = push.address is not None and port.host == push.address.host
                own_probe = (self.probe_worker if is_beside else None) or probe
                push.lost_workers[name].search(now, own_probe, None)
        if push.lost is not None:
            push.lost.search(now, probe, None if peer.is_broken else connect)
            if push.lost.is_gone or not push.lost.is_back:
                return False
            push.lost = None
        if agents := self._peers[push.engine_id].agents:
            for dead in filter(push.has_ended, push.writers.keys() - agents):
                del push.writers[dead]
        return True

    def _search(self, push: Awaited, address: Address, now: float) -> LostPeer:
        key = push.engine_id, address
        return self._lost.setdefault(key, LostPeer(*key, now))
