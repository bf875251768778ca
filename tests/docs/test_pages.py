"""Every link in the docs leads somewhere, and every command that they show exists."""

import re
import shlex

import pytest

from stagewise import cli
from testbed.cache import CHECKOUT

PAGES = sorted([*CHECKOUT.glob("*.md"), *CHECKOUT.glob("docs/*.md")])
MAKEFILE = (CHECKOUT / "Makefile").read_text()
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
_BLOCK = re.compile(r"(?ms)^ *```(\w*)\n(.*?)^ *```$")


def prose(page):
    return _BLOCK.sub("", page.read_text())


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


def commands(page):
    """The words of our and vLLM's commands in its shell blocks, less any variables."""
    for language, block in _BLOCK.findall(page.read_text()):
        for line in block.replace("\\\n", " ").splitlines() if language == "sh" else ():
            for part in re.split(r" \| | && ", line.partition("  #")[0]):
                if not re.search(r"\b(stagewise|apply.py|make|vllm serve) ", part):
                    continue
                words = shlex.split(part, comments=True)
                while words and re.match(r"[A-Z_]+=", words[0]):
                    del words[0]
                if words:
                    yield words


@each_page
def test_links(page):
    for file, anchor in links(page):
        assert file.exists(), file
        assert not anchor or anchor in anchors(file), f"{file.name}#{anchor}"


def test_the_readme_leads_to_every_page():
    assert set(PAGES) - {file for file, _ in links(CHECKOUT / "README.md")} == {
        CHECKOUT / "README.md"
    }


@each_page
def test_commands(page):
    """Ours are parsed, and vLLM's are checked. Other tests run them."""
    for words in commands(page):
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
    for words in commands(page):
        if words[:2] == ["vllm", "serve"]:
            (script := tmp_path / "serve.sh").write_text(
                f"#!/bin/sh\n{shlex.join(words)}"
            )
            status, report = stagewise(
                "check", script, *(f"--vllm={r}" for r in release)
            )
            assert status == 0 and len(report["engines"]) == 1, report
            assert "flag" not in str([each["code"] for each in report["findings"]])
