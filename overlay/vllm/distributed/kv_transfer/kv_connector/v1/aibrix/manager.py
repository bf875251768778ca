# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Decides, for all stages at once, what to load and store and in which slots."""

import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from time import monotonic

from cachetools import TTLCache

from vllm.v1.kv_offload.base import (
    CompletedTransfer,
    LookupResult,
    OffloadingManager,
    OffloadKey,
    PrepareStoreOutput,
    ReqContext,
    RequestOffloadingContext,
    ScheduleEndContext,
    StepEndContext,
    StepResult,
    StoreTrigger,
    get_offload_block_hash,
    get_offload_group_idx,
)
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.request import Request

from ..offloading.metrics import OffloadingConnectorStats
from . import metrics
from .common import UNSAFE_SLOT, Chunk, Chunks, Geometry, Scope, WorkerReport
from .index import StoreIndex
from .slots import Slots
from .store_client.messages import COPY, CORRUPT, MISSING, Setup
from .store_client.objects import chunk_root
from .store_client.settings import Settings

# How long the groups of a chunk may take to be saved one after another.
_PARTIAL_SECONDS = 300

# A chunk's root and a KV cache group.
Entry = tuple[bytes, int]


@dataclass
class _RequestState:
    request: Request | None = None
    salt: bytes | None = None
    num_misses: int = 0
    entries: dict[OffloadKey, Entry] = field(default_factory=dict)
    positions: dict[Entry, int] = field(default_factory=dict)
    # When it stops waiting to hear what the cache has.
    deadline: float | None = None

    @property
    def is_shared(self) -> bool:
        return bool(self.salt and self.request and not self.request.has_private_kv)


def _position(key: OffloadKey, req_context: ReqContext) -> int:
    """The token at which a chunk ends."""
    position = req_context.get_offload_key_position(key)
    assert position is not None
    return position


class AIBrixManager(OffloadingManager):
    """Keeps the L1, and knows the store by its markers.

    vLLM's keys hold the index of a KV cache group, which differs between layouts.
    A root holds the digest of all layers of that group's kind instead.
    """

    def __init__(
        self, settings: Settings, geometry: Geometry, chunk_tokens: int
    ) -> None:
        self.geometry = geometry
        self._settings, self._chunk_tokens = settings, chunk_tokens
        self._seconds = settings.timeout(chunk_tokens)
        self._tally, setup = metrics.Tally(), Setup(settings, geometry.formats)
        self._index = (
            StoreIndex(setup, self._seconds, self._tally) if settings.backend else None
        )
        self._slots = Slots(geometry.num_slots)
        self._scopes: dict[int, Scope] = {}
        self._groups_per_scope: Counter[Scope] = Counter()
        self._requests: dict[str, _RequestState] = {}
        self._storing: dict[Entry, Chunk] = {}
        # By request. A transfer may end after its request has.
        self._loads: dict[str, list[tuple[OffloadKey, Entry, Chunk]]] = {}
        self._stores: dict[tuple[str, OffloadKey], Entry] = {}
        self._saved_groups: TTLCache[bytes, set[int]] = TTLCache(
            1 << 16, _PARTIAL_SECONDS
        )
        self._tickets = itertools.count()
        self._in_flight: dict[int, Chunk] = {}
        self._abandoned: list[Chunk] = []
        self._failures: dict[int, str] = {}

    def set_scopes(self, scopes: dict[int, Scope]) -> None:
        """Set, for each KV cache group, the digests that go into its chunks' keys."""
        self._scopes, self._groups_per_scope = scopes, Counter(scopes.values())

    def admit(self, request: Request, salt: bytes | None) -> None:
        """A request without a salt is neither looked up nor stored."""
        self._requests[request.request_id] = _RequestState(request, salt)

    def disown_requests(self) -> None:
        """The weights have changed, so store none of the KV computed so far."""
        for state in self._requests.values():
            if state.request and state.request.num_computed_tokens:
                state.salt = None
            else:
                state.entries.clear()

    def note_match(self, req_id: str, num_tokens: int, num_matched: int) -> None:
        whole, matched = num_tokens // self._chunk_tokens, num_matched + 1
        self._requests[req_id].num_misses = max(
            0, whole - matched // self._chunk_tokens
        )

    def note_report(self, report: WorkerReport) -> None:
        for series, count in report.counts.items():
            self._tally.add(*series, count=count)
        for ticket, cause in report.failures.items():
            if self._failures.get(ticket) not in (MISSING, CORRUPT):
                self._failures[ticket] = cause

    def _state(self, req_context: ReqContext) -> _RequestState:
        return self._requests.get(req_context.req_id) or _RequestState()

    def _entry(self, key: OffloadKey, req_context: ReqContext) -> Entry:
        state = self._state(req_context)
        if key not in state.entries:
            # A request that has lost its salt since its lookup must find nothing.
            salt, group = state.salt or os.urandom(32), get_offload_group_idx(key)
            block_hash, digests = (
                get_offload_block_hash(key),
                self._scopes[group].digests,
            )
            root = b"".join(chunk_root(scope, salt, block_hash) for scope in digests)
            state.entries[key] = root, group
            state.positions[root, group] = _position(key, req_context)
        return state.entries[key]

    def _is_cacheable(self, key: OffloadKey, req_context: ReqContext) -> bool:
        limit = self._settings.max_tokens
        return self._state(req_context).is_shared and (
            limit is None or _position(key, req_context) <= limit
        )

    def _may_wait(self, req_context: ReqContext) -> bool:
        if (state := self._state(req_context)).deadline is None:
            state.deadline = monotonic() + self._seconds
            if self._index:
                self._index.expire_lookups(req_context.req_id, state.deadline)
        return monotonic() <= state.deadline

    def _begin(self, entry: Entry, slot: int | None, remote: bool) -> Chunk:
        chunk = Chunk(next(self._tickets), entry[0], slot, remote)
        self._in_flight[chunk.ticket] = chunk
        return chunk

    def _end(self, chunk: Chunk) -> None:
        self._in_flight.pop(chunk.ticket, None)
        cause = self._failures.pop(chunk.ticket, None)
        if chunk.slot is not None:
            if cause == UNSAFE_SLOT:
                # As if just used, so that all other slots are taken before it.
                self._slots.cache(object(), chunk.slot)
            self._slots.release(chunk.slot)

    def on_new_request(self, req_context: ReqContext) -> RequestOffloadingContext:
        return RequestOffloadingContext()

    def lookup(self, key: OffloadKey, req_context: ReqContext) -> LookupResult:
        if not self._is_cacheable(key, req_context):
            return LookupResult.MISS
        entry = self._entry(key, req_context)
        if entry in self._slots:
            return LookupResult.HIT
        found = self._index.has(entry[0], req_context) if self._index else False
        if found:
            return LookupResult.HIT
        if found is not None and entry not in self._storing:
            return LookupResult.MISS
        if not self._may_wait(req_context):
            return LookupResult.MISS
        return LookupResult.RETRY if found is None else LookupResult.HIT_PENDING

    def commit_hits(
        self, keys: Collection[OffloadKey], req_context: ReqContext
    ) -> Mapping[OffloadKey, CacheHitSource] | None:
        """Pins nothing: a chunk that has gone by the time of its load is recomputed."""
        return {key: self._source(key, req_context) for key in keys} or None

    def _source(self, key: OffloadKey, req_context: ReqContext) -> CacheHitSource:
        if self._entry(key, req_context) in self._slots:
            return CacheHitSource.HOST
        if self._settings.backend == "SHFS":
            return CacheHitSource.DISK
        return CacheHitSource.EXTERNAL_UNSPECIFIED

    def prepare_load(
        self, keys: Collection[OffloadKey], req_context: ReqContext
    ) -> Chunks:
        entries = [self._entry(key, req_context) for key in keys]
        # Hold what the L1 has before making room in it for the rest.
        held = [self._slots.hold(entry) for entry in entries]
        chunks = [
            self._begin(entry, slot, remote=False)
            if slot is not None
            else self._begin(
                entry, self._slots.take() if self._settings.l1_bytes else None, True
            )
            for entry, slot in zip(entries, held)
        ]
        self._loads[req_context.req_id] = list(zip(keys, entries, chunks))
        return Chunks(chunks)

    def _complete_load(self, req_id: str) -> None:
        load = self._loads.pop(req_id)
        causes = {self._failures.get(chunk.ticket) for *_, chunk in load} - {None}
        if not causes:
            hashes = {get_offload_block_hash(key) for key, *_ in load}
            remote = {get_offload_block_hash(k) for k, _, c in load if c.remote}
            self._tally.add(metrics.HITS, "l1", count=len(hashes - remote))
            self._tally.add(metrics.HITS, "l2", count=len(remote))
        elif self._index:
            # Workers stop at the first bad chunk; those after it are likely bad too.
            roots = list({chunk.root for *_, chunk in load})
            damaged = causes & {MISSING, CORRUPT}
            (self._index.withdraw if damaged else self._index.doubt)(roots)
        for _, entry, chunk in reversed(load):
            if causes:
                self._saved_groups.pop(chunk.root, None)
                if chunk.ticket in self._failures:
                    self._slots.forget(entry)
            elif chunk.remote and chunk.slot is not None:
                self._slots.cache(entry, chunk.slot)
            self._end(chunk)

    def _needs_saving(self, entry: Entry) -> bool:
        root, group = entry
        return not (
            self._index is None
            or self._index.has_seen(root)
            or group in self._saved_groups.get(root, ())
        )

    def prepare_store(
        self,
        keys: Collection[OffloadKey],
        req_context: ReqContext,
        *,
        trigger: StoreTrigger,
        drain: bool = False,
    ) -> PrepareStoreOutput:
        chunks: dict[OffloadKey, Chunk] = {}
        # By position, so that if slots run out, the chunks that got one are whole.
        ordered = sorted(keys, key=lambda key: _position(key, req_context))
        retry: list[OffloadKey] = []
        for index, key in enumerate(ordered):
            if not self._is_cacheable(key, req_context):
                continue
            entry = self._entry(key, req_context)
            remote = self._needs_saving(entry)
            for_l1 = self._settings.l1_bytes and entry not in self._slots
            if entry in self._storing or not (remote or for_l1):
                continue
            if (slot := self._slots.take()) is None:
                retry = ordered[index:]
                break
            chunks[key] = self._storing[entry] = chunk = self._begin(
                entry, slot, remote
            )
            self._stores[req_context.req_id, key] = entry
            chunk.overwrite = bool(self._index and self._index.is_damaged(chunk.root))
        accepted = [key for key in keys if key in chunks]
        draft = self._index.draft if self._index else ""
        return PrepareStoreOutput(
            accepted, Chunks([chunks[key] for key in accepted], draft), [], retry
        )

    def _complete_store(self, transfer: CompletedTransfer) -> None:
        whole: defaultdict[Scope, list[bytes]] = defaultdict(list)
        req_id = transfer.req_context.req_id
        for key in reversed(list(transfer.keys)):
            entry = root, group = self._stores.pop((req_id, key))
            chunk = self._storing.pop(entry)
            cause = self._failures.get(chunk.ticket) if transfer.success else COPY
            if transfer.fatal:
                # Its slot may still be written to, so it is never used again.
                chunk.slot = None
            if self._settings.l1_bytes and cause != COPY and chunk.slot is not None:
                self._slots.cache(entry, chunk.slot)
            if chunk.remote and not cause:
                saved = self._saved_groups.setdefault(root, set())
                saved.add(group)
                if len(saved) == self._groups_per_scope[self._scopes[group]]:
                    self._saved_groups.pop(root, None)
                    whole[self._scopes[group]].append(root)
            elif chunk.remote:
                # What other groups saved may have gone with the draft.
                self._saved_groups.pop(root, None)
            self._end(chunk)
        for scope, roots in whole.items():
            assert self._index
            self._index.add(roots, scope.contents)

    def on_request_finished(self, req_context: ReqContext) -> None:
        state = self._state(req_context)
        self._requests.pop(req_context.req_id, None)
        self._tally.add(metrics.MISSES, count=state.num_misses)
        # A chunk is of no use without those before it, so they are to last longer.
        for entry in sorted(state.positions, key=lambda e: -state.positions[e]):
            self._slots.touch(entry)
        if self._index:
            self._index.cleanup(req_context.req_id)

    def on_schedule_end(self, context: ScheduleEndContext) -> bool:
        if self._index:
            self._index.end_step()
        return self._is_writing

    def on_step_end(self, context: StepEndContext) -> StepResult:
        for transfer in context.transfers:
            if transfer.trigger is None:
                self._complete_load(transfer.req_context.req_id)
            else:
                self._complete_store(transfer)
        return StepResult(pending=self._is_writing, stats=self.get_stats())

    @property
    def _is_writing(self) -> bool:
        return bool(self._index and self._index.is_writing)

    def reset_cache(self) -> None:
        """Empties the L1. Other engines use the store too, so that stays."""
        self._slots.forget_all()
        self._storing.clear()
        self._loads.clear()
        self._stores.clear()
        self._abandoned += self._in_flight.values()
        self._in_flight.clear()

    def on_reset_flushed(self) -> None:
        while self._abandoned:
            self._end(self._abandoned.pop())

    def get_stats(self) -> OffloadingConnectorStats | None:
        counts = self._tally.take()
        return metrics.as_stats(counts) if counts else None

    def shutdown(self) -> None:
        if self._index:
            self._index.shutdown()
