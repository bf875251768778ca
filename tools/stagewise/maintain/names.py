"""Finds the names of vLLM that our code relies on, and which of them a release lacks.

A merge sees only the lines that a patch changes. It does not notice that a function
which an overlay module imports has gone, or that nothing calls a method that we
override. This reads the source and runs none of it.
"""

import ast
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

_MAX_DEPTH = 20
_Function = ast.FunctionDef | ast.AsyncFunctionDef


class Use(NamedTuple):
    """A name in a module, and the method that we override if it is a class."""

    module: str
    name: str
    method: str = ""

    def __str__(self) -> str:
        return ".".join(filter(None, self))


class Source:
    """A tree of vLLM, given a function that returns a file's content or None."""

    def __init__(self, read: Callable[[str], bytes | None]) -> None:
        self._parse = functools.cache(
            lambda path: None if (text := read(path)) is None else ast.parse(text)
        )
        self._top_level = functools.cache(self._read_top_level)

    def uses(self, path: str) -> set[Use]:
        """What a file imports from vLLM, reads from its modules and overrides."""
        if (tree := self._parse(path)) is None:
            return set()
        imported = _imports(path, ast.walk(tree))
        uses = set(imported.values())
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and (use := _named(node, imported)):
                uses.add(use)
            elif isinstance(node, ast.ClassDef):
                bases = filter(None, (_named(base, imported) for base in node.bases))
                uses.update(
                    base._replace(method=item.name)
                    for base in bases
                    for item in node.body
                    if isinstance(item, _Function)
                )
        return uses

    def has(self, use: Use, depth: int = 0) -> bool:
        """Whether the name is defined, also by a re-export or in a base class."""
        if not use.method and self._path(f"{use.module}.{use.name}"):
            return True
        if depth > _MAX_DEPTH or (path := self._path(use.module)) is None:
            return False
        defined, imported = self._top_level(path)
        if node := defined.get(use.name):
            if not use.method or not isinstance(node, ast.ClassDef):
                return not use.method
            if any(use.method in _bound(item) for item in node.body):
                return True
            bases = (
                _named(base, imported) or Use(use.module, ast.unparse(base))
                for base in node.bases
            )
            return any(
                self.has(base._replace(method=use.method), depth + 1) for base in bases
            )
        origin = imported.get(use.name)
        return bool(origin and self.has(origin._replace(method=use.method), depth + 1))

    def _read_top_level(self, path: str) -> tuple[dict[str, ast.stmt], dict[str, Use]]:
        """A module's names: the first definition of each, and those it imports."""
        tree = self._parse(path)
        assert tree is not None
        statements = list(_statements(tree.body))
        defined = {name: node for node in statements[::-1] for name in _bound(node)}
        return defined, _imports(path, statements)

    def _path(self, module: str) -> str | None:
        stem = module.replace(".", "/")
        paths = f"{stem}.py", f"{stem}/__init__.py"
        return next((path for path in paths if self._parse(path)), None)


def find_gone(uses: Iterable[Use], before: Source, after: Source) -> set[str]:
    """Those of `uses` that `before` has and `after` lacks."""
    return {str(use) for use in uses if before.has(use) and not after.has(use)}


def _imports(path: str, nodes: Iterable[ast.AST]) -> dict[str, Use]:
    """What each name that is imported from vLLM stands for."""
    found = {}
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            package = path.split("/")[: -node.level] if node.level else []
            module = ".".join([*package, *filter(None, [node.module])])
            for alias in node.names:
                found[alias.asname or alias.name] = Use(module, alias.name)
        elif isinstance(node, ast.Import):
            for alias in node.names:
                module, _, name = alias.name.rpartition(".")
                found[alias.asname or alias.name] = Use(module, name)
    return {k: use for k, use in found.items() if use.module.split(".")[0] == "vllm"}


def _named(node: ast.expr, imported: dict[str, Use]) -> Use | None:
    """What `name` or `module.name` stands for, if it is vLLM's."""
    if isinstance(node, ast.Subscript):
        return _named(node.value, imported)
    if isinstance(node, ast.Name):
        return imported.get(node.id)
    if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
        owner = imported.get(node.value.id)
        return Use(str(owner), node.attr) if owner else None
    return None


def _statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """A module's statements, with those under `if` and `try`."""
    for node in body:
        yield node
        if isinstance(node, ast.If | ast.Try):
            yield from _statements([*node.body, *node.orelse])


def _bound(node: ast.stmt) -> list[str]:
    """The names that a statement defines, other than by an import."""
    if isinstance(node, _Function | ast.ClassDef):
        return [node.name]
    targets = node.targets if isinstance(node, ast.Assign) else []
    targets = [node.target] if isinstance(node, ast.AnnAssign) else targets
    return [n.id for t in targets for n in ast.walk(t) if isinstance(n, ast.Name)]
