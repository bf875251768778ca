# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Whether a NIXL decode worker can read a prefill worker's pages as they are."""

from typing import Any

_MUST_MATCH = {
    "attn_backend_name": "VLLM_ATTENTION_BACKEND",
    "kv_dtype": "--dtype and --kv-cache-dtype",
    "block_size": "--block-size",
    "dcp_size": "--decode-context-parallel-size",
}


def check_decode_tp(decode: int, prefill: int, num_kv_heads: int) -> None:
    """Require that each decode rank reads its own heads from one prefill rank.

    Raises:
        ValueError: If it would not.

    """
    if decode % prefill:
        raise ValueError(
            f"The decode engine's tensor parallel size, {decode}, must be a multiple "
            f"of the prefill engine's, {prefill}."
        )
    if prefill < num_kv_heads < decode:
        raise ValueError(
            f"Decode ranks cannot share KV heads that the prefill ranks do not. Use a "
            f"decode TP of at most {num_kv_heads}, or a prefill TP of at least that."
        )


def check_peer(
    local: Any, remote: Any, remote_tp_size: int, num_kv_heads: int, use_mla: bool
) -> None:
    """Compare two workers' `NixlAgentMetadata`, as far as the peer has filled it.

    Args:
        local: The decode worker's.
        remote: The prefill worker's.
        remote_tp_size: What the request gives as the prefill engine's TP size.
        num_kv_heads: The whole model's.
        use_mla: Whether all ranks hold the same pages, with no heads in them.

    Raises:
        ValueError: If they disagree. The message names the setting.

    """
    if remote.tp_size not in (None, remote_tp_size):
        raise ValueError(
            f"The request gives tp_size {remote_tp_size}, but the prefill engine has "
            f"{remote.tp_size}. Forward its kv_transfer_params unchanged."
        )
    layout = {} if use_mla else {"kv_cache_layout": "VLLM_KV_CACHE_LAYOUT"}
    for field, setting in (_MUST_MATCH | layout).items():
        ours, theirs = getattr(local, field), getattr(remote, field)
        if theirs not in (None, ours):
            raise ValueError(
                f"The prefill engine has {field} {theirs}, and this one {ours}. Use "
                f"the same {setting} on both."
            )
    if local.dcp_size > 1 and local.tp_size != remote_tp_size:
        raise ValueError("Decode context parallelism needs the same TP size on both.")
    replicated = use_mla or remote_tp_size >= num_kv_heads
    parts = 1 if replicated else local.tp_size // remote_tp_size
    if remote.block_len != local.block_len * parts:
        raise ValueError(
            f"The prefill engine's blocks have {remote.block_len} bytes, not "
            f"{local.block_len * parts}. Use the same model, dtype and block size on "
            "both."
        )
    if parts > 1 and local.kv_cache_layout != "HND":
        raise ValueError(
            "Unequal TP sizes need pages that are laid out by head. Use FlashAttention "
            "or FlashInfer with VLLM_KV_CACHE_LAYOUT=HND, or the same TP size on both."
        )
