# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The connector's Prometheus counters."""

import threading
from collections import Counter
from collections.abc import Mapping

from vllm.v1.kv_offload.base import OffloadingCounterMetadata

from ..offloading.metrics import OffloadingConnectorStats

HITS = "vllm:aibrix_chunk_hits"
MISSES = "vllm:aibrix_chunk_misses"
STORED = "vllm:aibrix_chunks_stored"
BYTES = "vllm:aibrix_bytes"
ERRORS = "vllm:aibrix_errors"

DEFINITIONS = {
    HITS: OffloadingCounterMetadata("Chunks loaded, by tier.", ("tier",)),
    MISSES: OffloadingCounterMetadata("Whole chunks of prompts that no tier had."),
    STORED: OffloadingCounterMetadata("Chunks that became readable in the store."),
    BYTES: OffloadingCounterMetadata(
        "Bytes read from and written to the store.", ("direction",)
    ),
    ERRORS: OffloadingCounterMetadata("Failed cache operations.", ("cause",)),
}

# A counter's name, then the values of its labels.
Series = tuple[str, ...]


class Tally:
    """What a process has counted since it last reported. Thread-safe."""

    def __init__(self) -> None:
        self._counts: Counter[Series] = Counter()
        self._lock = threading.Lock()

    def add(self, *series: str, count: int = 1) -> None:
        with self._lock:
            self._counts[series] += count

    def take(self) -> Counter[Series]:
        with self._lock:
            counts, self._counts = self._counts, Counter()
        return +counts


def as_stats(counts: Mapping[Series, int]) -> OffloadingConnectorStats:
    stats = OffloadingConnectorStats()
    for (name, *labels), count in counts.items():
        stats.increase_counter(name, count, tuple(labels))
    return stats
