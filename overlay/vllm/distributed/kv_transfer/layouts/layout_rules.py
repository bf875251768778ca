# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Which parallel layouts can exchange KV cache, and what to change if they cannot."""


def check_tp_sizes(local: int, remote: int) -> None:
    """Require that each rank's KV heads come from, or go to, whole ranks.

    Raises:
        ValueError: If neither tensor parallel size divides the other.

    """
    if min(local, remote) < 1 or max(local, remote) % min(local, remote):
        raise ValueError(
            f"KV cache cannot move between tensor parallel sizes {local} (here) and "
            f"{remote} (the remote engine), as neither divides the other. Use TP "
            f"{local} on both sides, or TP 1 with pipeline parallelism on one."
        )


def packed_layout_cure(requested_layout: str | None = None) -> str:
    """What to change when a packed KV cache meets pipeline stages.

    Args:
        requested_layout: The layout that the user asked for. Without one, the
            cache is packed because the model needs that.

    """
    cure = (
        "Use pipeline_parallel_size=1 on both sides. With an MLA or Mamba model, "
        "the producer may keep its stages if both use NixlPushConnector."
    )
    if requested_layout is None:
        return cure
    return f"Set VLLM_KV_CACHE_LAYOUT=LBHNC if the model allows it. Otherwise: {cure}"
