# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A push producer's writes: how many may start, and which are stuck.

A write to a frozen consumer resumes when the consumer does. If its blocks had been
reused by then, the consumer would take another request's KV for its own.
"""

from collections.abc import Callable, Container

from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards import timing
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.backlog import Backlog
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.blocks.quarantine import (
    QuarantineRequests,
)
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.push.messages import (
    Registration,
)
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.push.record import (
    Push,
    Write,
    Writing,
)


class PushWrites:
    """A worker's writes, by the id of their prefill. The caller holds one lock."""

    def __init__(
        self,
        clock: Callable[[], float],
        limit: float,
        quarantine: QuarantineRequests,
        record: Callable[[str], Push],
    ) -> None:
        """The writes to one consumer may hold `limit` blocks, or one prefill."""
        self._clock, self._limit, self._quarantine = clock, limit, quarantine
        self._record = record
        self._backlog = Backlog(clock)
        # Those that are writing, put off or reported. The sender may have closed them.
        self._pushes: dict[str, Push] = {}
        self._next_retry = 0.0

    def start(self, write: Write, num_blocks: int, seconds: float) -> bool:
        """Whether to post a write now. If not, `take_retries` will return it."""
        if self._track(write.request_id).writing or self._start(
            write.request_id, write.registration, num_blocks, seconds
        ):
            return True
        self.put_off(write)
        return False

    def try_start(
        self, name: str, to: Registration, num_blocks: int, seconds: float
    ) -> bool:
        """The same for a write that is never retried, and whose caller calls `end`."""
        return self._start(name, to, num_blocks, seconds, is_watched=False)

    def _start(
        self,
        name: str,
        to: Registration,
        num_blocks: int,
        seconds: float,
        is_watched: bool = True,
    ) -> bool:
        peer, pushes = to["decode_engine_id"], self._pushes.values()
        in_flight = (each.writing for each in pushes if each.writing)
        # Only watched writes keep blocks, so the others never hold one of them up.
        held = sum(
            each.num_blocks
            for each in in_flight
            if each.peer == peer and (each.is_watched or not is_watched)
        )
        # No write passes an earlier one, or a large one might wait for ever.
        is_behind = any(
            other.registration["decode_engine_id"] == peer
            for each in pushes
            for other in each.put_off.values()
        )
        if held and (is_behind or held + num_blocks > self._limit):
            return False
        address = f"{to['decode_host']}:{to['decode_port']}"
        self._track(name).writing = Writing(
            peer, address, num_blocks, self._clock(), is_watched=is_watched
        )
        self._backlog.add(name, peer, seconds)
        return True

    def hold(self, name: str) -> None:
        """Put a write in flight into quarantine, until it ends."""
        writing = self._pushes[name].writing
        if writing and not writing.is_in_quarantine:
            writing.is_in_quarantine = True
            self._quarantine.hold(name)

    def end(self, name: str, has_arrived: bool = True) -> None:
        push = self._pushes[name]
        writing, push.writing = push.writing, None
        if has_arrived:
            self._next_retry = 0.0
            self._backlog.note_arrival(name)
        self._backlog.remove(name)
        if writing and writing.is_in_quarantine:
            self._quarantine.release(name)

    def put_off(self, write: Write) -> None:
        stage = write.registration.get("decode_pp_rank", 0)
        self._track(write.request_id).put_off[stage] = write

    def review(self, in_flight: Container[str], timeout: float) -> list[str]:
        """Note which writes have ended. Returns those that have just become stuck."""
        stuck = []
        for request_id, push in list(self._pushes.items()):
            if (writing := push.writing) is None:
                if not (push.put_off or push.is_reported):
                    del self._pushes[request_id]
            elif writing.is_watched and request_id not in in_flight:
                self.end(request_id)
            elif not writing.is_stuck and self._backlog.is_overdue(
                request_id, writing.started_at, timeout
            ):
                writing.is_stuck = True
                self.hold(request_id)
                self._quarantine.mark_stuck(request_id, writing.address)
                stuck.append(request_id)
        return stuck

    def take_retries(self) -> list[Write]:
        waiting = [push for push in self._pushes.values() if push.put_off]
        if not waiting or (now := self._clock()) < self._next_retry:
            return []
        self._next_retry = now + timing.REVIEW_INTERVAL_S
        writes = [write for push in waiting for write in push.put_off.values()]
        for push in waiting:
            push.put_off = {}
        return writes

    def report(self, ended: set[str], stuck: list[str]) -> set[str]:
        """The prefills to report as sent, each once. The scheduler can forget one
        that is stuck, because the quarantine keeps its blocks."""
        news = set(ended)
        for request_id in ended:
            if (push := self._pushes.get(request_id)) and push.is_reported:
                push.is_reported = False
                news.remove(request_id)
        for request_id in stuck:
            self._pushes[request_id].is_reported = True
        return news.union(stuck)

    def _track(self, request_id: str) -> Push:
        return self._pushes.setdefault(request_id, self._record(request_id))
