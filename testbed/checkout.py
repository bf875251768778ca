"""Names the state of a checkout, so that a long run can be resumed on the same code."""

import hashlib
import os
from pathlib import Path

from stagewise.series.git import git


def code_digest(folder: Path) -> str:
    """Of every file that git does not ignore, committed or not."""
    hasher = hashlib.sha256()
    listing = git(
        folder, "ls-files", "-z", "--cached", "--others", "--exclude-standard"
    )
    for name in sorted(set(listing.split(b"\0"))):
        if (path := folder / os.fsdecode(name)).is_file():
            hasher.update(name + hashlib.sha256(path.read_bytes()).digest())
    return hasher.hexdigest()
