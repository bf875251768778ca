"""Runs git."""

import os
import shutil
import subprocess
from pathlib import Path

from stagewise.errors import StagewiseError

# No user's settings may change the output, and equal input gives equal commits.
_GIT_ENV = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    **{
        f"GIT_{who}_{what}": value
        for who in ("AUTHOR", "COMMITTER")
        for what, value in [
            ("NAME", "stagewise"),
            ("EMAIL", "stagewise@localhost"),
            ("DATE", "2000-01-01T00:00:00Z"),
        ]
    },
}


def git(folder: Path, *args: str) -> bytes:
    """The output of a git command that must succeed."""
    return _run(folder, args, allowed=(0,)).stdout


def git_succeeds(folder: Path, *args: str) -> bool:
    """False for git's "no", such as a conflict. Anything worse is an error."""
    return not _run(folder, args, allowed=(0, 1)).returncode


def _run(
    folder: Path, args: tuple[str, ...], allowed: tuple[int, ...]
) -> subprocess.CompletedProcess[bytes]:
    if shutil.which("git") is None:
        raise StagewiseError("no-git", "editing patches needs git. Install it.")
    env = {k: v for k, v in os.environ.items() if not k.startswith("GIT_")}
    result = subprocess.run(
        ["git", "--literal-pathspecs", *args],
        cwd=folder,
        env=env | _GIT_ENV,
        capture_output=True,
    )
    if result.returncode not in allowed:
        cause = result.stderr.decode(errors="replace").strip()
        raise StagewiseError("git-failed", f"git {args[0]} failed in {folder}: {cause}")
    return result
