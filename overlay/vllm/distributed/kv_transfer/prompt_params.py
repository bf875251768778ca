# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The `kv_transfer_params` of a request that has several prompts.

A proxy forwards one dictionary from the prefill to the decode leg. It is the first
prompt's, and its `other_prompts` lists the fields in which each later one differs:

    {"remote_host": "p", "remote_block_ids": [[1, 2]],
     "other_prompts": [{"remote_block_ids": [[3]]}]}

So a field that the proxy rewrites, such as the host, changes for all of them.
"""

from collections.abc import Sequence
from typing import Any

from vllm import envs
from vllm.sampling_params import SamplingParams

Params = dict[str, Any]
_OTHERS = "other_prompts"
# What a finished prefill says about its own prompt.
_OF_ONE_PROMPT = (
    "remote_block_ids",
    "remote_num_tokens",
    "remote_input_proof",
    "remote_proof",
)


def merge_prompt_params(replies: Sequence[Params | None]) -> Params | None:
    """The parameters of a response, given those of its prompts in order."""
    first, *others = replies
    if first is None or not others:
        return first
    differences = [
        other and {k: v for k, v in other.items() if k not in first or first[k] != v}
        for other in others
    ]
    return first | {_OTHERS: differences}


def split_prompt_params(params: Params) -> list[Params]:
    """The parameters of each prompt that has any, for as many as a request may have."""
    count = min(1 + len(_others(params)), envs.VLLM_MAX_COMPLETION_PROMPTS)
    return [own for index in range(count) if (own := _of_prompt(params, index))]


def select_prompt_params(sampling_params: SamplingParams, index: int) -> None:
    """Leave a prompt only the parameters that are meant for it."""
    extra_args = sampling_params.extra_args or {}
    if isinstance(params := extra_args.get("kv_transfer_params"), dict):
        own = _of_prompt(params, index)
        sampling_params.extra_args = extra_args | {"kv_transfer_params": own}


def _others(params: Params) -> list[Any]:
    others = params.get(_OTHERS)
    return others if isinstance(others, list) else []


def _of_prompt(params: Params, index: int) -> Params | None:
    first, others = {k: v for k, v in params.items() if k != _OTHERS}, _others(params)
    if index == 0 or not first.get("remote_block_ids"):
        return first
    if index <= len(others) and isinstance(others[index - 1], dict):
        own: Params = first | others[index - 1]
        return own
    # This prompt has no entry, and must not get the first one's blocks. A request
    # to the prefiller, or in push mode, works without remote block ids.
    if first.get("do_remote_decode") or first.get("transfer_mode") == "push":
        return {k: v for k, v in first.items() if k not in _OF_ONE_PROMPT}
    return None
