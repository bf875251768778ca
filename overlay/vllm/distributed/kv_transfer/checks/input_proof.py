# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Shows that KV was computed from a request's own input, without telling the input.

The input is all that changes KV: the tokens, the LoRA adapter, the multimodal items
and the prompt embeddings. Its *digest* stays inside an engine. What travels is a
*proof*: a random salt, and for each digest a keyed hash of it.

    proof = make_proof(offered_digests(prefill, 100))
    proves(proof, *named_digests(decode, 100))

A decoder may be given a prompt's tokens without its media, as with
`--language-model-only`. It then takes the producer's word for the media.

Two proofs of one input cannot be linked. Whoever can guess a whole input can confirm
the guess, as the receiver has to.
"""

import hashlib
import hmac
import json
import secrets
from array import array
from collections.abc import Iterable

import torch

from vllm.v1.request import Request
from vllm.v1.utils import tensor_data

# Among a prefill's digests, this says that the producer's input check is off.
ANY_INPUT = b"any input"
MISMATCH_ADVICE = (
    "Computing a prompt locally, because the KV on offer comes from another input. "
    "The router must send both engines the same prompt, with JSON keys such as those "
    "of `tools` in the same order, the same media, and the same LoRA adapter. A later "
    "turn must repeat the earlier ones exactly. If the router sends placeholder "
    "tokens on purpose, set check_input to false in kv_connector_extra_config. "
    'vllm:nixl_failures counts these as "input_mismatch".'
)


def offered_digests(request: Request, num_tokens: int) -> list[bytes]:
    """What a sender can prove of the KV of a request's first `num_tokens` tokens."""
    whole, without_media = named_digests(request, num_tokens)
    return [whole, without_media] if request.mm_features else [whole]


def named_digests(request: Request, num_tokens: int) -> tuple[bytes, bytes]:
    """The `input_digests` that know a LoRA adapter by its name."""
    lora = request.lora_request
    # The path too, as in the prefix cache: a name can be given to another adapter.
    return input_digests(request, num_tokens, lora and (lora.lora_name, lora.lora_path))


def input_digests(
    request: Request, num_tokens: int, adapter: object
) -> tuple[bytes, bytes]:
    """With the media and without them. `adapter` names the LoRA in JSON values."""
    header = [num_tokens, adapter]
    digest = hashlib.sha256(json.dumps(header).encode())
    digest.update(array("i", request._all_token_ids)[:num_tokens])
    if (embeds := request.prompt_embeds) is not None:
        embeds = embeds[:num_tokens]
        rows = torch.arange(len(embeds))
        if request.prompt_is_token_ids is not None:
            rows = rows[~torch.tensor(request.prompt_is_token_ids[: len(embeds)])]
            embeds = embeds[rows]
        if len(rows):
            digest.update(tensor_data(rows))
            digest.update(tensor_data(embeds))
    items = [
        (item.identifier, item.mm_position.offset, item.mm_position.length)
        for item in request.mm_features
        if item.mm_position.offset < num_tokens
    ]
    rest = digest.digest()
    return hashlib.sha256(rest + json.dumps(items).encode()).digest(), rest


def make_proof(digests: Iterable[bytes]) -> str:
    """A proof that holds for each of the digests."""
    salt = secrets.token_hex(16)
    return ".".join([salt, *(_tag(salt, digest) for digest in digests)])


def proves(proof: object, *digests: bytes) -> bool:
    """Whether a proof holds for one of the digests. A malformed one holds for none."""
    if not isinstance(proof, str) or not proof.isascii():
        return False
    salt, *tags = proof.split(".")
    return any(_tag(salt, digest) in tags for digest in digests)


def _tag(salt: str, digest: bytes) -> str:
    return hmac.digest(salt.encode(), digest, "sha256")[:16].hex()
