# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Lets one request read a remote prefill that several requests name."""

from vllm.v1.request import Request, RequestStatus

_LOADING = (RequestStatus.WAITING, RequestStatus.WAITING_FOR_REMOTE_KVS)


class SharedPrefills:
    """Tracks the unfinished requests that name each remote prefill.

    The samples of a request with `n > 1` all carry the same `kv_transfer_params`,
    but the producer frees its blocks after one round of notifications. So only
    the first request reads. The others wait for it, then take the prompt from
    the local prefix cache or compute it.
    """

    def __init__(self) -> None:
        self._readers: dict[str, Request] = {}
        self._reader_by_follower: dict[str, Request] = {}

    @staticmethod
    def _key(request: Request) -> str:
        params = request.kv_transfer_params or {}
        return repr((params.get("remote_engine_id"), params.get("remote_request_id")))

    def add(self, request: Request) -> None:
        """Register a new request. One that must not read stops asking to."""
        params = request.kv_transfer_params or {}
        if not (params.get("do_remote_prefill") and params.get("remote_request_id")):
            return
        reader = self._readers.setdefault(self._key(request), request)
        if reader is not request:
            self._reader_by_follower[request.request_id] = reader
            request.kv_transfer_params = params | {"do_remote_prefill": False}

    def follows(self, request: Request) -> bool:
        """Whether another request reads this one's remote prefill."""
        return request.request_id in self._reader_by_follower

    def must_wait(self, request: Request) -> bool:
        """Whether another request is still loading this one's prompt."""
        reader = self._reader_by_follower.get(request.request_id)
        return reader is not None and reader.status in _LOADING

    def remove(self, request: Request) -> None:
        """Forget a finished request."""
        self._reader_by_follower.pop(request.request_id, None)
        if self._readers.get(self._key(request)) is request:
            del self._readers[self._key(request)]
