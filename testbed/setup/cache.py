"""The testbed's cache folder, outside the checkout."""

import fcntl
import hashlib
import os
import shutil
import sys
import time
from pathlib import Path

from stagewise.series import supported_versions

CHECKOUT = Path(__file__).resolve().parents[2]
NEWEST = supported_versions(CHECKOUT)[-1]
# The release under test. Everything that the testbed builds or runs is for this one.
VLLM_VERSION = os.environ.get("STAGEWISE_VLLM") or NEWEST
SEALED = VLLM_VERSION != NEWEST
ON_0_35 = VLLM_VERSION == "0.35.0"
ON_0_10 = VLLM_VERSION == "0.10.2"

_home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
CACHE = Path(os.environ.get("STAGEWISE_CACHE") or Path(_home, "stagewise")).resolve()


class SetupError(Exception):
    """The testbed cannot be set up. The message says what to do."""


def progress(message):
    print(f"[testbed] {message}", file=sys.stderr, flush=True)


def cached(name, inputs, build, description=None):
    """The folder that `build(folder)` fills, built once for these inputs.

    A build that was interrupted is started again, and two runs never build at once.
    """
    parts = [item.read_bytes() if isinstance(item, Path) else item for item in inputs]
    key = hashlib.sha256(repr(parts).encode()).hexdigest()[:12]
    folder = CACHE / f"{name}-{key}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / f".{folder.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / ".ready").exists():
            start = time.monotonic()
            if description:
                progress(f"{description} ...")
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            build(folder)
            (folder / ".ready").touch()
            if description:
                progress(f"done in {time.monotonic() - start:.0f} s")
    return folder
