"""The hashes of the files that a sealed series gave when it last passed its tests."""

import hashlib
import tempfile
from collections.abc import Iterable
from pathlib import Path

from stagewise.apply import applier
from stagewise.apply.tree import Tree
from testbed.setup import provision, trees
from testbed.setup.cache import CACHE, CHECKOUT, VLLM_VERSION

FOLDER = CHECKOUT / "tests/series/sealed"
FILE = FOLDER / f"{VLLM_VERSION}.sha256"


def hashes(tree: Path, files: Iterable[str | Path]) -> dict[str | Path, str]:
    return {f: hashlib.sha256((tree / f).read_bytes()).hexdigest() for f in files}


def text() -> str:
    """What `sha256sum` prints for the files that the series changes in the sdist."""
    series, source = trees.series(), provision.source()
    paths = sorted({change.path for patch in series.patches for change in patch.diffs})
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        tree = trees.link_tree(source, Path(folder, "tree"))
        applier.apply(Tree.locate(str(tree)), series)
        return "".join(f"{sha}  {path}\n" for path, sha in hashes(tree, paths).items())


def write() -> None:
    FILE.write_text(text())
