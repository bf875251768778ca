"""`stagewise export --out`. tests/series has what it writes go through `git am`."""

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
