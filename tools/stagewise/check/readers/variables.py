"""A shell script's variables, and the words that they expand to."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

import tree_sitter

from stagewise.check.findings import Word
from stagewise.check.readers.environment import Environment

# A longer value counts as unknown, and so does an array of more words.
MAX_VALUE, MAX_WORDS = 1 << 16, 1000
# Among the variables, this name says that others may exist too.
MORE = "*"

_EXPANSION = re.compile(r"\$\{?(\w+)(?::?[-=]([^$`'\"{}]*))?\}?")
_ARRAY = re.compile(r'"?\$\{(\w+)\[[@*]\]\}"?')
# Kubernetes fills these in even between single quotes.
REFERENCE = re.compile(r"(?<!\$)\$\((\w+)\)")


class Scope:
    """The variables at one point of a script.

    Attributes:
        source: The script.
    """

    def __init__(self, script: Word, env: Mapping[str, Word]) -> None:
        self._node, self.source = script.node, script.text.encode(errors="replace")
        self._values, self._exported = Environment(env), Environment(env)
        self._arrays: dict[str, list[Word]] = {}
        self._exports_all = False

    @property
    def exported(self) -> Mapping[str, Word]:
        """What a command would see now. Later changes do not show in it."""
        return self._exported.snapshot()

    def assign(self, node: tree_sitter.Node, surely: bool, exports: bool) -> None:
        """Carry out an assignment. One in a branch leaves the value unknown."""
        name, value = self.assignment(node)
        array = node.child_by_field_name("value")
        if array and array.type == "array":
            items = (each for each in array.named_children if each.type != "comment")
            words = [word for each in items for word in self.words(each)]
            earlier = self._arrays.get(name, []) if self._appends(node) else []
            if not surely or len(earlier) + len(words) > MAX_WORDS:
                words = [replace(value, text=f"${name}", known=False)]
            self._arrays[name] = earlier + words
            return
        self._values.set(name, replace(value, known=value.known and surely))
        if exports or self._exports_all or name in self._exported:
            self.export(name)

    def assignment(self, node: tree_sitter.Node) -> tuple[str, Word]:
        """The name and the value that an assignment gives."""
        target, value = map(node.child_by_field_name, ("name", "value"))
        assert target is not None
        name, (text, known) = (
            self.text(target),
            self._value(value) if value else ("", True),
        )
        if self._appends(node) and (earlier := self._values.get(name)):
            text, known = earlier.text + text, known and earlier.known
        return name, self._word(target, text, known)

    def export(self, name: str) -> None:
        """Let commands see a variable."""
        value = self._values.get(name) or Word("", self._node, known=False)
        self._exported.set(name, value)

    def unset(self, names: Iterable[str]) -> None:
        """Forget variables."""
        for name in names:
            self._values.set(name, None)
            self._exported.set(name, None)

    def notice(self, command: list[str]) -> None:
        """Follow a command that changes the shell itself."""
        if command[:1] in (["."], ["source"]):
            self._values.set(MORE, Word("", self._node, known=False))
            self.export(MORE)
        elif command[:1] == ["set"]:
            self._exports_all |= any(
                re.fullmatch(r"-\w*a\w*|allexport", w) for w in command
            )

    def words(self, node: tree_sitter.Node) -> list[Word]:
        """The words that one argument becomes."""
        if (match := _ARRAY.fullmatch(self.text(node))) and match[1] in self._arrays:
            return self._arrays[match[1]]
        text, known = self._value(node)
        # YAML's `>` turns a line's closing backslash into an escaped space.
        if self.source.endswith(b"\\ ", 0, node.start_byte):
            text = f" {text}"
        word = self._word(node, text, known)
        inner = node.children[0] if node.type == "command_name" else node
        if word.known and inner.type.endswith("expansion"):
            return [replace(word, text=part) for part in text.split()]
        return [word]

    def here_document(self, redirect: tree_sitter.Node) -> Word:
        """Its text. Unless its mark is quoted, that has the known variables in it."""
        parts = {child.type: self.text(child) for child in redirect.children}
        text, room = parts.get("heredoc_body", ""), MAX_VALUE

        def value(match: re.Match[str]) -> str:
            nonlocal room
            word = self._values.get(match[2] or match[3] or "")
            if word and word.known and len(word.text) < room:
                room -= len(word.text)
                return word.text
            return match[1] or match[0]

        if not re.search(r"""['"\\]""", parts.get("heredoc_start", "")):
            text = re.sub(r"\\([$`\\])|\$(\w+)|\$\{(\w+)\}", value, text)
        return Word(text, self._node)

    def text(self, node: tree_sitter.Node) -> str:
        """A part of the script as written."""
        return self.source[node.start_byte : node.end_byte].decode(errors="replace")

    def _appends(self, assignment: tree_sitter.Node) -> bool:
        return any(child.type == "+=" for child in assignment.children)

    def _word(self, node: tree_sitter.Node, text: str, known: bool) -> Word:
        known = known and len(text) < MAX_VALUE and not REFERENCE.search(text)
        place = self.source, node.start_byte, node.end_byte
        return Word(text[:MAX_VALUE], self._node, known, place)

    def _value(self, node: tree_sitter.Node) -> tuple[str, bool]:
        text = self.text(node)
        if node.type == "raw_string":
            return text[1:-1], True
        if node.type in ("word", "number") or not node.is_named:
            return re.sub(r"\\(.)", r"\1", text), True
        if node.type == "string_content":
            return re.sub(r'\\\n|\\(["$`\\])', r"\1", text), True
        if node.type in ("command_name", "concatenation", "string"):
            parts, end = [], node.start_byte
            for child in node.children:
                # The parser leaves some of a string's spacing out of its children.
                gap = self.source[end : child.start_byte].decode(errors="replace")
                parts.append((gap.replace("\\\n", ""), True))
                end = child.end_byte
                if child.type != '"':
                    parts.append(self._value(child))
            return "".join(p for p, _ in parts), all(known for _, known in parts)
        if match := _EXPANSION.search(text.rstrip()):
            space = text[: match.start()]
            if not space.strip() and match.end() == len(text.rstrip()):
                if value := self._values.get(match[1]):
                    return (space + value.text, True) if value.known else (text, False)
                if match[2] is not None and MORE not in self._values:
                    return space + match[2], True
        return text, False
