# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What an engine process and its store client say to each other."""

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

MAX_ROOTS_PER_REQUEST = 256


class StoreError(Exception):
    def __init__(self, cause: str, message: str) -> None:
        super().__init__(message)
        self.cause = cause


@dataclass(frozen=True)
class Part:
    """Where one object's payload lies in a slot of host memory, in bytes.

    Attributes:
        num_writers: How many workers hold these same bytes, and take turns.

    """

    id: bytes
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    num_writers: int = 1
    writer_index: int = 0


@dataclass(frozen=True)
class Setup:
    """The first message. The scheduler's has no parts, and no device."""

    settings: Settings
    device_index: int | None = None
    slot_bytes: int = 0
    parts_by_group: list[list[Part]] = field(default_factory=list)


@dataclass(frozen=True)
class Request:
    """Finds, writes or deletes markers, or moves one chunk from or to a slot.

    Attributes:
        overwrite: Whether to save a chunk although it has a marker.

    """

    op: Literal["find", "mark", "unmark", "save", "fetch"]
    roots: list[bytes]
    seconds: float
    group: int = 0
    slot: int = 0
    empty_blocks: int = 0
    overwrite: bool = False


@dataclass
class Reply:
    """The outcome of a request. It succeeded if there is no cause.

    Attributes:
        done: For markers, whether each was found, written or deleted.

    """

    done: list[bool] = field(default_factory=list)
    num_bytes: int = 0
    empty_blocks: int = 0
    cause: str = ""
    message: str = ""
