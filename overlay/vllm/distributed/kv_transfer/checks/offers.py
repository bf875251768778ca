# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A scheduler's offers of KV, and what it does about its verdict on another's."""

from collections.abc import Callable
from typing import Any

from vllm.distributed.kv_transfer.checks.input_proof import make_proof, offered_digests
from vllm.distributed.kv_transfer.checks.kv_proof import (
    ADVICE,
    MODEL_MISMATCH,
    KvProofs,
)
from vllm.distributed.kv_transfer.kv_connector.utils import MROPE_POSITION_DELTA_KEY
from vllm.logger import init_logger
from vllm.v1.request import Request

logger = init_logger(__name__)


class Offers:
    """KV that is *declined* is only released. Its request computes the prompt."""

    def __init__(
        self,
        proofs: KvProofs,
        is_full_attention: bool,
        count_failure: Callable[[str], None],
    ) -> None:
        self._proofs, self._is_full_attention = proofs, is_full_attention
        self._count_failure = count_failure

    def judge(
        self, request: Request, params: dict[str, Any], limit: int, tail: int
    ) -> None:
        """Decline the KV that clean parameters offer, unless it is proven.

        The request can load at most `limit` tokens, and computes its last `tail`.
        """
        if request.abort_immediately:
            # It stands in for a rejected request, and lacks its prompt.
            request.kv_transfer_facts.is_declined = True
            return
        num_tokens = min(params.get("remote_num_tokens") or limit, limit)
        if cause := self._proofs.judge(request, params, num_tokens, tail):
            self._decline(request, cause)

    def recheck(self, request: Request) -> None:
        """The weights may have changed while the request was waiting."""
        if not request.num_preemptions and self._proofs.has_expired(request):
            request.kv_transfer_facts.proven_model = None
            self._decline(request, MODEL_MISMATCH)

    def add_proofs(self, request: Request, params: dict[str, Any]) -> None:
        """Complete the parameters that offer a finished request's KV."""
        lengths = self.lengths(request, params["remote_num_tokens"])
        params["remote_proof"] = self._proofs.prove(request, lengths, params)
        if self._proofs.checks_input:
            params["remote_input_proof"] = make_proof(_inputs(request, lengths))

    def digests(self, request: Request, lengths: set[int]) -> list[bytes]:
        """For a push producer: which registrations a prefill may answer."""
        return self._proofs.of_prefill(request, lengths) + _inputs(request, lengths)

    def lengths(self, request: Request, num_tokens: int) -> set[int]:
        """How many tokens a consumer may load, of a request that computed so many."""
        lengths = {min(num_tokens, request.num_tokens)}
        if self._is_full_attention:
            # Only that can do without what was generated after the prompt.
            lengths.add(request.num_prompt_tokens)
        return lengths

    def _decline(self, request: Request, cause: str) -> None:
        request.kv_transfer_facts.is_declined = True
        # The sender's M-RoPE position delta belongs to the KV on offer. The worker
        # takes it from the parameters as they came.
        extra_args = request.sampling_params and request.sampling_params.extra_args
        if params := (extra_args or {}).get("kv_transfer_params"):
            params.pop(MROPE_POSITION_DELTA_KEY, None)
        if advice := ADVICE.get(cause):
            logger.warning_once(advice)
        self._count_failure(cause)


def _inputs(request: Request, lengths: set[int]) -> list[bytes]:
    """For a consumer that knows no `remote_proof`, and checks the input alone."""
    if request.has_private_kv:
        return []
    return [digest for length in lengths for digest in offered_digests(request, length)]
