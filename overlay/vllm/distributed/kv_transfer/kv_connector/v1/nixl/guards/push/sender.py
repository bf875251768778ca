# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A push producer's side: which prefill goes to which decode request, and when.

Each prefill is written to one decode request. Its state is posted on the worker's
status board, from which the consumer learns that it may go on waiting, or that nothing
more will be written.
"""

import math
import threading
from collections.abc import Callable, Collection, Container, Iterable, Mapping
from dataclasses import replace
from typing import Any, Protocol

from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards import timing
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.push.ends import PushEnd
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.push.messages import (
    Registration,
    lease_name,
    push_key,
)
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.push.record import (
    Claim,
    Push,
    PushState,
    Write,
)
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.request_ids import (
    list_name,
)
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.status_board import (
    ABSENT,
    NO_PREFILL,
    NO_ROOM,
    WAITING,
)
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.metadata import PrefillNews

# Duplicate registrations trail the first by a few steps, so this is ample.
_MAX_RECENT = 65536


class Board(Protocol):
    """A `StatusBoard`, or what stands in front of one."""

    @property
    def address(self) -> int | None: ...

    def post(self, key: str, state: int) -> None: ...


class _Recent(dict[str, None]):
    """Names that outlive their pushes. The oldest are forgotten."""

    def add(self, name: str) -> None:
        self[name] = None
        if len(self) > _MAX_RECENT:
            del self[next(iter(self))]

    def discard(self, name: str) -> None:
        self.pop(name, None)


class PushSender:
    """A worker's pushes, by the id of their prefill. Thread-safe.

    A decode stage is written once, when all its TP ranks that we write to have
    registered. Writing sooner would reach a rank that does not know the request yet,
    or that has failed it. Waiting for all stages would let one hold up the others.
    """

    def __init__(self, clock: Callable[[], float], board: Board) -> None:
        self._clock, self._board = clock, board
        self._lock = threading.RLock()
        self._pushes: dict[str, Push] = {}
        # The parts of `_pushes` that are looked at in every step or poll.
        self._unclaimed: dict[str, None] = {}
        self._stopped: set[str] = set()
        # By `push_key`: the decode requests that wait for a prefill, the prefill of
        # those that have one, and those that will never be written to again.
        self._waiting: dict[str, Claim] = {}
        self._claimed: dict[str, str] = {}
        self._closed = _Recent()
        # The `transfer_id` of each prefill whose lease ended before anyone asked,
        # and the request id of each that we have dropped sooner.
        self._expired = _Recent()
        # By `request_name`: the refused decode legs, and the ids that each has freed.
        self._rejected: dict[str, tuple[Claim, set[str]]] = {}
        # The names in recent heartbeats, which may come before their prefills.
        self._heard = _Recent()
        # The `transfer_id` of each leg that has taken another's prefill for its own.
        self._left = _Recent()
        # False if the front end refuses a request without telling the engine.
        self.hears_of_refusals = True
        self._num_steps = 0
        # How many claims have been made or cancelled.
        self.num_claims = 0
        # How many steps the news of a prefill may take to get here.
        self.steps_behind = 3
        # The queued prefills that unclaimed ones keep from starting.
        self.blocked: Container[str] = ()
        self._next_review = 0.0

    @property
    def unclaimed(self) -> list[str]:
        """The finished prefills that wait for a registration."""
        with self._lock:
            return list(self._unclaimed)

    @property
    def waiting(self) -> list[Registration]:
        """The first registration of each decode request that waits for a prefill."""
        with self._lock:
            return [claim.first for claim in self._waiting.values()]

    def leases_named(self, names: Collection[str]) -> list[str]:
        """The unsent prefills that a heartbeat names by their `transfer_id`."""
        with self._lock:
            for name in names:
                self._heard.add(name)
            for request_id in self._pushes:
                self._reserve_if_awaited(request_id)
            return [
                request_id
                for request_id, push in self._pushes.items()
                if push.state in (PushState.UNCLAIMED, PushState.WRITING)
                and lease_name(push.transfer_id) in names
            ]

    def _reserve_if_awaited(self, request_id: str) -> None:
        """Keep a prefill for its own decode leg, once that is known to exist."""
        push = self._pushes[request_id]
        if push.input_id and push.transfer_id not in self._left:
            names = request_id, lease_name(push.transfer_id)
            if any(name in self._heard for name in names):
                push.input_id = None

    def record(self, request_id: str) -> Push:
        """A prefill's record. That of an unknown one is blank, and is not kept."""
        return self._pushes.get(request_id) or Push("")

    def on_step(self, news: Mapping[str, PrefillNews], dropped: Iterable[str]) -> None:
        """Take a step's news, and the requests that have ended with nothing to send."""
        with self._lock:
            self._num_steps += 1
            for request_id, new in news.items():
                push = self._pushes.setdefault(request_id, Push(new.transfer_id))
                push.num_tokens = new.num_tokens
                push.input_digests = new.digests or push.input_digests
                if new.num_tokens is None:
                    self._expired.discard(new.transfer_id)
                if new.input_id or new.request_name:
                    push.input_id, push.request_name = new.input_id, new.request_name
                    self._reserve_if_awaited(request_id)
            for request_id in dropped:
                self.close(request_id)

    def add_prefill(
        self, request_id: str, blocks: Any, transfer_id: str
    ) -> list[Write]:
        """Take a finished prefill, and return the registrations that it answers."""
        with self._lock:
            push = self._pushes.setdefault(request_id, Push(transfer_id))
            push.blocks, push.finished_at = blocks, self._clock()
            if claim := self._choose(request_id):
                return self._open(request_id, self._waiting.pop(claim.key))
            self._set_state(request_id, PushState.UNCLAIMED)
            self._free_if_rejected(request_id)
            return []

    def _choose(self, request_id: str) -> Claim | None:
        """The waiting claim that gets a prefill."""
        push = self._pushes[request_id]
        claims = [c for c in self._waiting.values() if c.owns(request_id, push)]
        if by_id := [c for c in claims if c.first["transfer_id"] == push.transfer_id]:
            claims = by_id
        else:
            claims = [c for c in claims if not self._awaits_another(c, request_id)]
        # An earlier claim on the same id is one that the router gave up on.
        live = [claim for claim in claims if "cancel" not in claim.first]
        return (live or claims)[-1] if claims else None

    def likely_claim(self, request_id: str) -> Claim | None:
        """The claim that would get a running prefill, if that ended now."""
        with self._lock:
            claim = self._choose(request_id) if request_id in self._pushes else None
            if claim is not None and claim.prefill_id is None:
                claim.prefill_id = request_id
            return claim

    def is_open(self, request_id: str, claim: Claim) -> bool:
        """Whether a prefill is running, and a claim waits with no end posted for it."""
        with self._lock:
            push = self._pushes.get(request_id)
            return (
                push is not None
                and push.state is PushState.COMPUTING
                and self._waiting.get(claim.key) is claim
                and claim.key not in self._closed
                and "cancel" not in claim.first
                # Only a consumer that repeats its registration watches for late writes.
                and "registration_timeout" in claim.first
            )

    def fail(self, key: str) -> None:
        """Write no more to a decode request, whether or not it has a prefill yet."""
        with self._lock:
            if (request_id := self._claimed.get(key)) is not None:
                self.stop(request_id)
            elif key in self._waiting and "cancel" not in self._waiting[key].first:
                del self._waiting[key]
                self._refuse(key, PushEnd.FAILED)

    def add_registration(self, registration: Registration) -> list[Write]:
        """Take a registration, a repeat or a cancellation."""
        key, now = push_key(registration), self._clock()
        cancel = registration.get("cancel")
        with self._lock:
            if key in self._closed:
                # It names blocks that the consumer may have reused.
                self._board.post(key, PushEnd.FAILED.state)
                return []
            if (request_id := self._claimed.get(key)) is not None:
                return self._follow(request_id, registration, now)
            claim = self._waiting.pop(key, None)
            if claim and claim.prefill_id and registration.get("is_aborted"):
                # It frees the prefill that it has waited for, and never a retry's.
                registration = registration | {"prefill_request_id": claim.prefill_id}
                self._expired.add(registration["transfer_id"])
            if claim is None or cancel:
                claim = Claim(key, registration, now, now)
                self.num_claims += 1
            claim.add(registration, now)
            if (end := PushEnd.cancelled_as(cancel)).recomputes:
                # The consumer's other ranks must find the same cause here.
                self._board.post(key, end.state)
            is_exact = "prefill_request_id" in registration
            # After a failure, the prefill of the same transfer_id may be a retry's.
            if name := registration.get("rejected_name"):
                self._rejected[name] = claim, set()
                for request_id in list(self._unclaimed):
                    self._free_if_rejected(request_id)
            if is_exact or cancel != "failed":
                for request_id in self._unclaimed:
                    owns = claim.owns(request_id, self._pushes[request_id])
                    if owns and not self._awaits_another(claim, request_id):
                        return self._open(request_id, claim)
            if cancel:
                self._refuse(key, PushEnd.FAILED)
            # Keep no abort or failure that could match a retry's later prefill.
            if is_exact or cancel in (None, "cached") or end.recomputes:
                self._waiting[key] = claim
            return []

    def may_write(self, request_id: str) -> bool:
        """False once the push has been stopped or cancelled."""
        with self._lock:
            return request_id not in self._stopped

    def is_due(
        self, request_id: str, stage: int, targets: Mapping[int, Collection[int]]
    ) -> bool:
        """Whether to write to a stage now, given the TP ranks to write to in each."""
        with self._lock:
            push = self._pushes.get(request_id)
            if push is None or push.claim is None:
                return False
            if push.unwritten is None:
                push.unwritten = set(targets)
            now = self._clock()
            return stage in push.unwritten and all(
                push.claim.is_waiting(stage, rank, now) for rank in targets[stage]
            )

    def check_tokens(self, request_id: str, wanted: int | None, unit: int) -> None:
        """Block lists are paired from their ends, so both must end in the same `unit`.

        Raises:
            ValueError: If the consumer expects another prompt's length.

        """
        if wanted is None or (computed := self.record(request_id).num_tokens) is None:
            return
        if wanted > computed or math.ceil(wanted / unit) != math.ceil(computed / unit):
            raise ValueError(
                f"The consumer expects {wanted} tokens, not the prefill's {computed}. "
                "Send both the same prompt, and forward kv_transfer_params unchanged."
            )

    def mark_written(self, request_id: str, stage: int) -> None:
        """Record that all writes to a stage have been posted."""
        with self._lock:
            if (push := self._pushes.get(request_id)) and push.unwritten:
                push.unwritten.discard(stage)

    def is_written(self, request_id: str) -> bool:
        """Whether every write has been posted, and none is known to have failed."""
        with self._lock:
            push = self._pushes.get(request_id)
            if push is None or push.claim is None:
                return True
            return push.state is PushState.WRITING and push.unwritten == set()

    def stop(self, request_id: str) -> None:
        """Start no more writes for a prefill, because one has failed."""
        with self._lock:
            push = self._pushes.get(request_id)
            if push is not None and push.state is PushState.WRITING:
                self._set_state(request_id, PushState.STOPPED)

    def settle(self, in_flight: Container[str]) -> set[str]:
        """Post the end of the stopped pushes that have no write in flight.

        Returns:
            Those among them whose blocks can be freed.

        """
        freed = set()
        with self._lock:
            for request_id in self._stopped:
                push = self._pushes[request_id]
                if push.claim is not None and request_id not in in_flight:
                    self._board.post(push.claim.key, push.early_end.state)
                    if push.state is PushState.CANCELLED:
                        freed.add(request_id)
        return freed

    def close(self, request_id: str, sent: bool = False) -> None:
        """Forget a prefill. No write of it may be in flight."""
        with self._lock:
            if request_id in self._unclaimed:
                del self._unclaimed[request_id]
                self._expired.add(self._pushes[request_id].transfer_id)
            self._stopped.discard(request_id)
            if (push := self._pushes.pop(request_id, None)) and push.claim:
                del self._claimed[push.claim.key]
                self._refuse(push.claim.key, PushEnd.SENT if sent else push.early_end)

    def review(self, timeout: float) -> list[Registration]:
        """Show that the waiting registrations are alive, or end them.

        Returns:
            Those that were ended because no prefill here is theirs.

        """
        now, ended = self._clock(), []
        with self._lock:
            is_idle = not (self._waiting or self._rejected or self._unclaimed)
            if is_idle or now < self._next_review:
                return []
            self._next_review = now + timing.REVIEW_INTERVAL_S
            if not self.hears_of_refusals:
                self._drop_unawaited(now)
            self._rejected = {
                name: each
                for name, each in self._rejected.items()
                if now - each[0].arrived_at < timing.REJECTED_TTL_S
            }
            by_id: dict[str | None, list[str]] = {}
            for request_id, push in self._pushes.items():
                for name in filter(None, [push.transfer_id, push.input_id]):
                    by_id.setdefault(name, []).append(request_id)
            is_busy = any(p.state is PushState.COMPUTING for p in self._pushes.values())
            for key, claim in list(self._waiting.items()):
                first = claim.first
                is_watched = "registration_timeout" in first and self._board.address
                named = self._unpaired(claim, by_id)
                if "cancel" not in first and claim.lacks_media_of(named):
                    self._refuse_for_media(claim, named, now)
                elif self._refuse_other_input(claim, named, now):
                    del self._waiting[key]
                elif named:
                    claim.expected_at, claim.late_at_step = now, None
                    own = (each for each in named if claim.owns(each, named[each]))
                    claim.prefill_id = claim.prefill_id or next(own, None)
                    if "cancel" not in first:
                        self._board.post(key, self._waiting_state(named))
                elif is_watched and self._has_expired(claim, now):
                    del self._waiting[key]
                    self._refuse(key, PushEnd.EXPIRED)
                elif "prefill_request_id" in first or now - claim.expected_at > (
                    timeout if is_watched else timing.UNWATCHED_TTL_S
                ):
                    del self._waiting[key]
                    self._refuse(key, PushEnd.FAILED)
                    if "cancel" not in first:
                        ended.append(first)
                elif "cancel" not in first and self._is_absent(claim, now, is_busy):
                    self._board.post(key, ABSENT)
        return ended

    def _drop_unawaited(self, now: float) -> None:
        """Free the prefills whose decode legs seem to have been refused. One that
        does come computes its prompt, as any would without a `transfer_id`."""
        # A list has its reply, and so its decode leg, only when all its prompts end.
        busy_lists = {
            list_name(push.transfer_id)
            for push in self._pushes.values()
            if push.state is PushState.COMPUTING
            or now - push.finished_at <= timing.UNAWAITED_TTL_S
        }
        for request_id in list(self._unclaimed):
            push = self._pushes[request_id]
            if push.input_id and list_name(push.transfer_id) not in busy_lists:
                self._expired.add(push.transfer_id)
                self._expired.add(request_id)
                cancel: Any = {"cancel": "aborted"}
                self._open(request_id, Claim(f"no leg {request_id}", cancel, now, now))

    def _is_absent(self, claim: Claim, now: float, is_busy: bool) -> bool:
        """A busy engine tells its workers of a new prefill only some steps later."""
        if now - claim.expected_at < timing.ABSENT_AFTER_S:
            return False
        if claim.late_at_step is None:
            claim.late_at_step = self._num_steps
        return not is_busy or self._num_steps - claim.late_at_step >= self.steps_behind

    def _awaits_another(self, claim: Claim, request_id: str) -> bool:
        """Whether it has only this prefill's input, and another's id as well."""
        transfer_id = claim.first["transfer_id"]
        return self._pushes[request_id].transfer_id != transfer_id and any(
            push.transfer_id == transfer_id
            and push.claim is None
            and claim.owns(each, push)
            for each, push in self._pushes.items()
            if each != request_id
        )

    def _free_if_rejected(self, request_id: str) -> None:
        """Cancel an unclaimed prefill, if its decode leg was refused."""
        push = self._pushes[request_id]
        claim, freed = self._rejected.get(push.request_name or "", (None, set()))
        # A second prefill with the same id is a retry's.
        if claim is not None and push.transfer_id not in freed:
            freed.add(push.transfer_id)
            self._expired.add(push.transfer_id)
            self._open(request_id, replace(claim, key=f"{claim.key} {request_id}"))

    def _has_expired(self, claim: Claim, now: float) -> bool:
        """Or each request that a stalled consumer has queued would cost it a whole
        timeout. A retry's prefill may yet come, so this does not fail the request."""
        if exact := claim.first.get("prefill_request_id"):
            return exact in self._expired
        return (
            claim.first["transfer_id"] in self._expired
            and now - claim.arrived_at > timing.OWN_PREFILL_WAIT_S
        )

    def _waiting_state(self, request_ids: Iterable[str]) -> int:
        is_blocked = all(each in self.blocked for each in request_ids)
        states = range(NO_ROOM, 256) if is_blocked else range(WAITING, NO_PREFILL)
        return states[self._num_steps % len(states)]

    def _unpaired(
        self, claim: Claim, by_id: Mapping[str | None, list[str]]
    ) -> dict[str, Push]:
        """The prefills that a claim names, and that no other has taken."""
        ids = by_id.get(claim.first["transfer_id"], []) + by_id.get(claim.input_id, [])
        if exact := claim.first.get("prefill_request_id"):
            ids = [exact]
        pushes = ((each, self._pushes.get(each)) for each in ids)
        return {each: push for each, push in pushes if push and push.claim is None}

    def _refuse_for_media(
        self, claim: Claim, named: Mapping[str, Push], now: float
    ) -> None:
        """Its consumer must not compute the prompt, so it hears of no other end."""
        if now - claim.arrived_at < timing.OWN_PREFILL_WAIT_S:
            return
        self._refuse(claim.key, PushEnd.LACKS_MEDIA)
        # As a cancellation of that prefill, which frees it once it has finished.
        claim.first = claim.first | {
            "cancel": "media",
            "proof": claim.first["text_proof"],
        }
        for each in named:
            if each in self._unclaimed and claim.owns(each, named[each]):
                self._open(each, self._waiting.pop(claim.key))
                return

    def _refuse_other_input(
        self, claim: Claim, named: Mapping[str, Push], now: float
    ) -> bool:
        """If a claim's only prefills have other inputs, end it and free one of them.

        That one may be another client's. If so, that client will in turn find this
        claim's prefill, and both compute their own prompts.
        """
        finished = next((each for each in named if each in self._unclaimed), None)
        if (
            finished is None
            or now - claim.arrived_at < timing.OWN_PREFILL_WAIT_S
            or any(claim.owns(*each) for each in named.items())
        ):
            return False
        self._board.post(claim.key, PushEnd.OTHER_INPUT.state)
        claim.first = claim.first | {"cancel": "other_input"}
        self._open(finished, claim)
        return True

    def _open(self, request_id: str, claim: Claim) -> list[Write]:
        push = self._pushes[request_id]
        push.claim, self._claimed[claim.key] = claim, request_id
        if (own := claim.first.get("transfer_id")) and own != push.transfer_id:
            self._left.add(own)
            self._expired.add(request_id)
        if "cancel" in claim.first:
            self._set_state(request_id, PushState.CANCELLED)
            return []
        self._set_state(request_id, PushState.WRITING)
        return [Write(request_id, push.blocks, r) for r, _ in claim.by_rank.values()]

    def _follow(
        self, request_id: str, registration: Registration, now: float
    ) -> list[Write]:
        """Take a further message from the decode request that has a prefill."""
        push = self._pushes[request_id]
        assert push.claim is not None
        if "cancel" in registration:
            if (end := PushEnd.cancelled_as(registration["cancel"])).recomputes:
                push.early_end = end
            self._set_state(request_id, PushState.CANCELLED)
        if push.state is not PushState.WRITING:
            return []
        push.claim.add(registration, now)
        return [Write(request_id, push.blocks, registration)]

    def _set_state(self, request_id: str, state: PushState) -> None:
        self._pushes[request_id].state = state
        self._unclaimed.pop(request_id, None)
        if state is PushState.UNCLAIMED:
            self._unclaimed[request_id] = None
        elif state in (PushState.STOPPED, PushState.CANCELLED):
            self._stopped.add(request_id)

    def _refuse(self, key: str, end: PushEnd) -> None:
        self._board.post(key, end.state)
        self._closed.add(key)
