# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What an engine process and its store client say to each other."""

import math
from dataclasses import dataclass, field
from typing import Literal

from .settings import Settings

# Causes of failure, as the metrics name them.
UNAVAILABLE = "unavailable"
TIMEOUT = "timeout"
DISCONNECTED = "disconnected"
IO = "io"
MISSING = "missing"
CORRUPT = "corrupt"
COPY = "copy"
FULL = "full"

MAX_ROOTS_PER_REQUEST = 256


class StoreError(Exception):
    def __init__(self, cause: str, message: str) -> None:
        super().__init__(message)
        self.cause = cause


@dataclass(frozen=True)
class Part:
    """Where one part's payload lies in a slot of host memory, in bytes.

    Attributes:
        num_writers: How many workers hold these same bytes, and take turns.
        strand: Which head it is. Parts of one strand have the same readers.

    """

    id: bytes
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    num_writers: int = 1
    writer_index: int = 0
    strand: str = ""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def is_written_here(self, root: bytes) -> bool:
        return root[0] % self.num_writers == self.writer_index


@dataclass(frozen=True)
class Group:
    """A worker's share of a KV cache group.

    Attributes:
        parts: By the version of a format.
        kind: Groups of one kind hold different layers of the same chunks.

    """

    parts: dict[int, list[Part]]
    kind: int = 0
    tokens_per_block: int = 1


@dataclass(frozen=True)
class Setup:
    """The first message. The scheduler's has no groups, and no device.

    Attributes:
        formats: The versions to read, in turn. The first is also written.

    """

    settings: Settings
    formats: tuple[int, ...]
    device_index: int | None = None
    slot_bytes: int = 0
    groups: list[Group] = field(default_factory=list)


@dataclass(frozen=True)
class Request:
    """Finds, publishes or withdraws chunks, or moves one from or to a slot.

    Attributes:
        roots: For each chunk, its roots in all the formats that are read, joined.
        overwrite: Whether to save a chunk although it is published.
        draft: Sets apart what this engine has saved but not yet published.
        contents: To publish chunks, the tables of all workers' packs.
        avoid: The servers or folders to leave alone.

    """

    op: Literal["find", "mark", "unmark", "save", "fetch"]
    roots: list[bytes]
    seconds: float
    group: int = 0
    slot: int = 0
    empty_blocks: int = 0
    overwrite: bool = False
    draft: str = ""
    contents: bytes = b""
    avoid: list[str] = field(default_factory=list)


@dataclass
class Reply:
    """The outcome of a request. It succeeded if there is no cause.

    Attributes:
        done: Whether each chunk was found, published or withdrawn.
        stuck: The servers or folders that did not answer in time.

    """

    done: list[bool] = field(default_factory=list)
    num_bytes: int = 0
    empty_blocks: int = 0
    cause: str = ""
    message: str = ""
    stuck: list[str] = field(default_factory=list)
