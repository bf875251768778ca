# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Writes a prefill's blocks to its decode request while the prefill still runs.

Such an *early write* has no notification, and the board goes on saying "waiting". A
*stream* is all the early writes to one decode request. It has one batch in flight at a
time, so a later write to a block always lands after an earlier one.

Nothing keeps a block for an early write. If its prefill is preempted or aborted, the
write may carry another request's bytes. They are never read: what was sent counts only
for the run of the prefill that sent it, and any other run sends every block again.
"""

import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Protocol

from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.push.gate import EndGate
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.push.messages import (
    Registration,
)
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.push.progress import (
    Progress,
)
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.push.record import (
    Claim,
    Write,
)
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.push.sender import (
    PushSender,
)
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.push.writes import (
    PushWrites,
)
from vllm.distributed.kv_transfer.layouts.early_blocks import Pairs, beyond
from vllm.logger import init_logger

logger = init_logger(__name__)

# A decode worker's PP and TP rank.
Rank = tuple[int, int]


class Connecting(Exception):
    """The handshake with a consumer is under way."""

    def __init__(self, handshake: Future[Any]) -> None:
        self.handshake = handshake


class Wire(Protocol):
    """What a stream needs of its worker."""

    def early_targets(self, to: Registration) -> Mapping[int, Collection[int]]:
        """The TP ranks to write to in each decode stage. It raises `Connecting`, or
        any other error if nothing can be written early."""

    def early_pairs(
        self, to: Registration, rank: Rank, blocks: Sequence[Sequence[int]]
    ) -> list[Pairs]:
        """The first pairs of each list that the last write would have."""

    def post_early(
        self, to: Registration, rank: Rank, pairs: Sequence[Pairs], handles: list[Any]
    ) -> None:
        """Start a write, and add its handle. It raises if that fails."""

    def poll_early(self, to: Registration, handles: list[Any]) -> bool:
        """Remove the handles that have ended. Returns whether any has failed."""


@dataclass
class _Run:
    """A prefill since it last started from nothing."""

    request_id: str
    # For each cache group, the blocks that the device has completed.
    blocks: list[list[int]]
    # Those of the steps that it is still running, each with a test for its end.
    queued: deque[tuple[Callable[[], bool], list[list[int]]]] = field(
        default_factory=deque
    )
    claim: Claim | None = None
    # The sender's `num_claims` when that was looked up.
    num_claims: int = -1


@dataclass
class _Stream:
    claim: Claim
    # Its name in the log, the deadlines and the quarantine.
    name: str
    run: _Run | None = None
    sent: dict[Rank, list[Pairs]] = field(default_factory=dict)
    # By decode stage, how many of the run's blocks those pairs stand for.
    num_sent: dict[int, int] = field(default_factory=dict)
    handshake: Future[Any] | None = None
    is_in_flight: bool = False
    handles: list[Any] = field(default_factory=list)
    # Whether the last write has to bring all that is left.
    is_over: bool = False
    # By decode stage, the last writes that wait for the batch in flight.
    waiting: dict[int, Write] = field(default_factory=dict)


class PushStreams:
    """A worker's streams. Only the thread that writes may call `advance`, which takes
    `lock` itself. For the other calls, the caller holds it."""

    def __init__(
        self,
        clock: Callable[[], float],
        lock: threading.Lock,
        gate: EndGate,
        sender: PushSender,
        writes: PushWrites,
        seconds_per_block: float,
    ) -> None:
        self._clock, self._lock, self._gate = clock, lock, gate
        self._sender, self._writes = sender, writes
        self._seconds_per_block = seconds_per_block
        self._runs: dict[str, _Run] = {}
        # By `push_key`, because a retry's prefill may write to the same blocks.
        self._streams: dict[str, _Stream] = {}
        self._count = 0
        # Whether `advance` waits for the device or for a write, so must be called soon.
        self.is_busy = False

    def on_step(
        self, news: Mapping[str, Progress], has_ended: Callable[[], bool]
    ) -> None:
        """Take a step's progress, and a test for whether the device has made it."""
        for request_id, (restarts, blocks) in news.items():
            if restarts:
                self._runs[request_id] = _Run(request_id, [[] for _ in blocks])
            if run := self._runs.get(request_id):
                run.queued.append((has_ended, blocks))

    def forget(self, request_ids: Iterable[str]) -> None:
        """These prefills are over. Their writes in flight keep the engine stepping."""
        for run in [self._runs.pop(each, None) for each in request_ids]:
            for stream in self._streams.values() if run else ():
                if stream.is_in_flight and not self._is_current(stream):
                    self._writes.hold(stream.name)

    def clear(self) -> None:
        """Start no more writes of the prefills that are running now."""
        self._runs.clear()

    def peers(self) -> set[str]:
        """The consumers to which a batch is in flight."""
        streams = self._streams.values()
        return {s.claim.first["decode_engine_id"] for s in streams if s.is_in_flight}

    def stop_stuck(self, names: list[str]) -> list[str]:
        """Fail the streams among these stuck writes. Returns the other names."""
        streams = self._named(names)
        for stream in streams.values():
            self._fail(stream)
        return [name for name in names if name not in streams]

    def write_off(self, names: Collection[str]) -> list[tuple[str, list[Any]]]:
        """The operator says that their consumer is dead. Returns it and the handles."""
        dead = []
        for stream in self._named(names).values():
            dead.append((stream.claim.first["decode_engine_id"], stream.handles))
            stream.handles = []
        return dead

    def holds_back(self, write: Write) -> bool:
        """Whether a last write must wait. If so, `advance` will return it."""
        stream = self._stream_to(write.request_id)
        if stream is None or not stream.is_in_flight:
            return False
        stream.waiting[write.registration.get("decode_pp_rank", 0)] = write
        return True

    def unsent(
        self, request_id: str, rank: Rank, local: Sequence[Any], remote: Sequence[Any]
    ) -> tuple[list[Any], list[Any]]:
        """What is left of a last write's lists."""
        stream = self._stream_to(request_id)
        if (
            stream is None
            or stream.run is not self._runs.get(request_id)
            or rank not in stream.sent
        ):
            return list(local), list(remote)
        rest = [beyond(*each) for each in zip(stream.sent[rank], local, remote)]
        return [ids for ids, _ in rest], [ids for _, ids in rest]

    def advance(self, wire: Wire) -> list[Write]:
        """End and start batches. Returns the last writes that need wait no longer."""
        if not (self._runs or self._streams):
            self.is_busy = False
            return []
        with self._lock:
            released = [
                write
                for stream in list(self._streams.values())
                for write in self._poll(stream, wire)
            ]
            runs = [run for run in self._runs.values() if self._find_claim(run)]
            started = [stream for run in runs if (stream := self._begin(run))]
        for stream in started:
            self._write(stream, wire)
        self.is_busy = any(run.queued for run in runs) or any(
            stream.is_in_flight for stream in self._streams.values()
        )
        return released

    def _named(self, names: Collection[str]) -> dict[str, _Stream]:
        streams = self._streams.values() if names else ()
        return {stream.name: stream for stream in streams if stream.name in names}

    def _stream_to(self, request_id: str) -> _Stream | None:
        """The stream to the decode request that has claimed a finished prefill."""
        claim = self._sender.record(request_id).claim
        return self._streams.get(claim.key) if claim else None

    def _is_current(self, stream: _Stream) -> bool:
        run = stream.run
        return run is not None and run is self._runs.get(run.request_id)

    def _poll(self, stream: _Stream, wire: Wire) -> list[Write]:
        if stream.is_in_flight:
            if wire.poll_early(stream.claim.first, stream.handles):
                self._fail(stream)
            if stream.handles:
                return []
            self._end_batch(stream)
        if not self._is_current(stream):
            del self._streams[stream.claim.key]
        waiting, stream.waiting = stream.waiting, {}
        return list(waiting.values())

    def _find_claim(self, run: _Run) -> bool:
        if run.num_claims != self._sender.num_claims:
            run.num_claims = self._sender.num_claims
            run.claim = self._sender.likely_claim(run.request_id)
        if run.claim and not self._sender.is_open(run.request_id, run.claim):
            run.claim = None
        return run.claim is not None

    def _begin(self, run: _Run) -> _Stream | None:
        """Mark a batch as in flight, if the run has blocks for one."""
        while run.queued and run.queued[0][0]():
            for blocks, more in zip(run.blocks, run.queued.popleft()[1]):
                blocks += more
        assert run.claim is not None
        if (stream := self._streams.get(run.claim.key)) is None:
            self._count += 1
            name = f"{run.request_id} (early writes {self._count})"
            stream = self._streams[run.claim.key] = _Stream(run.claim, name, run)
        if stream.run is not run or stream.is_in_flight or stream.is_over:
            return None
        if handshake := stream.handshake:
            # If it fails, the last write tries again.
            if not handshake.done() or handshake.exception():
                return None
            stream.handshake = None
        num_new = sum(map(len, run.blocks)) - min(stream.num_sent.values(), default=0)
        if not num_new:
            return None
        seconds = num_new * self._seconds_per_block
        if not self._writes.try_start(stream.name, run.claim.first, num_new, seconds):
            return None
        stream.is_in_flight = True
        self._gate.shut(run.claim.key)
        return stream

    def _write(self, stream: _Stream, wire: Wire) -> None:
        run, claim = stream.run, stream.claim
        assert run is not None
        try:
            # Only now that the gate is shut does this hold until the batch has ended.
            is_open = self._sender.is_open(run.request_id, claim)
            batch = self._plan(stream, run, wire) if is_open else {}
        except Connecting as e:
            batch, stream.handshake = {}, e.handshake
        except Exception as e:
            # The last write meets the same fault, and reports it.
            logger.debug("Not writing %s early: %r", run.request_id, e)
            batch, stream.is_over = {}, True
        handles: list[Any] = []
        has_failed = False
        try:
            for rank, pairs in batch.items():
                wire.post_early(claim.first, rank, pairs, handles)
        except Exception:
            has_failed = True
        with self._lock:
            stream.handles = handles
            if has_failed:
                self._fail(stream)
            if not handles:
                self._end_batch(stream, has_arrived=False)

    def _plan(self, stream: _Stream, run: _Run, wire: Wire) -> dict[Rank, list[Pairs]]:
        """What each decode worker lacks. From now on that counts as sent."""
        claim, batch = stream.claim, {}
        for stage, tp_ranks in wire.early_targets(claim.first).items():
            stream.num_sent.setdefault(stage, 0)
            now = self._clock()
            if not all(claim.is_waiting(stage, each, now) for each in tp_ranks):
                continue
            stream.num_sent[stage] = sum(map(len, run.blocks))
            for rank in ((stage, each) for each in tp_ranks):
                batch[rank] = wire.early_pairs(claim.first, rank, run.blocks)
        for rank, pairs in batch.items():
            if sent := stream.sent.get(rank):
                batch[rank] = [beyond(old, *new) for old, new in zip(sent, pairs)]
            stream.sent[rank] = pairs
        return batch

    def _end_batch(self, stream: _Stream, has_arrived: bool = True) -> None:
        stream.is_in_flight = False
        self._writes.end(stream.name, has_arrived)
        self._gate.open(stream.claim.key)

    def _fail(self, stream: _Stream) -> None:
        stream.is_over, stream.sent = True, {}
        self._sender.fail(stream.claim.key)
