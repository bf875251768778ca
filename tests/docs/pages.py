"""Reads the pages of the manual, and the commands that they show."""

import itertools
import re
import shlex
from typing import NamedTuple

from testbed.setup.cache import CHECKOUT

PAGES = sorted([*CHECKOUT.glob("*.md"), *CHECKOUT.glob("docs/*.md")])
_BLOCK = re.compile(r"(?ms)^ *```(\w*)\n(.*?)^ *```$")


class Command(NamedTuple):
    """A line of a shell block, and the variables that the block has set for it."""

    line: str
    env: dict

    @property
    def words(self):
        return shlex.split(self.line, comments=True)

    @property
    def parts(self):
        """The words of each command that `&&` or `|` joins on the line."""
        runs = itertools.groupby(self.words, lambda word: word in ("&&", "|"))
        return [list(words) for is_operator, words in runs if not is_operator]

    def starts(self, *prefixes):
        return self.line.startswith(prefixes)


def prose(page):
    return _BLOCK.sub("", page.read_text())


def commands(page):
    for language, block in _BLOCK.findall(page.read_text()):
        exported = {}
        for line in block.replace("\\\n", " ").splitlines() if language == "sh" else ():
            line, own = line.strip(), {}
            while found := re.match(r"(export )?([A-Z0-9_]+)=(\S+) *", line):
                (exported if found[1] else own)[found[2]] = found[3]
                line = line[found.end() :]
            if line and not line.startswith("#"):
                yield Command(line, exported | own)


def starting(*prefixes, pages=PAGES):
    """The commands that start with one of these texts."""
    found = [c for page in pages for c in commands(page) if c.starts(*prefixes)]
    assert found, f"no page shows {prefixes}"
    return found
