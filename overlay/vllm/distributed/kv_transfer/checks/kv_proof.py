# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Decides whether the KV on offer is what this engine would have computed.

A producer's `remote_proof` is a proof (see `input_proof`) of several claims, and then a
seal. Each claim is a digest that the receiver works out for itself:

    model       the producer's `ModelIdentity`, with and without its media settings
    blocks      the fields that say which blocks to read
    whole       the tokens, the embeddings, the adapter's content and the media
    has media   that input without its media, if it had any
    borrowable  the same, if a receiver can go on from the KV without the media
    continued   the prompt and a token that was not sampled from all of it
    any input   the producer's `check_input` is off

A client can compute such a proof. It cannot compute the seal, whose key only the
handshake carries. A push needs neither `blocks` nor the seal, because its producer
chooses the blocks, and checks the proof in the consumer's registration.

A request *borrows* KV if it lacks part of the input. It must then never compute those
tokens, nor leave their KV to other requests.
"""

import hmac
import secrets
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import regex as re
import torch

from vllm.distributed.kv_transfer.checks.input_proof import (
    ANY_INPUT,
    MISMATCH_ADVICE,
    input_digests,
    make_proof,
    proves,
)
from vllm.distributed.kv_transfer.checks.transfer_params import naming_fields
from vllm.distributed.kv_transfer.identity.config_facts import plain
from vllm.distributed.kv_transfer.identity.model_identity import hash_facts
from vllm.distributed.kv_transfer.kv_connector.utils import MROPE_POSITION_DELTA_KEY
from vllm.multimodal.inputs import MultiModalFeatureSpec
from vllm.outputs import RequestError
from vllm.v1.request import Request

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.distributed.kv_transfer.identity.model_identity import ModelIdentity

NO_PROOF, MODEL_MISMATCH = "no_proof", "model_mismatch"
INPUT_MISMATCH, MISSING_INPUT = "input_mismatch", "missing_input"
# What to log for each cause for which a prompt is computed here.
ADVICE = {
    INPUT_MISMATCH: MISMATCH_ADVICE,
    NO_PROOF: "Computing a prompt locally, because the KV on offer has no valid proof "
    "of where it comes from. Upgrade the other engine, and make the router forward "
    "kv_transfer_params unchanged. To load such KV unchecked, set check_input to "
    "false in this engine's kv_connector_extra_config. vllm:nixl_failures counts "
    'these as "no_proof".',
    MODEL_MISMATCH: "Computing a prompt locally, because the KV on offer comes from "
    'other weights or settings. Compare the last line "Model identity for KV" in the '
    'logs of the two engines. vllm:nixl_failures counts these as "model_mismatch".',
}
NOT_LOADED = RequestError(
    MISSING_INPUT,
    "The decoder was sent placeholders for part of the prompt, so it cannot compute "
    "it, and it does not have the prefill's KV (missing_input). Retry both legs with "
    "n set to 1, or send the decoder the whole input. If that fails too, the decoder's "
    "log says why it does not load the KV.",
)
OTHER_MEDIA = RequestError(
    MISSING_INPUT,
    "The prefill had media that the decode request lacks or has in another form "
    "(missing_input). Send both engines the same media, and give them one model path "
    "and one --mm-hasher-algorithm. Or send the decoder no media, with the prefill's "
    "whole reply and a prompt that ends in text. If the router sends it a dummy on "
    "purpose, set check_input to false in the decoder's kv_connector_extra_config.",
)
_WRONG_TOKEN = RequestError(
    MISSING_INPUT,
    "The decode prompt ends in the prefill's sampled token. With this model the "
    "prefill stops before the end of the prompt, so that token is wrong "
    "(missing_input). Make the router drop it, and send both engines the same prompt.",
)
_PLACEHOLDER_FIELD = re.compile(
    r"(image|img|video|audio|media)(_pad|_patch|_placeholder|_context)?_token_(id|index)"
)


def _placeholder_ids(config: Any) -> Iterator[int]:
    for name, value in config.items() if isinstance(config, dict) else ():
        if _PLACEHOLDER_FIELD.fullmatch(name) and type(value) is int and value > 0:
            yield value
        yield from _placeholder_ids(value)


def _is_dummy(item: MultiModalFeatureSpec) -> bool:
    """Dynamo gives a decoder embeddings that repeat one value, as no encoder does."""
    return any(
        name.endswith("_embeds")
        and isinstance(values := field.data, torch.Tensor)
        and bool((values == values.flatten()[:1]).all())
        for name, field in (item.data or {}).items()
    )


def _seal(key: bytes, body: str) -> str:
    return hmac.digest(key, body.encode(), "sha256")[:16].hex()


def is_sealed(proof: str, key: bytes | None) -> bool:
    body, _, seal = proof.rpartition(".")
    return key is not None and hmac.compare_digest(_seal(key, body), seal)


class _Claims(NamedTuple):
    whole: bytes
    has_media: bytes
    borrowable: bytes
    # What the others are made from.
    text: str


def _input_id(request: Request, claims: _Claims) -> str:
    """Unlike a proof it can be looked up, and so linked. No router sees it."""
    return hash_facts("input", claims.whole.hex(), request.cache_salt)[:16].hex()


class KvProofs:
    """A scheduler's proofs, and its judge of those that it is offered.

    Attributes:
        identity: None until the engine has given it.
        seal_key: For the handshake.

    """

    def __init__(self, vllm_config: "VllmConfig", is_push: bool) -> None:
        config = vllm_config.kv_transfer_config
        assert config is not None
        self.checks_input: bool = config.get_setting("check_input", True)
        self._checks_model = config.get_from_extra_config(
            "enforce_handshake_compat", True
        )
        self._is_push = is_push
        self._placeholders = {
            *_placeholder_ids(plain(vllm_config.model_config.hf_config))
        }
        self.identity: ModelIdentity | None = None
        self.seal_key = secrets.token_bytes(16)

    @property
    def _model(self) -> bytes:
        return b"model" + (self.identity.digest if self.identity else b"")

    def _model_for(self, request: Request) -> bytes:
        """With the settings that count for its media, if it has any."""
        media = self.identity.facts.media if self.identity else None
        return self._model + (hash_facts(media) if request.mm_features else b"")

    def _claims(self, request: Request, num_tokens: int, delta: object) -> _Claims:
        facts, adapter = self.identity.facts if self.identity else None, None
        if request.lora_request is not None:
            content = request.adapter_content or secrets.token_hex()
            adapter = hash_facts(content, facts and facts.adapters).hex()
        whole, rest = input_digests(request, num_tokens, adapter)
        return _Claims(
            hash_facts("whole", whole.hex()),
            hash_facts("has media", text := rest.hex()),
            # Without the media, positions come from the producer's M-RoPE delta.
            hash_facts("borrowable", text, delta or 0),
            text,
        )

    def _offered(self, request: Request, lengths: Iterable[int]) -> Iterator[bytes]:
        cut = request.kv_transfer_facts.cut_tokens
        for length in lengths:
            claims = self._claims(request, length, request.mrope_position_delta)
            yield claims.whole
            if places := [item.mm_position for item in request.mm_features]:
                yield claims.has_media
                # The receiver computes the last token again.
                if max(place.offset + place.length for place in places) < length:
                    yield claims.borrowable
            if cut and request.num_output_tokens:
                tokens = [*cut, request.output_token_ids[0]]
                yield hash_facts("continued", claims.text, tokens)
        if not self.checks_input:
            yield ANY_INPUT

    def prove(
        self, request: Request, lengths: Iterable[int], params: dict[str, Any]
    ) -> str:
        """The `remote_proof` of a finished request's first tokens, for its `params`."""
        claims = [*self._offered(request, lengths), naming_fields(params)]
        if not request.has_private_kv:
            claims += {self._model, self._model_for(request)}
        body = make_proof(claims)
        return f"{body}.{_seal(self.seal_key, body)}"

    def of_prefill(self, request: Request, lengths: Iterable[int]) -> list[bytes]:
        """For a push producer: what a registration's proofs may hold for."""
        claims = [*self._offered(request, lengths), b""]
        if request.has_private_kv:
            return claims
        models = {self._model, self._model_for(request)}
        return claims + [model + claim for model in models for claim in claims]

    def of_registration(self, request: Request, num_tokens: int) -> dict[str, str]:
        """For a push consumer: the fields that say what it accepts."""
        params = request.kv_transfer_params or {}
        if (proven := request.kv_transfer_facts.proven_tokens) is not None:
            num_tokens = proven
        claims = self._claims(request, num_tokens, params.get(MROPE_POSITION_DELTA_KEY))
        accepted = [claims.whole, ANY_INPUT]
        if request.must_load and not request.mm_features:
            accepted.append(claims.borrowable)
        model = self._wanted_model(request) if self._checks_model else b""
        accepted = accepted if self.checks_input else [b""]
        return {
            "proof": make_proof(model + claim for claim in accepted),
            "whole_proof": make_proof([claims.whole]),
            "text_proof": make_proof([claims.has_media]),
            "input_id": _input_id(request, claims),
        }

    def input_id(self, request: Request, num_tokens: int) -> str:
        """For a push producer: the `input_id` of a registration with this input."""
        return _input_id(request, self._claims(request, num_tokens, None))

    def has_input(self, request: Request, params: dict[str, Any]) -> bool:
        """Whether clean parameters offer the KV of the start of a request's input."""
        num_tokens = params.get("remote_num_tokens", 0)
        return num_tokens <= request.num_prompt_tokens and proves(
            params.get("remote_proof"), self._claims(request, num_tokens, None).whole
        )

    def judge(
        self, request: Request, params: dict[str, Any], num_tokens: int, tail: int
    ) -> str | None:
        """Why the KV on offer must not be loaded, or None if it may be.

        Args:
            request: A new request. It is told what is proven, and if it must not
                compute its prompt.
            params: Its clean parameters.
            num_tokens: How many of its tokens are on offer.
            tail: How many of its last tokens this engine computes in any case.

        """
        is_decode = bool(params.get("do_remote_prefill"))
        proof = params.get("remote_proof")
        claims = self._claims(request, num_tokens, params.get(MROPE_POSITION_DELTA_KEY))
        has_input = proves(proof, claims.whole)
        if is_decode and not has_input and (end := self._end_of_placeholders(request)):
            self._borrow(request, end)
        is_early = self._is_push and not params.get("remote_block_ids")
        if is_decode and is_early and request.mm_features and not self.checks_input:
            # No reply will show whether the media are the prefill's or a dummy.
            self._borrow(request, min(num_tokens, request.num_prompt_tokens - tail))
        if proof is None or (not self.checks_input and not self._is_whole(params)):
            # A push producer checks the registration's proof.
            return NO_PROOF if self.checks_input and not self._is_push else None

        if not has_input:
            is_trusted = not self.checks_input or proves(proof, ANY_INPUT)
            if not is_decode:
                if not is_trusted:
                    return INPUT_MISMATCH
            elif is_trusted or (
                not request.mm_features and proves(proof, claims.borrowable)
            ):
                self._borrow(request, min(num_tokens, request.num_prompt_tokens - tail))
            elif proves(proof, claims.has_media):
                return self._fail(request, OTHER_MEDIA)
            else:
                return INPUT_MISMATCH if self._is_whole(params) else NO_PROOF
        if is_decode and proves(
            proof,
            hash_facts("continued", claims.text, request.all_token_ids[num_tokens:]),
        ):
            return self._fail(request, _WRONG_TOKEN)
        if not self._is_whole(params):
            return NO_PROOF
        if self._checks_model and not proves(proof, self._wanted_model(request)):
            return MODEL_MISMATCH
        facts = request.kv_transfer_facts
        facts.proven_tokens, facts.proven_model = num_tokens, self._model
        facts.sealed_proof = proof if self.checks_input else None
        return None

    def has_expired(self, request: Request) -> bool:
        """Whether the weights or the adapter have changed since `judge` said yes."""
        model = request.kv_transfer_facts.proven_model
        return model is not None and (
            (self._checks_model and model != self._model)
            or (request.has_private_kv and not request.must_load)
        )

    def _wanted_model(self, request: Request) -> bytes:
        """A request that borrows its media takes them as the producer encoded them."""
        return self._model if request.must_load else self._model_for(request)

    def _is_whole(self, params: dict[str, Any]) -> bool:
        """Whether the blocks to read are those that the proof was made for."""
        return self._is_push or proves(params["remote_proof"], naming_fields(params))

    def _end_of_placeholders(self, request: Request) -> int:
        """After the last token that stands for media which the request lacks."""
        if places := [m.mm_position for m in request.mm_features if _is_dummy(m)]:
            return max(place.offset + place.length for place in places)
        tokens, ids = request.prompt_token_ids or [], self._placeholders
        has_all = request.mm_features or request.prompt_embeds is not None
        if not ids or has_all or ids.isdisjoint(tokens):
            return 0
        return next(n for n in range(len(tokens), 0, -1) if tokens[n - 1] in ids)

    def _borrow(self, request: Request, num_tokens: int) -> None:
        if not request.must_load:
            request.must_load = num_tokens, NOT_LOADED
            request.make_kv_private()

    def _fail(self, request: Request, error: RequestError) -> str:
        request.must_load = request.num_prompt_tokens + 1, error
        return MISSING_INPUT
