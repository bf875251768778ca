# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Finds the prefills of a list of prompts, when a reply names only the first.

The Rust front end makes a request of each prompt, with the ids `cmpl-X-0`, `cmpl-X-1`
and so on. It replies with the first one's `kv_transfer_params`, and gives those to all
the prompts of the decode leg. So the decoder asks the producer for the others.
"""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import msgspec
import regex as re
import zmq

from vllm.distributed.kv_transfer.checks.transfer_params import clean_params
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards import timing
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.request_ids import (
    base_request_id,
    without_suffix,
)
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.utils import zmq_ctx
from vllm.utils.network_utils import make_zmq_path
from vllm.v1.request import Request

Params = dict[str, Any]
_QUERY = b"list_prompts"
_LATER_PROMPT = re.compile(r"(cmpl-.*)-([1-9][0-9]{0,8})")


class ListOffers:
    """A producer's side: the replies of the finished prefills that it still holds."""

    def __init__(self) -> None:
        self._offers: dict[str, tuple[str, int, Params]] = {}

    def add(self, request: Request, params: Params) -> None:
        if match := _LATER_PROMPT.fullmatch(base_request_id(request)):
            self._offers[request.request_id] = match[1], int(match[2]), params

    def remove(self, request_ids: Iterable[str]) -> None:
        for request_id in request_ids:
            self._offers.pop(request_id, None)

    def answer(self, frames: Sequence[bytes]) -> bytes | None:
        """On the side channel's thread. None if the query is of another kind."""
        try:
            kind, name = msgspec.msgpack.decode(frames[-1], type=tuple[bytes, str])
        except (IndexError, ValueError, msgspec.DecodeError):
            return None
        if kind != _QUERY:
            return None
        offers = list(self._offers.values())
        reply: bytes = msgspec.msgpack.encode(
            {index: params for each, index, params in offers if each == name}
        )
        return reply


def _ask(host: str, port: int, name: str) -> dict[int, Params]:
    """A producer that is silent, or does not know the query, offers nothing."""
    with (
        contextlib.suppress(zmq.ZMQError, ValueError, msgspec.DecodeError),
        zmq_ctx(zmq.REQ, make_zmq_path("tcp", host, port)) as sock,
    ):
        sock.setsockopt(zmq.RCVTIMEO, int(timing.LIST_QUERY_TIMEOUT_S * 1000))
        sock.send(msgspec.msgpack.encode((_QUERY, name)))
        offers: dict[int, Params] = msgspec.msgpack.decode(
            sock.recv(), type=dict[int, Params]
        )
        return offers
    return {}


class _Held(NamedTuple):
    first: Params
    position: int
    list_key: tuple[str, int, str]
    deadline: float


class ListPrompts:
    """A decoder's side: the later prompts that wait for their own parameters."""

    def __init__(
        self, clock: Callable[[], float], has_input: Callable[[Request, Params], bool]
    ) -> None:
        self._clock, self._has_input = clock, has_input
        self._held: dict[Request, _Held] = {}
        self._queries: dict[tuple[str, int, str], Future[dict[int, Params]]] = {}
        self._threads = ThreadPoolExecutor(32, "vllm-nixl-list-prompts")

    def __contains__(self, request: Request) -> bool:
        return request in self._held

    @property
    def is_asking(self) -> bool:
        return bool(self._held)

    def hold(self, request: Request) -> bool:
        """If a new request has another prompt's parameters, take them away."""
        params = request.kv_transfer_params or {}
        match = _LATER_PROMPT.fullmatch(base_request_id(request))
        if not (match and params.get("do_remote_prefill")) or request.abort_immediately:
            return False
        try:
            first = clean_params(params, needs_blocks=True)
        except (ValueError, TypeError):
            return False
        prefill_id = without_suffix(first["remote_request_id"]).removeprefix("0_")
        # A stock producer sends no proof, and its side channel would die of the query.
        if prefill_id != f"{match[1]}-0" or "remote_proof" not in first:
            return False
        key = first["remote_host"], first["remote_port"], match[1]
        if key not in self._queries:
            self._queries[key] = self._threads.submit(_ask, *key)
        deadline = self._clock() + timing.LIST_QUERY_TIMEOUT_S
        self._held[request] = _Held(first, int(match[2]), key, deadline)
        request.kv_transfer_params = None
        return True

    def release(self) -> list[Request]:
        """Those whose wait is over, in order. Each has its own parameters, or none."""
        released, now = [], self._clock()
        for request, held in list(self._held.items()):
            query = self._queries[held.list_key]
            if query.done() or now > held.deadline:
                del self._held[request]
                offer = query.result().get(held.position) if query.done() else None
                request.kv_transfer_params = self._choose(request, held.first, offer)
                released.append(request)
        for key in self._queries.keys() - {h.list_key for h in self._held.values()}:
            self._queries.pop(key).cancel()
        return released

    def _choose(
        self, request: Request, first: Params, offer: Params | None
    ) -> Params | None:
        if offer is None:
            # The ids may only look like those of a list.
            return first if self._has_input(request, first) else None
        # The router may have rewritten the address.
        kept = ("remote_host", "remote_port", "sample_index")
        return offer | {name: first[name] for name in kept if name in first}
