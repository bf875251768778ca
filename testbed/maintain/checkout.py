"""Lists a checkout's files and names their state, so that a long run can be resumed."""

import hashlib
import os
from pathlib import Path

from stagewise.maintain.git import git


def files(folder: Path) -> list[str]:
    """Every file that git does not ignore, committed or not."""
    listing = git(
        folder, "ls-files", "-z", "--cached", "--others", "--exclude-standard"
    )
    names = set(os.fsdecode(listing).split("\0"))
    return sorted(name for name in names if (folder / name).is_file())


def code_digest(folder: Path) -> str:
    hasher = hashlib.sha256()
    for name in files(folder):
        content = (folder / name).read_bytes()
        hasher.update(os.fsencode(name) + hashlib.sha256(content).digest())
    return hasher.hexdigest()
