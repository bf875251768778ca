"""`stagewise export --out`. tests/series has what it writes go through `git am`."""

import re
from pathlib import Path

import pytest


def test_a_second_export_loses_nothing(stagewise, tmp_path):
    export = ["export", "--out", tmp_path]
    for _ in range(2):
        status, report = stagewise(*export, "nixl-check-remote-blocks.patch")
        assert status == 0
    assert report["patches"] == ["nixl-failure-causes", "nixl-check-remote-blocks"]
    assert stagewise(*export, "pp-kv-grouping")[1]["error"]["code"] == "not-empty"

    (text := tmp_path / "0002-nixl-check-remote-blocks.md").write_text("my words")
    assert stagewise(*export, "nixl-check-remote-blocks")[0] == 1
    assert text.read_text() == "my words"


def test_what_is_not_for_upstream_stays_out(stagewise, tmp_path):
    names = stagewise("export", "--out", tmp_path)[1]["patches"]
    assert "aibrix-connector" in names and "log-patch-set" not in names
    assert "needs an RFC" in next(tmp_path.glob("*-aibrix-connector.md")).read_text()


@pytest.mark.parametrize(
    ("args", "code"),
    [(["../x"], "unknown-patch"), (["--vllm=0.34.0"], "unsupported-version")],
)
def test_refusals(stagewise, tmp_path, args, code):
    assert (
        stagewise("export", "--out", tmp_path / "o", *args)[1]["error"]["code"] == code
    )
    assert not (tmp_path / "o").exists()


def test_the_order_puts_each_patch_after_what_it_requires(stagewise, tmp_path):
    names = stagewise("export", "--out", tmp_path)[1]["patches"]
    text = (tmp_path / "order.md").read_text()
    rows = re.findall(r"(?m)^\| \w+ \| (\d+) \| `(.*?)` \| \d+ \| (.*?) \|", text)
    rounds = {name: int(number) for number, name, _ in rows}
    assert sorted(rounds) == sorted(names)
    order = [*rounds]
    for _, name, required in rows:
        for each in required.replace(",", " ").split():
            assert rounds[each] < rounds[name] and order.index(each) < order.index(name)
    assert rounds["nixl-pull-pp-consumer"] == 1


def test_the_rfc_comes_with_the_patches_that_need_it(stagewise, tmp_path):
    def notes(patch):
        report = stagewise("export", "--out", tmp_path / patch, patch)[1]
        return [Path(file) for file in report["notes"]]

    assert [file.name for file in notes("pp-kv-grouping")] == ["order.md"]
    _, rfc = notes("nixl-pull-pp-consumer")
    assert rfc.read_text().startswith("# [RFC]")
    rfc.write_text("my words")
    assert stagewise("export", "--out", rfc.parent, "nixl-pull-pp-consumer")[0] == 1
