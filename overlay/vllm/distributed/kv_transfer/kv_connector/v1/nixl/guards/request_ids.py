# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What a request's id says about the client's request that it came from.

The first sample of the third prompt of the completion `X` has an id such as
`0_cmpl-X-2-9f3a61c2`. The last part is random, and differs between engines.
"""

import regex as re

from vllm.v1.request import Request

_RANDOM_SUFFIX = re.compile(r"-[0-9a-f]{8}$", re.IGNORECASE)


def base_request_id(request: Request) -> str:
    """The id that both engines share, if the router sent both one `X-Request-Id`."""
    request_id = request.request_id
    if "sample_index" in (request.kv_transfer_params or {}):
        # A router may ask the prefill for a single sample.
        request_id = request_id.partition("_")[2]
    return str(_RANDOM_SUFFIX.sub("", request_id))
