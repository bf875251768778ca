"""Every link in the docs leads somewhere, and every command that they show exists."""

import re

import pytest

from stagewise import cli
from testbed.setup import provision
from testbed.setup.cache import CHECKOUT
from tests.docs.pages import PAGES, commands, prose
from tests.packaging.test_manual import LOCAL

MAKEFILE = (CHECKOUT / "Makefile").read_text()
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
# The tests that run a command from the page itself, or that run its like.
RUN_BY = {
    "tests/packaging/test_manual.py": (*LOCAL, "pip install ."),
    "tests/engines/test_manual.py": ("vllm serve", "vllm-router", "stagewise verify"),
    "tests/packaging/test_image.py": ("docker build", "docker run"),
    "tests/engines/test_front_ends.py": (
        *("python -m dynamo.", "smg launch", "curl ROUTER:9000/workers"),
        "python deploy/image/install_front_end.py",
    ),
    "tests/commands/test_rebase.py": ("stagewise rebase", "stagewise export work-"),
}


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    texts = (re.sub(r"\]\(.*?\)", "", heading) for heading in headings)
    return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in texts}


def links(page):
    """The file and the heading of each link within the project."""
    for target in re.findall(r"\]\(([^)\s]+)\)", prose(page)):
        if "://" not in target:
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


@each_page
def test_links(page):
    for file, anchor in links(page):
        assert file.exists(), file
        assert not anchor or anchor in anchors(file), f"{file.name}#{anchor}"


@each_page
def test_a_link_to_a_thread_has_the_number_that_it_shows(page):
    """The weekly workflow follows these links, as it can reach their site."""
    for text, url in re.findall(r"\[([^]]*)\]\((https?://[^)]+)\)", prose(page)):
        thread = r"https://github.com/vllm-project/(vllm|aibrix)/(?:issues|pull)/(\d+)"
        project, number = re.fullmatch(thread, url).groups()
        assert text in (f"#{number}", f"{project}#{number}")


def test_the_readme_leads_to_every_page():
    readme = CHECKOUT / "README.md"
    assert set(PAGES) <= {readme, *(file for file, _ in links(readme))}


@each_page
def test_commands(page):
    """Ours are parsed, so that `make test` notices a wrong one. Slow tests run them."""
    known = sum(RUN_BY.values(), ("make ", "cd "))
    for words in (part for command in commands(page) for part in command.parts):
        assert " ".join(words).startswith(known), f"no test runs {words}"
        if words[:2] == ["python", "tools/apply.py"]:
            words = ["stagewise", "apply", *words[2:]]
        if words[0] == "stagewise":
            cli._parser().parse_args(words[1:])
        elif words[0] == "make":
            for target, is_variable, _ in (word.partition("=") for word in words[1:]):
                assert (f"$({target})" if is_variable else f"\n{target}:") in MAKEFILE


@each_page
def test_vllm_commands(page, stagewise, tmp_path):
    """A page on an older release names it, and the others are for the newest."""
    release = re.findall(r"vllm-([\d.]+)\.md", page.name)
    for command in commands(page):
        if command.starts("vllm serve"):
            (script := tmp_path / "serve.sh").write_text(f"#!/bin/sh\n{command.line}")
            status, report = stagewise(
                "check", script, *(f"--vllm={r}" for r in release)
            )
            assert status == 0 and len(report["engines"]) == 1, report
            assert "flag" not in str([each["code"] for each in report["findings"]])


def test_the_readme_serves_the_pair_that_a_slow_test_starts():
    readme, serving = (
        [(each.env, each.words) for each in commands(page) if each.starts("vllm")]
        for page in (CHECKOUT / "README.md", CHECKOUT / "docs/serving.md")
    )
    assert len(readme) == 3 and readme == serving


def test_each_front_end_is_tested_as_its_row_says():
    page = (CHECKOUT / "docs/front-ends.md").read_text()
    rows = re.findall(r"(?m)^\| `([\w-]+)`[^|]*\|([^|]*)\|.*\| (\w+) \|$", page)
    files = (f"requirements/{n}.txt" for n in ("router", *provision.FRONT_ENDS))
    installed = {pin for file in files for pin in (CHECKOUT / file).read_text().split()}
    imitated = (CHECKOUT / "tests/connector/test_routers.py").read_text()
    assert [how for *_, how in rows].count("Run") == 1 + len(provision.FRONT_ENDS)
    for name, version, how in rows:
        if how == "Run":
            assert f"{name}=={version.strip()}" in installed
        else:
            assert f'    "{name}": ' in imitated
    installer = (CHECKOUT / "deploy/image/install_front_end.py").read_text()
    assert "ai-dynamo==" + re.search('DYNAMO = "(.*)"', installer)[1] in installed
