# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""How a guard tells its worker that a load has failed."""

from typing import NamedTuple


class LoadFailure(NamedTuple):
    """The cause is a label of `vllm:nixl_failures`, and the note is for the log."""

    request_id: str
    cause: str
    note: str = ""


def timed_out(request_id: str, timeout: float) -> LoadFailure:
    return LoadFailure(
        request_id,
        "timeout",
        f"No progress for {timeout:g} s (kv_transfer_timeout). Is the producer frozen "
        "or cut off?",
    )
