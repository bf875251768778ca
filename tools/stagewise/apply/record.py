"""The record in a patched tree: what we changed, and the bytes that were there.

`docs/applying.md` describes the format. Every later release must read it.
"""

import base64
import json
import zlib
from dataclasses import dataclass
from typing import Any

from stagewise.apply.tree import STATE_FOLDER, Tree
from stagewise.errors import StagewiseError
from stagewise.paths import is_safe_path

FORMAT = 1
RECORD_PATH = f"{STATE_FOLDER}/record.json"


@dataclass(frozen=True)
class Change:
    """One file before and after patching. None is a missing file."""

    path: str
    original: bytes | None
    patched: bytes | None


@dataclass(frozen=True)
class Record:
    """What stagewise has done to a tree.

    Attributes:
        series: The vLLM release that the patches were written for.
        digest: The digest of the patch set. None while files are being replaced;
            `changes` then lists every state that a file may be in.
        patches: The names of the patches.
        changes: The files that differ from upstream's.
    """

    series: str
    digest: str | None
    patches: tuple[str, ...]
    changes: tuple[Change, ...]

    def encode(self) -> bytes:
        """The content of the record file."""
        document = {
            "format": FORMAT,
            "series": self.series,
            "digest": self.digest,
            "patches": self.patches,
            "files": [
                {
                    "path": change.path,
                    "original": _pack(change.original),
                    "patched": _pack(change.patched),
                }
                for change in self.changes
            ],
        }
        return json.dumps(document, indent=1).encode() + b"\n"


def read_record(tree: Tree) -> Record | None:
    """The tree's record, or None if stagewise has not patched it."""
    if (content := tree.read(RECORD_PATH)) is None:
        return None
    try:
        document = json.loads(content)
        if document["format"] > FORMAT:
            raise StagewiseError(
                "newer-record",
                f"a newer stagewise patched {tree.package} (record format "
                f"{document['format']}; this one reads {FORMAT}). Upgrade stagewise.",
            )
        changes = tuple(_decode_change(entry) for entry in document["files"])
        patches = tuple(document["patches"])
        return Record(document["series"], document["digest"], patches, changes)
    except (ValueError, KeyError, TypeError, AttributeError, zlib.error):
        raise StagewiseError(
            "bad-record",
            f"{tree.file(RECORD_PATH)} is damaged, so the original files are "
            f"unknown. Delete {tree.state}, then reinstall vLLM.",
        ) from None


def _decode_change(entry: dict[str, Any]) -> Change:
    if not is_safe_path(entry["path"]):
        raise ValueError(entry["path"])
    return Change(entry["path"], _unpack(entry["original"]), _unpack(entry["patched"]))


def _pack(content: bytes | None) -> str | None:
    if content is None:
        return None
    return base64.b64encode(zlib.compress(content)).decode()


def _unpack(text: str | None) -> bytes | None:
    return None if text is None else zlib.decompress(base64.b64decode(text))
