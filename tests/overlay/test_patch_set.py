from stagewise.apply import applier
from stagewise.apply.tree import Tree
from stagewise.series import load_series
from tests.applier import samples


def test_the_engine_s_digest_follows_the_files(load, tmp_path):
    digest = load("utils/patch_set.py").patch_set_digest
    tree = Tree(samples.write(tmp_path / "src", samples.SOURCE) / "vllm")
    assert digest(tree.package) == "unknown"

    series = load_series(samples.write(tmp_path, samples.SERIES), "0.35.0")
    applier.apply(tree, series)
    assert digest(tree.package) == series.digest

    samples.write(tree.root, {"vllm/v1/worker.py": samples.WORKER})
    assert digest(tree.package) == f"{series.digest}+modified"
