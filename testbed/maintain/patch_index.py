"""Writes docs/patch-index.md from the patches' headers and from what they change."""

import ast
import difflib
import re
from collections import defaultdict
from collections.abc import Iterator

from stagewise.maintain.upstream import added_lines
from stagewise.series import Patch
from testbed.setup import provision, trees
from testbed.setup.cache import CHECKOUT

PAGE = CHECKOUT / "docs/patch-index.md"
_INTRODUCTION = """\
# Index of the patches for vLLM {version}

`make export` writes this page. [Patches](patches.md) explains what a patch is made of,
and [Concepts](concepts.md) explains the terms.

## By patch

The patches are in the order in which they apply, by [track](patches.md#tracks).
Each name links to the patch's file, which starts with its reasons.
*Lines* counts the lines that a patch adds to `vllm/`,
new modules included, so it is 0 for a patch that only deletes. *Requires* names the
patches that it builds on directly. *Upstream* links to vLLM's threads on the same fault
or change, which may cover only a part of it.
"""
_BY_FILE = """
## By upstream file and symbol

Look here when vLLM changes a function, to see which patches it concerns. Paths are
below `vllm/`. A function that a patch adds is listed too. Imports are not. A class's
name alone stands for the lines of that class outside its methods.
"""


def _functions(node: ast.AST, prefix: str = "") -> Iterator[tuple[str, range]]:
    """Each class, and after it what it defines, with their lines counted from 0."""
    for child in getattr(node, "body", []):
        if isinstance(child, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            yield prefix + child.name, range(child.lineno - 1, child.end_lineno or 0)
        if isinstance(child, ast.ClassDef):
            yield from _functions(child, f"{prefix}{child.name}.")


def _changed_symbols(before: bytes, after: bytes) -> set[str]:
    texts = before.splitlines(), after.splitlines()
    owners = [
        {line: name for name, lines in _functions(ast.parse(text)) for line in lines}
        for text in (before, after)
    ]
    return {
        owners[side][line]
        for kind, *ends in difflib.SequenceMatcher(None, *texts).get_opcodes()
        if kind != "equal"
        for side in (0, 1)
        for line in range(*ends[2 * side : 2 * side + 2])
        if line in owners[side] and texts[side][line].strip()
    }


def _row(version: str, patch: Patch) -> str:
    subject = re.sub(r"^(\[.*?\] ?)+", "", patch.message.subject)
    urls = patch.message.items("Upstream")
    cells = [
        f"[`{patch.name}`](../patches/{version}/{patch.name}.patch)",
        patch.message.fields["Track"],
        subject,
        str(added_lines(patch)),
        ", ".join(patch.message.items("Requires")),
        ", ".join(f"[#{url.rpartition('/')[2]}]({url})" for url in urls),
    ]
    return f"| {' | '.join(cells)} |"


def text() -> str:
    series, contents = trees.series(), dict[str, bytes]()
    files: defaultdict[str, defaultdict[str, list[str]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for patch in series.patches:
        for change in patch.diffs:
            if change.creates or not re.fullmatch(r"vllm/.*\.py", change.path):
                continue
            path = provision.source() / change.path
            before = contents.get(change.path) or path.read_bytes()
            after = contents[change.path] = change.apply(before).content or b""
            for symbol in _changed_symbols(before, after):
                files[change.path][symbol].append(patch.name)
    lines = [_INTRODUCTION.format(version=series.version)]
    lines.append("| Patch | Track | What it does | Lines | Requires | Upstream |")
    lines.append("|---" * 6 + "|")
    lines += [*(_row(series.version, patch) for patch in series.patches), _BY_FILE]
    for file, symbols in sorted(files.items()):
        lines += f"### `{file.removeprefix('vllm/')}`", ""
        lines += (
            f"- `{s}`: {', '.join(names)}" for s, names in sorted(symbols.items())
        )
        lines.append("")
    return "\n".join(lines)


def write() -> None:
    PAGE.write_text(text())
