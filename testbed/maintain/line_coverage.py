"""Finds the lines of the patches and the overlay that no test executes."""

import ast
import difflib
import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

import coverage

from testbed.setup import provision, trees
from testbed.setup.cache import CHECKOUT

_FOLDER = CHECKOUT / "dist/coverage"


def _added(stock: Path, patched: Path) -> set[int]:
    old = stock.read_text().splitlines() if stock.exists() else []
    new = patched.read_text().splitlines()
    changes = difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
    return {
        index + 1
        for kind, _, _, start, stop in changes
        if kind != "equal"
        for index in range(start, stop)
    }


def _in_functions(file: Path) -> set[int]:
    """The others run when the module is imported, and so say nothing of the tests."""
    return {
        line
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
        for line in range(node.body[0].lineno, (node.end_lineno or 0) + 1)
    }


def _report(tree: Path, paths: Sequence[str]) -> Iterator[str]:
    recorded = coverage.Coverage(_FOLDER / "lines", config_file=_FOLDER / "config")
    recorded.load()
    recorded.combine()
    recorded.save()
    total = missed = 0
    for path in paths:
        file = tree / path
        _, statements, _, missing, _ = recorded.analysis2(str(file))
        ours = _added(provision.stock_tree() / path, file) & _in_functions(file)
        total += len(ours.intersection(statements))
        if gaps := sorted(ours.intersection(missing)):
            missed += len(gaps)
            lines = file.read_text().splitlines()
            yield path
            yield from (f"{n:6} {lines[n - 1].strip()}" for n in gaps)
    share = missed / total
    yield f"No test executed {missed} of our {total} statements ({share:.1%})."


def run(targets: Sequence[str], adds: bool) -> int:
    """Run make's targets, and report. With `adds`, the last run's lines count too."""
    tree, series = trees.patched_tree(), trees.series()
    changed = {change.path for patch in series.patches for change in patch.diffs}
    paths = sorted(p for p in changed if p.startswith("vllm/") and p.endswith(".py"))
    if not adds:
        shutil.rmtree(_FOLDER, ignore_errors=True)
    _FOLDER.mkdir(parents=True, exist_ok=True)
    included = "".join(f"\n {tree / path}" for path in paths)
    quiet = "disable_warnings = already-imported, no-data-collected"
    (_FOLDER / "config").write_text(f"[run]\n{quiet}\ninclude ={included}\n")
    env = os.environ | {"STAGEWISE_COVERAGE": str(_FOLDER)}
    status = subprocess.call(["make", "--keep-going", *targets], cwd=CHECKOUT, env=env)
    *gaps, summary = _report(tree, paths)
    (file := _FOLDER / "report.txt").write_text("\n".join([*gaps, summary, ""]))
    print(summary, f"They are listed in {file}.")
    return status
