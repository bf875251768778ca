"""The paths that a patch may name."""


def is_runtime_path(path: str) -> bool:
    """Whether a patched path is part of the installed package."""
    return path.startswith("vllm/")


def is_safe_path(path: str) -> bool:
    """Whether a path names a file inside a tree, clear of git's state and ours."""
    reserved = {"", ".", "..", ".git", ".stagewise"}
    return path.isprintable() and reserved.isdisjoint(path.lower().split("/"))
