"""The real series, on the real source and the real wheel."""

import ast
import filecmp
import json
import re
import subprocess
import sys

import pytest

from stagewise.apply.tree import Tree
from stagewise.maintain import workbench
from stagewise.maintain.names import Source, Use, find_gone
from stagewise.series import overlay_folder
from testbed.maintain import patch_index
from testbed.setup import provision, trees
from testbed.setup.cache import CHECKOUT, ON_0_10, SEALED, VLLM_VERSION

PATCHES = trees.series().patches
MODULES = overlay_folder(CHECKOUT, VLLM_VERSION)


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    folder = tmp_path_factory.mktemp("series") / "work"
    workbench.lay_out(CHECKOUT, provision.source(), folder, None)
    return folder


def test_patches_and_overlay_are_what_export_writes(work):
    assert workbench.export(CHECKOUT, work, check=True) == [], "run `make edit export`"


@pytest.mark.parametrize("patch", PATCHES, ids=lambda patch: patch.name)
def test_header(patch):
    assert patch.message.subject.startswith("[")
    assert SEALED or patch.message.fields["Fails-With"]
    assert SEALED or patch.message.fields["Upstream"]
    assert SEALED or patch.message.fields["Track"]
    for url in patch.message.items("Upstream"):
        assert re.fullmatch(
            r"https://github.com/vllm-project/vllm/(issues|pull)/\d+", url
        )
    file, _, function = patch.message.fields["Test"].partition("::")
    tests = ast.parse((CHECKOUT / file).read_text()).body
    assert function.partition("[")[0] in [getattr(t, "name", None) for t in tests]


def test_git_applies_the_patch_files_too(work, tmp_path):
    tree = trees.link_tree(provision.source(), tmp_path / "source")
    for patch in PATCHES:
        file = CHECKOUT / "patches" / trees.series().version / f"{patch.name}.patch"
        subprocess.run(["git", "apply", file], cwd=tree, check=True)
    trees.link_tree(MODULES, tree)
    for change in (change for patch in PATCHES for change in patch.diffs):
        assert filecmp.cmp(tree / change.path, work / change.path, shallow=False)


@pytest.mark.parametrize("origin", [provision.source, provision.stock_tree])
def test_apply_and_revert(work, tmp_path, origin):
    def run(*args):
        command = [sys.executable, "-I", CHECKOUT / "tools/apply.py", tree, "--json"]
        return json.loads(subprocess.check_output([*command, *args]))

    def listing():
        return {p.relative_to(tree) for p in tree.rglob("*") if "pyc" not in p.name}

    tree = trees.link_tree(origin(), tmp_path / "tree")
    before, files = listing(), run()["files"]
    assert any(path.startswith("tests/") for path in files) == (
        origin is provision.source
    )
    assert filecmp.cmpfiles(tree, work, files, shallow=False)[0] == files
    assert {patch["state"] for patch in run("--status")["patches"]} == {"applied"}

    assert sorted(run("--revert")["files"]) == sorted(files)
    assert listing() == before
    kept = [path for path in files if (origin() / path).exists()]
    assert filecmp.cmpfiles(tree, origin(), kept, shallow=False)[0] == kept
    assert not filecmp.cmpfiles(work, origin(), kept, shallow=False)[0]


def test_no_module_uses_a_name_that_a_patch_removes(work):
    """Many of vLLM's modules are imported only on a GPU, so no other test runs them."""

    def source(root):
        return Source(Tree.locate(str(root)).read)

    before, after = source(provision.source()), source(work)
    edited = {c.path for patch in PATCHES for c in patch.diffs if not c.creates}
    mentioned = (
        Use(path.removesuffix(".py").replace("/", "."), word)
        for path in edited
        if path.startswith("vllm/")
        for word in set(re.findall(r"\w+", (provision.source() / path).read_text()))
        - set(re.findall(r"\w+", (work / path).read_text()))
    )
    gone = find_gone(mentioned, before, after)
    assert gone
    # Parsing is slow. A user of a name spells it, and its module if that is no package.
    clues = [set(name.split(".")[-2:]) - {"__init__"} for name in gone]
    for file in work.glob("vllm/**/*.py"):
        text = file.read_text()
        if any(all(word in text for word in clue) for clue in clues):
            uses = after.uses(file.relative_to(work).as_posix())
            assert not find_gone(uses, before, after), file


def test_the_overlay_runs_on_the_oldest_python_of_the_release():
    files = [path for patch in PATCHES for path in patch.message.items("Overlay")]
    oldest = f"--target-version={'py39' if ON_0_10 else 'py311'}"
    ruff = [
        sys.executable,
        "-m",
        "ruff",
        "check",
        "--isolated",
        "--no-cache",
        "--select=FA102",
        oldest,
    ]
    subprocess.run([*ruff, *files], cwd=MODULES, check=True)


def test_the_docs_list_every_patch_and_every_report():
    page = CHECKOUT / "docs" / (f"vllm-{VLLM_VERSION}.md" if SEALED else "patches.md")
    section = page.read_text().split("## What is patched")[1]
    areas, reports = section.partition("\n## ")[0].strip().split("\n\n")

    def names(text):
        return sorted(re.findall(r"`([a-z0-9-]+)`", text))

    if SEALED:
        assert names(areas) == sorted(patch.name for patch in PATCHES)
    else:
        assert patch_index.PAGE.read_text() == patch_index.text(), "run `make export`"
    for row in reports.splitlines()[2:]:
        url = re.search(r"\((https://\S+)\)", row)[1]
        fixes = [patch.name for patch in PATCHES if url in patch.message.items("Bug")]
        assert names(row) == sorted(fixes), url
