"""Lists the commands that a container would run. It runs none of them."""

import posixpath
import re
from collections import ChainMap, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import tree_sitter
import tree_sitter_bash

from stagewise.check.findings import Word
from stagewise.check.variables import Scope

# Scripts inside more scripts than this are not looked into.
MAX_NESTING = 5

_BASH = tree_sitter.Language(tree_sitter_bash.language())
_SHELLS = {"sh", "bash", "dash", "ash", "zsh"}
_BRANCHES = {
    "subshell",
    *(f"{each}_statement" for each in ("if", "case", "while", "for")),
}
_EXPORTS = (b"export", b"declare -x")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)


@dataclass(frozen=True)
class Command:
    """A simple command, with the variables that it sees. A branch may not run."""

    words: list[Word]
    env: Mapping[str, Word]
    surely_runs: bool = True

    @property
    def names(self) -> list[str]:
        """Its words without their folders, so that `/usr/bin/pip` is `pip`."""
        return [posixpath.basename(word.text) for word in self.words]


def commands(
    words: list[Word], env: Mapping[str, Word], depth: int = 0, surely: bool = True
) -> Iterator[Command]:
    """This command, or those in the script that it gives to a shell or to `eval`."""
    names = Command(words, env).names
    if "env" in names[:2]:
        found = ((_ASSIGNMENT.fullmatch(word.text), word) for word in words)
        env = {**env, **{m[1]: replace(w, text=m[2]) for m, w in found if m}}
    script = None
    if names[:1] == ["eval"] and words[1:]:
        script = replace(words[1], text=" ".join(word.text for word in words[1:]))
    elif shell := next((i + 1 for i, name in enumerate(names) if name in _SHELLS), 0):
        for i in range(shell, len(words)):
            if re.fullmatch(r"-[a-z]*c[a-z]*", words[i].text):
                script = next((w for w in words[i:] if w.text[:1] != "-"), None)
                break
    if script and depth < MAX_NESTING:
        yield from _Script(script, env).commands(depth + 1, surely)
    elif words:
        yield Command(words, env, surely)


class _Script:
    """Walks a script in order, as far as it can be known without running it."""

    def __init__(self, script: Word, env: Mapping[str, Word]) -> None:
        self._scope = Scope(script, env)

    def commands(self, depth: int, surely: bool) -> Iterator[Command]:
        root = tree_sitter.Parser(_BASH).parse(self._scope.source).root_node
        pending = deque([(root, surely, False)])
        while pending:
            node, surely, exports = pending.pop()
            children = node.named_children
            if node.type == "variable_assignment":
                self._scope.assign(node, surely, exports)
            elif node.type == "variable_name" and exports:
                self._scope.export(self._scope.text(node))
            elif node.type == "unset_command":
                self._scope.unset(map(self._scope.text, children))
            elif node.type == "command":
                yield from self._command(children, depth, surely)
            elif node.type == "function_definition":
                # It is called later, and sees the variables of that time.
                pending.appendleft((children[-1], surely, False))
            else:
                tests = node.type == "list" and children[0].type == "test_command"
                surely = surely and not tests and node.type not in _BRANCHES
                exports = self._scope.source.startswith(_EXPORTS, node.start_byte)
                exports = exports and node.type == "declaration_command"
                pending += ((child, surely, exports) for child in reversed(children))

    def _command(
        self, children: list[tree_sitter.Node], depth: int, surely: bool
    ) -> Iterator[Command]:
        own: dict[str, Word] = {}
        words: list[Word] = []
        for child in children:
            if child.type == "variable_assignment":
                name, own[name] = self._scope.assignment(child)
            elif not child.type.endswith("redirect") and child.type != "comment":
                words += self._scope.words(child)
        self._scope.notice([word.text for word in words])
        yield from commands(words, ChainMap(own, self._scope.exported), depth, surely)
