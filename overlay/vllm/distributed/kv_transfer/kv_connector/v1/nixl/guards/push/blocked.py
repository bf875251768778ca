# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Notices a push producer that cannot go on until a consumer claims a prefill."""

from collections.abc import Callable

from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards import timing
from vllm.v1.request import Request, RequestStatus


class BlockedPrefills:
    """The scheduler's unfinished prefills, and how long none has been able to run."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._prefills: dict[str, Request] = {}
        self._idle_since: float | None = None

    def add(self, request: Request) -> None:
        self._prefills[request.request_id] = request

    def remove(self, request: Request) -> None:
        self._prefills.pop(request.request_id, None)

    def on_step(self, num_tokens: int, holds_prefills: bool) -> set[str]:
        """Those that are blocked, after a step that scheduled so many tokens."""
        if (
            num_tokens
            or not (holds_prefills and self._prefills)
            or any(r.status == RequestStatus.RUNNING for r in self._prefills.values())
        ):
            self._idle_since = None
            return set()
        now = self._clock()
        if self._idle_since is None:
            self._idle_since = now
        return set(
            self._prefills if now - self._idle_since > timing.BLOCKED_AFTER_S else ()
        )
