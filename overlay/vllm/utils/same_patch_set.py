# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Compares the stagewise patch set of other nodes with this one's."""

from collections.abc import Callable, Mapping

from vllm.utils.patch_set import patch_set_digest

NO_PATCHES = "no patches"


def make_digest_reader() -> Callable[..., str]:
    """A function to run on another node, which returns that node's digest."""

    # Nested, so that the code itself is sent: the node may not have this module.
    def read_digest(*_: object) -> str:
        import importlib.util
        import pathlib
        import runpy

        spec = importlib.util.find_spec("vllm")
        if spec is None or spec.origin is None:
            return "no vLLM"
        module = pathlib.Path(spec.origin).parent / "utils" / "patch_set.py"
        if not module.exists():
            return NO_PATCHES
        return str(runpy.run_path(str(module))["patch_set_digest"]())

    return read_digest


def require_same_patch_set(digests: Mapping[str, str]) -> None:
    """Check that `digests`, keyed by a name for each node, all equal this node's.

    Raises:
        RuntimeError: If one differs. The message names it.

    """
    own = patch_set_digest()
    others = [f"{name} has {each}" for name, each in digests.items() if each != own]
    if others:
        raise RuntimeError(
            f"This node has stagewise patch set {own}, but {', '.join(others)}. Use "
            "one image on all nodes, or run the same `stagewise apply` on each."
        )
