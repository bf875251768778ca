# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The scheduler's view of which chunks the store has."""

import math
import secrets
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from time import monotonic
from typing import Any

from cachetools import LRUCache, TTLCache

from vllm.v1.kv_offload.async_lookup import AsyncLookupManager
from vllm.v1.kv_offload.base import OffloadKey, ReqContext

from . import metrics
from .link import StoreLink
from .store_client.messages import MAX_ROOTS_PER_REQUEST, Request, Setup

# For this long, a chunk that was seen is taken to be there still.
_TRUST_SECONDS = 30
_MAX_REMEMBERED = 1 << 16


class StoreIndex(AsyncLookupManager):
    """Looks chunks up by their roots."""

    def __init__(self, setup: Setup, seconds: float, tally: metrics.Tally) -> None:
        self._link, self._seconds, self._tally = StoreLink(setup, tally), seconds, tally
        # Sets apart what this engine's workers have saved, until it is published.
        self.draft = secrets.token_hex(8)
        self._seen: TTLCache[bytes, bool] = TTLCache(_MAX_REMEMBERED, _TRUST_SECONDS)
        self._damaged: LRUCache[bytes, bool] = LRUCache(_MAX_REMEMBERED)
        self._writer = ThreadPoolExecutor(1, "vllm_aibrix_markers")
        self._writes: deque[tuple[list[bytes], Future[list[bool]]]] = deque()
        # A chunk cannot be loaded before it is published.
        self._publishing: set[bytes] = set()
        self._deadlines: dict[str, float] = {}
        super().__init__("aibrix")

    def _call(
        self, op: Any, roots: Sequence[bytes], contents: bytes = b""
    ) -> list[bool]:
        done: list[bool] = []
        for start in range(0, len(roots), MAX_ROOTS_PER_REQUEST):
            batch = list(roots[start : start + MAX_ROOTS_PER_REQUEST])
            reply = self._link.call(
                Request(op, batch, self._seconds, draft=self.draft, contents=contents)
            )
            done += reply.done or [False] * len(batch)
        return done

    def batch_lookup(
        self, keys: list[OffloadKey], req_context: ReqContext
    ) -> list[bool]:
        if monotonic() > self._deadlines.get(req_context.req_id, math.inf):
            return [False] * len(keys)
        return self._call("find", keys)

    def has(self, root: bytes, req_context: ReqContext) -> bool | None:
        """None until the store has answered."""
        if root in self._publishing:
            return None
        if root in self._seen:
            return True
        found: bool | None = self.lookup(OffloadKey(root), req_context)
        if found:
            self._seen[root] = True
        return found

    def expire_lookups(self, req_id: str, deadline: float) -> None:
        """After this time, what a request has yet to hear of counts as missing."""
        self._deadlines[req_id] = deadline

    def cleanup(self, req_id: str) -> None:
        self._deadlines.pop(req_id, None)
        super().cleanup(req_id)

    def has_seen(self, root: bytes) -> bool:
        return root in self._seen

    def is_damaged(self, root: bytes) -> bool:
        return root in self._damaged

    def add(self, roots: list[bytes], contents: bytes) -> None:
        """Publishes chunks of one kind, of which every part has been saved."""
        for root in roots:
            self._seen[root] = True
            self._damaged.pop(root, None)
        self._publishing.update(roots)
        self.mark_present(list(map(OffloadKey, roots)))
        write = self._writer.submit(self._call, "mark", roots, contents)
        self._writes.append((roots, write))

    def doubt(self, roots: list[bytes]) -> None:
        """Asks again before it next relies on these chunks."""
        for root in roots:
            self._seen.pop(root, None)
        self.mark_miss(list(map(OffloadKey, roots)))

    def withdraw(self, roots: list[bytes]) -> None:
        """Hides chunks from all engines until they have been saved again."""
        self.doubt(roots)
        self._damaged.update(dict.fromkeys(roots, True))
        self._writes.append(([], self._writer.submit(self._call, "unmark", roots)))

    def end_step(self) -> None:
        self.flush()
        while self._writes and self._writes[0][1].done():
            roots, write = self._writes.popleft()
            self._publishing.difference_update(roots)
            failed = [root for root, done in zip(roots, write.result()) if not done]
            self.doubt(failed)
            self._tally.add(metrics.STORED, count=len(roots) - len(failed))

    @property
    def is_writing(self) -> bool:
        return bool(self._writes)

    def shutdown(self) -> None:
        self._link.close()
        self._writer.shutdown()
        super().shutdown()
