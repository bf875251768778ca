# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Makes all pipeline stages use one KV cache block size.

Each worker sizes its blocks from the attention backends of its own layers. A stage
may have none, or others than the rest, such as a draft model's.
"""

from functools import partial
from typing import NamedTuple

from vllm.platforms import current_platform
from vllm.v1.executor.abstract import Executor
from vllm.v1.worker.worker_base import WorkerBase

# A stage may round the largest size up again, so agreeing can take several rounds.
_MAX_ROUNDS = 4


class _Sizes(NamedTuple):
    """The fields of CacheConfig that `update_block_size_for_backend` sets."""

    block_size: int
    mamba_block_size: int | None
    mamba_page_size_padded: int | None
    skip_page_size_padded: int | None


def agree_on_block_size(executor: Executor) -> None:
    """Raise every worker's block size to the largest that any stage needs."""
    floor = None
    for _ in range(_MAX_ROUNDS):
        reports = executor.collective_rpc(partial(_realign, floor=floor))
        needs = [sizes for sizes in reports if sizes is not None]
        block_sizes = {sizes.block_size for sizes in needs}
        if len(block_sizes) <= 1:
            if needs and len(needs) < len(reports):
                executor.collective_rpc(partial(_adopt, sizes=needs[0]))
            return
        floor = max(block_sizes)
    raise ValueError(
        f"The pipeline stages need different KV cache block sizes "
        f"({sorted(block_sizes)}). Set --block-size to a multiple of them all."
    )


def _realign(worker: WorkerBase, floor: int | None) -> _Sizes | None:
    """The worker's sizes, or None if it has no attention layer to ask."""
    if not current_platform._find_non_ssm_backends(worker.vllm_config):
        return None
    config = worker.vllm_config.cache_config
    if floor is not None and config.block_size < floor:
        user_specified = config.user_specified_block_size
        config.block_size, config.user_specified_block_size = floor, True
        current_platform.update_block_size_for_backend(worker.vllm_config)
        config.user_specified_block_size = user_specified
    return _Sizes(*(getattr(config, name) for name in _Sizes._fields))


def _adopt(worker: WorkerBase, sizes: _Sizes) -> None:
    for name, value in sizes._asdict().items():
        setattr(worker.vllm_config.cache_config, name, value)
