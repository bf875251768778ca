# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Identifies the stagewise patch set that this installation holds."""

import base64
import json
import zlib
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]


def patch_set_digest(package: Path = _PACKAGE) -> str:
    """Return the digest that `stagewise apply --status` shows.

    It ends in `+modified` if a patched file has changed since. It is `unknown`
    if the patches came by another route, or if applying them was interrupted.
    """
    try:
        record = json.loads((package / ".stagewise" / "record.json").read_bytes())
        modified = any(
            (package / file["path"].removeprefix("vllm/")).read_bytes()
            != zlib.decompress(base64.b64decode(file["patched"]))
            for file in record["files"]
            if file["path"].startswith("vllm/") and file["patched"]
        )
        return str(record["digest"] + ("+modified" if modified else ""))
    except (OSError, ValueError, KeyError, TypeError, zlib.error):
        return "unknown"
