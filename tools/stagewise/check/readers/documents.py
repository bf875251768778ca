"""Reads YAML into values that know their file and line."""

import json
import re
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
SCRIPT = "a shell script"

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_MERGE = "tag:yaml.org,2002:merge"
_NULL = "tag:yaml.org,2002:null"
_SCRIPTS = (".sh", ".bash", ".sbatch", ".slurm")


@dataclass(frozen=True)
class Source:
    """A file's name and lines."""

    name: str
    lines: list[str]


class Node:
    """A value in a document. Asking for what is not there gives an empty one."""

    def __init__(self, source: Source, node: yaml.Node, present: bool = True) -> None:
        self.source, self._node = source, node
        self._present = present and node.tag != _NULL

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

    def made(self, value: Any) -> "Node":
        """A value that a tool would derive from this one, and that has its place.

        It is made of dictionaries, lists, text, numbers and this file's nodes.
        """
        return Node(self.source, self._made(value))

    def on_line(self, line: int) -> "Node":
        """An empty value on another line of this file."""
        mark = yaml.Mark(self.source.name, 0, line - 1, 0, None, 0)
        return Node(self.source, yaml.ScalarNode(_NULL, "", mark, mark))

    def walk(self) -> Iterator["Node"]:
        """This value, and every value below it."""
        pending = [self]
        while pending:
            yield (node := pending.pop())
            pending += (*node.fields.values(), *node)

    def _made(self, value: Any) -> yaml.Node:
        marks = self._node.start_mark, self._node.end_mark
        if isinstance(value, Node) and value:
            return value._node
        if isinstance(value, dict):
            pairs = [(self._made(k), self._made(v)) for k, v in value.items()]
            return yaml.MappingNode("", pairs, *marks)
        if isinstance(value, list):
            return yaml.SequenceNode("", [*map(self._made, value)], *marks)
        is_null = value is None or isinstance(value, Node)
        return yaml.ScalarNode(_NULL if is_null else "", str(value), *marks)

    def parsed(self) -> "Node":
        """The YAML in this text, if it is any, with every value at this place."""
        try:
            _check_size(self.source.name, self.text)
            return self.made(yaml.load(self.text, yaml.BaseLoader))
        except yaml.YAMLError:
            return self.made(None)

    @property
    def plain(self) -> Any:
        """As dictionaries, lists and text."""
        if isinstance(self._node, yaml.SequenceNode):
            return [item.plain for item in self]
        return {k: v.plain for k, v in self.fields.items()} or self.text

    def __iter__(self) -> Iterator["Node"]:
        if self and isinstance(self._node, yaml.SequenceNode):
            yield from (Node(self.source, item) for item in self._node.value)

    @property
    def text(self) -> str:
        """A scalar as written; empty for anything else."""
        is_scalar = self and isinstance(self._node, yaml.ScalarNode)
        return str(self._node.value) if is_scalar else ""

    @property
    def is_script(self) -> bool:
        """Whether it is the text of a whole file."""
        return self._node.tag == SCRIPT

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


def json_fault(text: str) -> str:
    """Why the text spells no JSON object, and where."""
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        if text[error.pos : error.pos + 1] == "\xa0":
            return f"it has a no-break space at {place}"
        if re.search(r",\s*[]}]\Z", text[: error.pos + 1]) or "comma" in error.msg[:25]:
            return f"it has a trailing comma before {place}"
        return f"it stops being JSON at {place}"
    except (ValueError, RecursionError):
        return "it is too large or too deeply nested"
    return "it is another kind of JSON value"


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
    """The documents of a YAML or JSON file, with the items of each `List`.

    A shell script is one document, which is its text.
    """
    text = read_text(name).replace("\r\n", "\n").replace("\r", "\n")
    source = Source("<stdin>" if name == "-" else name, text.split("\n"))
    if text.startswith("#!") or name.lower().endswith(_SCRIPTS):
        rows = 0, len(source.lines)
        start, end = (yaml.Mark(name, 0, row, 0, None, 0) for row in rows)
        return [Node(source, yaml.ScalarNode(SCRIPT, text, start, end))]
    # YAML would take it for a letter, and read something else without a word.
    if match := re.search(r"(?m)^[ -]*(?:[\w./-]+:)? *\xa0", text):
        line = text.count("\n", 0, match.end()) + 1
        raise StagewiseError(
            "bad-file",
            f"{source.name}:{line}: this line has a no-break space, as text from a web "
            "page may. Replace it with a space.",
        )
    try:
        _check_size(source.name, text)
        documents = [Node(source, root) for root in yaml.compose_all(text, _Loader)]
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        cause = getattr(error, "problem", None) or str(error).partition("\n")[0]
        cure = "Render the template first" if "{{ " in text else "Correct it"
        if mark and "\t" in "".join(source.lines[mark.line : mark.line + 1]):
            cause, cure = "this line has a tab", "Use spaces"
        where = f"{source.name}:{mark.line + 1}" if mark else source.name
        raise StagewiseError(
            "bad-file", f"{where}: this is not YAML: {cause}. {cure}."
        ) from None
    return [item for d in documents for item in [*d.get("items"), *d] or [d]]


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
