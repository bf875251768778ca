"""A sealed series gives the files that it gave when it last passed its tests."""

import io
import shutil
import subprocess
import sys
import tarfile

import pytest

from stagewise.apply import applier
from stagewise.apply.tree import Tree
from stagewise.maintain.git import git
from stagewise.series import load_series, overlay_folder, supported_versions
from testbed.maintain import pins
from testbed.setup import provision, trees
from testbed.setup.cache import CHECKOUT, NEWEST, SEALED


def modules(root):
    return pins.hashes(root, [p.relative_to(root) for p in root.glob("vllm/**/*.py")])


def test_each_older_series_has_its_own_modules_and_its_pins():
    older = supported_versions(CHECKOUT)[:-1]
    assert sorted(pin.stem for pin in pins.FOLDER.iterdir()) == sorted(older)
    for version in older:
        assert (
            overlay_folder(CHECKOUT, version) == CHECKOUT / f"patches/{version}/overlay"
        )


if SEALED:

    def test_the_files_are_the_pinned_ones():
        """Only a fix for wrong tokens may change these. Its tier then writes them."""
        assert pins.text() == pins.FILE.read_text()

    @pytest.mark.parametrize("then", [[], ["--revert"]], ids=["apply", "revert"])
    @pytest.mark.parametrize("origin", [provision.source, provision.stock_tree])
    def test_vllm_is_upgraded_under_the_patches(stagewise, tmp_path, origin, then):
        """Pip or git replaces vLLM's own files, and leaves our modules and record."""
        old, new = origin(), origin(NEWEST)
        tree = trees.link_tree(old, tmp_path / "tree")
        applier.apply(Tree.locate(str(tree)), trees.series())
        for info in tree.glob("*.dist-info"):
            shutil.rmtree(info)
        for file in old.rglob("*"):
            if file.is_file():
                (tree / file.relative_to(old)).unlink(missing_ok=True)
        trees.link_tree(new, tree)
        assert stagewise("apply", tree, *then)[0] == 0

        fresh = trees.link_tree(new, tmp_path / "fresh")
        if not then:
            applier.apply(Tree.locate(str(fresh)), load_series(CHECKOUT, NEWEST))

        assert modules(tree) == modules(fresh)

    @pytest.mark.slow
    @pytest.mark.parametrize("then", [[], ["--revert"]], ids=["apply", "revert"])
    def test_a_tree_that_the_last_release_patched(stagewise, tmp_path, then):
        """That release comes from this repository's history."""
        archive = git(CHECKOUT, "archive", "d76cf30", "tools", "patches", "overlay")
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(tmp_path / "old", filter="data")
        tree, fresh = (
            trees.link_tree(provision.source(), tmp_path / name) for name in "ab"
        )
        old = tmp_path / "old/tools/apply.py"
        subprocess.run([sys.executable, "-I", old, tree], check=True)
        assert stagewise("apply", tree, *then)[0] == 0
        if not then:
            applier.apply(Tree.locate(str(fresh)), trees.series())
        assert modules(tree) == modules(fresh)
