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
