# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What the scheduler and its workers say to each other."""

from collections import Counter
from dataclasses import dataclass, field, fields
from typing import NamedTuple

from vllm.v1.kv_offload.base import LoadStoreSpec

from ..base import KVConnectorHandshakeMetadata
from ..offloading.common import OffloadingWorkerMetadata
from .metrics import Series


class Geometry(NamedTuple):
    """What all processes of an engine must agree on.

    Attributes:
        num_slots: Slots of host memory that the scheduler hands out.
        num_spare_slots: Those through which a worker streams loads that have none.

    """

    blocks_per_chunk: int
    num_slots: int
    num_spare_slots: int
    backend: str
    namespace: str


@dataclass
class WorkerFacts(KVConnectorHandshakeMetadata):
    """A worker's geometry, and the byte format of its layers by KV cache group."""

    geometry: Geometry
    formats: dict[int, dict[str, str]]


@dataclass
class Chunk:
    """One group's share of a chunk, on its way in or out.

    Attributes:
        ticket: What a worker names it by if it fails.
        remote: Whether it comes from or goes to the store, or only its slot.

    """

    ticket: int
    root: bytes
    slot: int | None
    remote: bool
    overwrite: bool = False


@dataclass
class Chunks(LoadStoreSpec):
    """By group, then in the order of their tokens."""

    chunks: list[Chunk]


@dataclass
class WorkerReport(OffloadingWorkerMetadata):
    """Adds why chunks failed, by ticket, and what to add to the metrics."""

    failures: dict[int, str] = field(default_factory=dict)
    counts: Counter[Series] = field(default_factory=Counter)

    @classmethod
    def extend(
        cls,
        base: OffloadingWorkerMetadata,
        failures: dict[int, str],
        counts: Counter[Series],
    ) -> "WorkerReport":
        values = {
            f.name: getattr(base, f.name) for f in fields(OffloadingWorkerMetadata)
        }
        return cls(**values, failures=failures, counts=counts)

    def aggregate(self, other: "WorkerReport") -> "WorkerReport":
        return self.extend(
            super().aggregate(other),
            self.failures | other.failures,
            self.counts + other.counts,
        )
