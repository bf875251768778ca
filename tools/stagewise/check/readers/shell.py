"""Lists the commands that a container would run. It runs none of them."""

import posixpath
import re
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import tree_sitter
import tree_sitter_bash

from stagewise.check.findings import Word
from stagewise.check.readers.environment import with_more
from stagewise.check.readers.variables import Scope

# Scripts inside more scripts than this are not looked into.
MAX_NESTING = 5

_BASH = tree_sitter.Language(tree_sitter_bash.language())
_SHELLS = {"sh", "bash", "dash", "ash", "zsh"}
_PREFIXES = {"exec", "nohup", "srun", "source", "."}
_DOCKERS = {"docker", "podman", "nerdctl"}
_DOCKER_RUN = re.compile(r"(-\S+ ([^-\s]\S* )??)*?(container )?run ")
_COPIERS = {"cp", "mv", "ln", "install"}
_BRANCHES = {
    "subshell",
    *(f"{each}_statement" for each in ("if", "case", "while", "for")),
}
_EXPORTS = (b"export", b"declare -x")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)


# The text of the files that a command can see, by path.
Files = dict[str, Word]


def find_file(files: Files, path: Word) -> Word | None:
    """The file at a path. The folder that a relative one starts from is not known."""
    name = posixpath.normpath(path.text)
    ending = [text for each, text in files.items() if each.endswith(f"/{name}")]
    return files.get(name) or (ending[0] if len(ending) == 1 else None)


@dataclass(frozen=True)
class Command:
    """A simple command, with the variables that it sees. A branch may not run."""

    words: list[Word]
    env: Mapping[str, Word]
    surely_runs: bool = True
    files: "Files" = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        """Its words without their folders, so that `/usr/bin/pip` is `pip`."""
        return [posixpath.basename(word.text) for word in self.words]

    @property
    def first_of_docker_run(self) -> int | None:
        """Where the arguments of `docker run` start, if it is that."""
        names = self.names
        for i, name in enumerate(names if "echo" not in names[:1] else ()):
            if name in _DOCKERS:
                # Docker's own options, such as `-H HOST`, may come first.
                head = " ".join(word.text for word in self.words[i + 1 : i + 9])
                match = _DOCKER_RUN.match(f"{head} ")
                return i + 1 + len(match[0].split()) if match else None
        return None


def commands(
    words: list[Word],
    env: Mapping[str, Word],
    files: Files,
    depth: int = 0,
    surely: bool = True,
    stdin: Word | None = None,
) -> Iterator[Command]:
    """This command, or those in the script that it runs or gives to `eval`."""
    plain = Command(words, env, surely, files)
    if plain.first_of_docker_run:
        yield plain
        return
    names = plain.names
    if "env" in names[:2]:
        found = ((_ASSIGNMENT.fullmatch(word.text), word) for word in words)
        env = with_more(env, {m[1]: replace(w, text=m[2]) for m, w in found if m})
    if names and names[0] in _COPIERS:
        _copy(files, [word for word in words[1:] if word.text[:1] != "-"])
    script = None
    if names[:1] == ["eval"] and words[1:]:
        script = replace(words[1], text=" ".join(word.text for word in words[1:]))
    elif shell := next((i + 1 for i, name in enumerate(names) if name in _SHELLS), 0):
        for i in range(shell, len(words)):
            if re.fullmatch(r"-[a-z]*c[a-z]*", words[i].text):
                script = next((w for w in words[i:] if w.text[:1] != "-"), None)
                break
        else:
            paths = [word for word in words[shell:] if word.text[:1] != "-"]
            script = find_file(files, paths[0]) if paths else stdin
    elif program := [w for w, name in zip(words, names) if name not in _PREFIXES]:
        is_path = "/" in program[0].text or names[0] in (".", "source")
        script = find_file(files, program[0]) if is_path else None
    if script and depth < MAX_NESTING:
        yield from _Script(script, env, files).commands(depth + 1, surely)
    elif words:
        yield Command(words, env, surely, files)


def _copy(files: Files, paths: list[Word]) -> None:
    """The last path is a file or a folder; which one is not known."""
    for path in paths[:-1]:
        if text := find_file(files, path):
            inside = posixpath.join(paths[-1].text, posixpath.basename(path.text))
            for copy in paths[-1].text, inside:
                files[posixpath.normpath(copy)] = text


class _Script:
    """Walks a script in order, as far as it can be known without running it."""

    def __init__(self, script: Word, env: Mapping[str, Word], files: Files) -> None:
        self._scope, self._files = Scope(script, env), files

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
            elif (document := _here_document(node)) is not None:
                yield from self._with_input(node, document, depth, surely)
            elif node.type == "function_definition":
                # It is called later, and sees the variables of that time.
                pending.appendleft((children[-1], surely, False))
            else:
                tests = node.type == "list" and children[0].type == "test_command"
                surely = surely and not tests and node.type not in _BRANCHES
                exports = self._scope.source.startswith(_EXPORTS, node.start_byte)
                exports = exports and node.type == "declaration_command"
                pending += ((child, surely, exports) for child in reversed(children))

    def _with_input(
        self,
        node: tree_sitter.Node,
        document: tree_sitter.Node,
        depth: int,
        surely: bool,
    ) -> Iterator[Command]:
        """A command with a here-document, which it may run or write to a file."""
        text, body = self._scope.here_document(document), node.named_children[0]
        found = list(self._command(body.named_children, depth, surely, text))
        if found and found[0].names[0] in ("cat", "tee"):
            targets = found[0].words[1:] if found[0].names[0] == "tee" else []
            for each in (*node.named_children, *document.named_children):
                if each.type == "file_redirect" and each.named_children:
                    targets += self._scope.words(each.named_children[-1])
            self._files |= {posixpath.normpath(path.text): text for path in targets}
        yield from found

    def _command(
        self,
        children: list[tree_sitter.Node],
        depth: int,
        surely: bool,
        stdin: Word | None = None,
    ) -> Iterator[Command]:
        own: dict[str, Word] = {}
        words: list[Word] = []
        for child in children:
            if child.type == "variable_assignment":
                name, own[name] = self._scope.assignment(child)
            elif not child.type.endswith("redirect") and child.type != "comment":
                words += self._scope.words(child)
        self._scope.notice([word.text for word in words])
        env = with_more(self._scope.exported, own)
        yield from commands(words, env, self._files, depth, surely, stdin)


def _here_document(node: tree_sitter.Node) -> tree_sitter.Node | None:
    """That of a simple command, if the node is one that has it."""
    children = node.named_children
    if node.type != "redirected_statement" or children[0].type != "command":
        return None
    return next((each for each in children if each.type == "heredoc_redirect"), None)
