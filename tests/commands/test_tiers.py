"""`make test-full` runs again only what has not passed on this code."""

from stagewise.maintain.git import git
from testbed.maintain import tiers

MAKEFILE = """\
MARKS := not slow
good:
\techo "good$(MARKS)" >> dist/log
flaky:
\techo flaky >> dist/log; test -e dist/cured
"""


def test_it_resumes_until_the_code_changes(tmp_path):
    def run():
        status = tiers.run(["flaky", "good"], tmp_path, is_full=True)
        ran = (tmp_path / "dist/log").read_text().split()
        (tmp_path / "dist/log").write_text("")
        return status, ran

    git(tmp_path, "init")
    (tmp_path / "Makefile").write_text(MAKEFILE)
    (tmp_path / ".gitignore").write_text("dist\n")
    assert run() == (1, ["flaky", "good"])
    (tmp_path / "dist/cured").touch()
    assert [run(), run()] == [(0, ["flaky"]), (0, [])]
    (tmp_path / "new.py").touch()
    assert run() == (0, ["flaky", "good"])
