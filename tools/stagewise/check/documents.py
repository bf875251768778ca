"""Reads YAML into values that know their file and line."""

import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import yaml

from stagewise.errors import StagewiseError

MAX_BYTES = 8 << 20
MAX_DEPTH = 100
# Values in one file, with each alias counted as what it stands for.
MAX_VALUES = 500_000

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_MERGE = "tag:yaml.org,2002:merge"


@dataclass(frozen=True)
class Source:
    """A file's name and lines."""

    name: str
    lines: list[str]


class Node:
    """A value in a document. Asking for what is not there gives an empty one."""

    def __init__(self, source: Source, node: yaml.Node, present: bool = True) -> None:
        self.source, self._node = source, node
        self._present = present and node.tag != "tag:yaml.org,2002:null"

    def __bool__(self) -> bool:
        return self._present

    @cached_property
    def fields(self) -> dict[str, "Node"]:
        """A mapping's values by key, with those that `<<` merges in."""
        if not (self and isinstance(self._node, yaml.MappingNode)):
            return {}
        own: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        for key, value in self._node.value:
            child = Node(self.source, value)
            if key.tag == _MERGE:
                for each in [child, *child]:
                    merged = each.fields | merged
            else:
                own[Node(self.source, key).text] = child
        return merged | own

    def get(self, *path: str) -> "Node":
        """The value below these keys. A missing one has its parent's place."""
        found = self
        for key in path:
            found = found.fields.get(key) or Node(self.source, found._node, False)
        return found

    def __iter__(self) -> Iterator["Node"]:
        if self and isinstance(self._node, yaml.SequenceNode):
            yield from (Node(self.source, item) for item in self._node.value)

    @property
    def text(self) -> str:
        """A scalar as written; empty for anything else."""
        is_scalar = self and isinstance(self._node, yaml.ScalarNode)
        return str(self._node.value) if is_scalar else ""

    @property
    def is_true(self) -> bool:
        """Whether Kubernetes reads it as true."""
        return self.text.lower() in ("true", "yes", "on")

    def number(self, default: int = 0) -> int:
        """A whole number, quoted or not."""
        found = whole_number(self.text)
        return default if found is None else found

    def line(self, fragment: str = "", earlier: int = 0) -> int:
        """Its line, or that of a fragment which occurs `earlier` times before."""
        first = self._node.start_mark.line
        if fragment:
            for row in range(first, self._node.end_mark.line + 1):
                earlier -= "".join(self.source.lines[row : row + 1]).count(fragment)
                if earlier < 0:
                    return row + 1
        return int(first + 1)


def whole_number(text: str) -> int | None:
    """The number that the text spells, if it is one of a sensible size."""
    text = text.strip()
    return int(text) if text.isascii() and text.isdigit() and len(text) < 19 else None


def json_object(text: str) -> dict[str, Any] | None:
    """The object that the text spells in JSON, if it is one."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def read_text(name: str) -> str:
    """The text of a file, or of standard input for `-`."""
    if name == "-":
        data = sys.stdin.buffer.read(MAX_BYTES + 1)
    else:
        with open(name, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise _too_large(name, f"is larger than {MAX_BYTES >> 20} MiB")
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise StagewiseError(
            "bad-file",
            f"{name}:{line}: this is not UTF-8 text. Save the file as UTF-8.",
        ) from None


def read_documents(name: str) -> list[Node]:
    """The documents of a YAML or JSON file, with the items of each `List`."""
    text = read_text(name).replace("\r\n", "\n").replace("\r", "\n")
    source = Source("<stdin>" if name == "-" else name, text.split("\n"))
    try:
        _check_size(source.name, text)
        documents = [Node(source, root) for root in yaml.compose_all(text, _Loader)]
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        cause = getattr(error, "problem", None) or str(error).partition("\n")[0]
        cure = "Render the template first" if "{{ " in text else "Correct it"
        where = f"{source.name}:{mark.line + 1}" if mark else source.name
        raise StagewiseError(
            "bad-file", f"{where}: this is not YAML: {cause}. {cure}."
        ) from None
    return [item for each in documents for item in (each, *each.get("items"), *each)]


def _check_size(name: str, text: str) -> None:
    """Measure what the aliases would expand to, without building anything."""
    anchors: dict[str | None, tuple[int, int]] = {}
    # For each open collection: its anchor, the count at its start, its height.
    stack: list[tuple[str | None, int, int]] = []
    count = 0
    for event in yaml.parse(text, _Loader):
        height = 0
        if isinstance(event, yaml.CollectionStartEvent):
            stack.append((event.anchor, count, 0))
            anchors[event.anchor] = MAX_VALUES, MAX_DEPTH  # It may not hold itself.
            count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start, height = stack.pop()
            height += 1
            anchors[anchor] = count - start, height
        elif isinstance(event, yaml.ScalarEvent):
            anchors[event.anchor] = 1 + len(event.value) // 32, 0
            count += anchors[event.anchor][0]
        elif isinstance(event, yaml.AliasEvent):
            size, height = anchors.get(event.anchor, (1, 0))
            count += size
        if count > MAX_VALUES:
            raise _too_large(name, f"expands to more than {MAX_VALUES:,} values")
        if len(stack) + height > MAX_DEPTH:
            raise _too_large(name, f"is nested more than {MAX_DEPTH} deep")
        if stack and height > stack[-1][2]:
            stack[-1] = *stack[-1][:2], height


def _too_large(name: str, cause: str) -> StagewiseError:
    return StagewiseError(
        "too-large", f"{name} {cause}. Pass only the manifests that run vLLM."
    )
