# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What the scheduler and its workers say to each other."""

from collections import Counter
from dataclasses import dataclass, field, fields
from typing import NamedTuple

from vllm.v1.kv_offload.base import LoadStoreSpec

from ..base import KVConnectorHandshakeMetadata, KVConnectorWorkerMetadata
from ..offloading.common import OffloadingWorkerMetadata
from .metrics import Series

# A chunk failed because a killed client's read may yet land in its slot.
UNSAFE_SLOT = "unsafe slot"


class Geometry(NamedTuple):
    """What all processes of an engine must agree on.

    Attributes:
        num_slots: Slots of host memory that the scheduler hands out.
        num_spare_slots: Those through which a worker streams loads that have none.
        formats: The versions of the store's format to read. The first is written.

    """

    blocks_per_chunk: int
    num_slots: int
    num_spare_slots: int
    backend: str
    namespace: str
    formats: tuple[int, ...]


@dataclass
class WorkerFacts(KVConnectorHandshakeMetadata):
    """What the scheduler needs to know of a worker, to name and publish chunks.

    Attributes:
        formats: By the store's format, KV cache group and layer, its byte format.
        tables: By KV cache group, those of the packs that it may write.

    """

    geometry: Geometry
    formats: dict[int, dict[int, dict[str, str]]]
    tables: dict[int, list[bytes]] = field(default_factory=dict)


class Scope(NamedTuple):
    """One kind of layer.

    Attributes:
        digests: For each format, of the model and of all layers of the kind.
        contents: The tables of all workers' packs of a chunk.

    """

    digests: tuple[bytes, ...]
    contents: bytes


@dataclass
class Chunk:
    """One group's share of a chunk, on its way in or out.

    Attributes:
        ticket: What a worker names it by if it fails.
        root: Its roots in all formats, joined.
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
    draft: str = ""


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

    def aggregate(self, other: KVConnectorWorkerMetadata) -> "WorkerReport":
        base = super().aggregate(other)
        assert isinstance(other, WorkerReport)
        assert isinstance(base, OffloadingWorkerMetadata)
        return self.extend(
            base,
            self.failures | other.failures,
            self.counts + other.counts,
        )
