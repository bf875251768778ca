# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Moves a worker's chunks between its device, its slots and the store.

The device is touched only from the caller's thread, each time it asks what has
finished. One thread of our own waits for the store.
"""

import itertools
import queue
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field

from vllm.v1.kv_offload.base import (
    DevicePointers,
    LoadStoreSpec,
    OffloadingWorker,
    TransferResult,
)
from vllm.v1.kv_offload.pointer_utils import iter_pointer_groups

from . import metrics
from .common import UNSAFE_SLOT, Chunk, Chunks, Geometry
from .host_memory import HostMemory, Span
from .link import StoreLink
from .pages import Pages
from .store_client.messages import COPY, MISSING, TIMEOUT, Reply, Request, Setup
from .store_client.settings import Settings


@dataclass
class _Piece:
    chunk: Chunk
    span: Span
    slot: int = -1
    call: Future[Reply] | None = None


@dataclass
class _Job:
    """Its pieces wait, are with the store or are being copied, until all are gone."""

    is_load: bool
    seconds: float
    deadline: float
    waiting: deque[_Piece]
    num_bytes: int
    draft: str
    began: float = field(default_factory=time.monotonic)
    calling: deque[_Piece] = field(default_factory=deque)
    copying: dict[int, list[_Piece]] = field(default_factory=dict)
    failed: bool = False
    # A copy that was given up on may still touch its slot.
    fatal: bool = False

    @property
    def is_done(self) -> bool:
        return not (self.waiting or self.calling or self.copying)


class AIBrixWorker(OffloadingWorker):
    def __init__(
        self,
        settings: Settings,
        geometry: Geometry,
        pages: Pages,
        chunk_tokens: int,
        max_seconds: float,
    ) -> None:
        """`max_seconds` bounds a whole load or store, however many chunks it has."""
        self._blocks_per_chunk = pages.blocks_per_chunk
        self._max_seconds = max_seconds
        self._seconds = min(settings.timeout(chunk_tokens), max_seconds)
        self._jobs: dict[int, _Job] = {}
        self._failures: dict[int, str] = {}
        self._tally = metrics.Tally()
        total = geometry.num_slots + geometry.num_spare_slots
        self._spare_slots = list(range(geometry.num_slots, total))
        self._empty_blocks = [0] * total
        self._calls: queue.PriorityQueue[
            tuple[int, int, tuple[Request, _Job, Future[Reply]] | None]
        ] = queue.PriorityQueue()
        self._order = itertools.count()
        self._link: StoreLink | None = None
        # A stage may hold no KV at all.
        self._host: HostMemory | None = None
        if pages.tensors:
            self._host = HostMemory(pages, total)
        if self._host and settings.backend:
            device_index = pages.tensors[0].tensor.device.index or 0
            setup = Setup(
                settings, geometry.formats, device_index, pages.slot_bytes, pages.groups
            )
            self._link = link = StoreLink(setup, self._tally, self._host.fd)
            threading.Thread(
                target=self._make_calls, args=(link,), name="vllm_aibrix", daemon=True
            ).start()

    def _make_calls(self, link: StoreLink) -> None:
        while call := self._calls.get()[-1]:
            request, job, future = call
            late = job.failed or time.monotonic() > job.deadline
            future.set_result(Reply(cause=TIMEOUT) if late else link.call(request))
            if late and not job.failed:
                link.report(TIMEOUT, "a load or store of many chunks took too long")

    def _call(self, job: _Job, piece: _Piece) -> None:
        request = Request(
            "fetch" if job.is_load else "save",
            [piece.chunk.root],
            self._seconds,
            piece.span.group,
            piece.slot,
            self._empty_blocks[piece.slot],
            piece.chunk.overwrite,
            job.draft,
        )
        piece.call = Future()
        # A request waits for a load, so loads go first.
        self._calls.put(
            (not job.is_load, next(self._order), (request, job, piece.call))
        )

    def _pieces(self, device: DevicePointers, spec: Chunks) -> Iterator[_Piece]:
        chunks = iter(spec.chunks)
        for group in iter_pointer_groups(device, 1):
            step = self._blocks_per_chunk[group.group_idx]
            skip = device.block_indices[group.group_idx] % step
            size = group.n_data_refs * group.group_size
            pointers = device.ptrs[group.dev_ptr_offset :][:size]
            pointers = pointers.reshape(group.n_data_refs, group.group_size)
            for start in range(-skip, group.group_size, step):
                chunk = next(chunks)
                if size:
                    blocks = pointers[:, max(start, 0) : start + step]
                    yield _Piece(chunk, Span(group.group_idx, blocks, max(-start, 0)))
        assert next(chunks, None) is None

    def _is_unsafe(self, slot: int) -> bool:
        return self._link is not None and self._link.may_write_to(slot)

    def _take_spare_slot(self) -> int | None:
        safe = (s for s in reversed(self._spare_slots) if not self._is_unsafe(s))
        if (slot := next(safe, None)) is not None:
            self._spare_slots.remove(slot)
        return slot

    def _add(
        self, job_id: int, is_load: bool, device: DevicePointers, spec: LoadStoreSpec
    ) -> _Job:
        assert isinstance(spec, Chunks)
        pieces = deque(self._pieces(device, spec))
        seconds = min(self._seconds * (len(pieces) + 1), self._max_seconds)
        size = int(device.sizes.sum())
        deadline = time.monotonic() + seconds
        job = _Job(is_load, seconds, deadline, pieces, size, spec.draft)
        for piece in list(pieces):
            if piece.chunk.slot is not None and self._is_unsafe(piece.chunk.slot):
                self._tally.add(metrics.ERRORS, COPY)
                self._fail(job, piece, UNSAFE_SLOT)
        self._jobs[job_id] = job
        return job

    def submit_store(
        self, job_id: int, device_ptrs: DevicePointers, dst_spec: LoadStoreSpec
    ) -> bool:
        job = self._add(job_id, False, device_ptrs, dst_spec)
        for piece in job.waiting:
            assert self._host and piece.chunk.slot is not None
            piece.slot = piece.chunk.slot
            self._empty_blocks[piece.slot] = self._host.empty_blocks(piece.span)
        self._copy(job, list(job.waiting))
        job.waiting.clear()
        return True

    def submit_load(
        self,
        job_id: int,
        src_spec: LoadStoreSpec,
        device_ptrs: DevicePointers,
        expedited: bool = False,
    ) -> bool:
        self._advance_load(self._add(job_id, True, device_ptrs, src_spec))
        return True

    def _copy(self, job: _Job, pieces: list[_Piece]) -> None:
        for _, same_group in itertools.groupby(pieces, lambda piece: piece.span.group):
            assert self._host
            run = list(same_group)
            spans, slots = [p.span for p in run], [p.slot for p in run]
            job.copying[self._host.copy(spans, slots, to_host=not job.is_load)] = run

    def _leave_slot(self, piece: _Piece) -> None:
        if piece.chunk.slot is None:
            self._spare_slots.append(piece.slot)

    def _fail(self, job: _Job, piece: _Piece, cause: str) -> None:
        """Fails a job. A store that only missed the L2 has still filled its slots."""
        if not job.failed:
            self._failures[piece.chunk.ticket] = cause
        job.failed = True
        job.waiting.clear()

    def _advance(self) -> None:
        copied = self._host.finished() if self._host else {}
        for job in self._jobs.values() if copied else ():
            for copy_id in [each for each in job.copying if each in copied]:
                self._end_copy(job, job.copying.pop(copy_id), copied[copy_id])
        for job in self._jobs.values():
            (self._advance_load if job.is_load else self._advance_store)(job)

    def _end_copy(self, job: _Job, pieces: list[_Piece], copy: TransferResult) -> None:
        job.fatal |= copy.fatal
        if not job.is_load:
            # The copy has waited for the model's step, which is no delay of the store.
            job.deadline = time.monotonic() + job.seconds
        if not copy.success:
            self._tally.add(metrics.ERRORS, COPY)
            self._fail(job, pieces[0], COPY)
        for piece in pieces:
            if job.is_load:
                self._leave_slot(piece)
            elif piece.chunk.remote and not job.failed:
                self._call(job, piece)
                job.calling.append(piece)

    def _answered(self, job: _Job) -> Iterator[tuple[_Piece, Reply | None]]:
        while job.calling and ((call := job.calling[0].call) is None or call.done()):
            yield job.calling.popleft(), call.result() if call else None

    def _advance_store(self, job: _Job) -> None:
        for piece, reply in self._answered(job):
            if reply and reply.cause:
                self._failures[piece.chunk.ticket] = reply.cause

    def _advance_load(self, job: _Job) -> None:
        while job.waiting:
            piece = job.waiting[0]
            if piece.chunk.slot is not None:
                piece.slot = piece.chunk.slot
            elif (slot := self._take_spare_slot()) is not None:
                piece.slot = slot
            else:
                if time.monotonic() > job.deadline:
                    self._tally.add(metrics.ERRORS, TIMEOUT)
                    self._fail(job, piece, TIMEOUT)
                break
            if piece.chunk.remote:
                self._call(job, piece)
            job.calling.append(job.waiting.popleft())

        ready = []
        for piece, reply in self._answered(job):
            ready.append(piece)
            if reply:
                self._empty_blocks[piece.slot] = reply.empty_blocks
            if reply and reply.cause:
                self._fail(job, piece, reply.cause)
            elif self._empty_blocks[piece.slot] > piece.span.skip:
                # It was stored for a window that began later than this one.
                self._tally.add(metrics.ERRORS, MISSING)
                self._fail(job, piece, MISSING)
        if job.failed:
            for piece in ready:
                self._leave_slot(piece)
        else:
            self._copy(job, ready)

    def get_finished(self) -> list[TransferResult]:
        self._advance()
        now, results = time.monotonic(), []
        for job_id in [job_id for job_id, job in self._jobs.items() if job.is_done]:
            job = self._jobs.pop(job_id)
            results.append(
                TransferResult(
                    job_id,
                    not job.failed,
                    job.num_bytes,
                    now - job.began,
                    fatal=job.fatal,
                )
            )
        return results

    def _last_copies(self, job_ids: set[int]) -> set[int]:
        """Waits until the jobs will start no more copies. Returns those in flight."""
        jobs = list(filter(None, map(self._jobs.get, job_ids)))
        while any(job.is_load and not job.is_done for job in jobs):
            time.sleep(0.001)
            self._advance()
        return {copy_id for job in jobs for copy_id in job.copying}

    def wait(self, job_ids: set[int]) -> None:
        """Waits until the jobs are done with the device, not with the store."""
        if self._host:
            self._host.wait(self._last_copies(job_ids))

    def make_compute_wait(self, job_ids: set[int]) -> None:
        if self._host:
            self._host.make_compute_wait(self._last_copies(job_ids))

    def take_report(self) -> tuple[dict[int, str], Counter[metrics.Series]]:
        """Why chunks failed, by ticket, and what to add to the metrics."""
        failures, self._failures = self._failures, {}
        return failures, self._tally.take()

    def shutdown(self) -> None:
        if self._link:
            self._link.close()
            self._calls.put((-1, 0, None))
        if self._host:
            self._host.close()
        self._link = self._host = None
