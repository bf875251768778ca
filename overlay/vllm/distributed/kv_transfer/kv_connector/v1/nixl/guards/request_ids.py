# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What a request's id says about the client's request that it came from.

The second sample of the first prompt of the completion `X` has an id such as
`1_cmpl-X-0-9f3a61c2`. The last part is random, and differs between engines.
"""

import regex as re

_RANDOM_SUFFIX = re.compile(r"-[0-9a-f]{8}$", re.IGNORECASE)
_COMPLETION = re.compile(r"(?s)(?:[0-9]+_)?cmpl-.*-([0-9]{1,7})")


def base_request_id(request_id: str) -> str:
    """The id that both engines share, if the router sent both one `X-Request-Id`."""
    return str(_RANDOM_SUFFIX.sub("", request_id))


def prompt_index(request_id: str) -> int:
    """Which prompt of a completion this is. They all carry one `transfer_id`."""
    match = _COMPLETION.fullmatch(base_request_id(request_id))
    return int(match[1]) if match else 0
