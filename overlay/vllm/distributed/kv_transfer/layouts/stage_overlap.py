# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Which pipeline stages of two engines exchange KV cache.

A stage is the set of the names of its KV layers. Two stages exchange KV if they
share a layer, so neither engine needs to know how the other was partitioned.
"""

from collections import Counter
from collections.abc import Iterable, Set


def overlapping_stages(layers: Set[str], stages: Iterable[Set[str]]) -> list[int]:
    """Return the PP ranks of the `stages` that hold any of `layers`."""
    return [rank for rank, stage in enumerate(stages) if not layers.isdisjoint(stage)]


def check_same_layers(local: Iterable[Set[str]], remote: Iterable[Set[str]]) -> None:
    """Require that the remote stages hold each local layer once, and no other.

    The check covers the whole model, so all local stages reach one verdict.

    Raises:
        ValueError: If they do not.

    """
    wanted = Counter(name for stage in local for name in stage)
    held = Counter(name for stage in remote for name in stage)
    if held != wanted:
        raise ValueError(
            "The remote engine's pipeline stages do not hold each KV layer exactly "
            f"once: they lack {_some(wanted - held)} and have "
            f"{_some(held - wanted)} in excess. Serve the same model and draft "
            "model on both sides, and forward pp_size in kv_transfer_params."
        )


def _some(layers: Counter[str]) -> str:
    return f"{len(layers)} (such as {min(layers)})" if layers else "none"
