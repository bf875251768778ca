"""The files of a small vLLM and of a series for it."""

import difflib
import stat


def numbered(name):
    return "".join(f"{name}_{i} = {i}\n" for i in range(40))


CORE, WORKER, TEST = numbered("core"), numbered("worker"), numbered("test")
CORE_1 = CORE.replace("core_10 = 10\n", "core_10 = 'first'\n")
# The second patch changes a line beside the first one's.
CORE_2 = CORE_1.replace("core_11 = 11\n", "core_11 = 'second'\nextra = 1\n")
WORKER_2 = WORKER.replace("worker_20 = 20\n", "")
TEST_2 = TEST + "test_new = 1\n"
HELPER = "def helper():\n    return 1\n"

PACKAGE = {
    "vllm/__init__.py": "raise SystemExit('vllm was imported')\n",
    "vllm/core.py": CORE,
    "vllm/v1/worker.py": WORKER,
}
SOURCE = PACKAGE | {
    "setup.py": "",
    "PKG-INFO": "Name: vllm\nVersion: 0.35.0\n",
    "tests/test_core.py": TEST,
}
PATCHED = {
    "vllm/core.py": CORE_2,
    "vllm/v1/worker.py": WORKER_2,
    "vllm/new/deep/helper.py": HELPER,
}


def patch(*changes, overlay="none"):
    """A patch file from (path, old text, new text) triples."""
    text = (
        "Subject: [Bugfix] Fix it\n\nIt was broken.\n\n"
        f"Bug: none\nOverlay: {overlay}\nRequires: none\n"
        "Test: t\nRemove-When: Fixed.\n\n"
    )
    for path, old, new in changes:
        lines = old.splitlines(True), new.splitlines(True)
        text += f"diff --git a/{path} b/{path}\n"
        text += "".join(difflib.unified_diff(*lines, f"a/{path}", f"b/{path}"))
    return text


SERIES = {
    "patches/0.35.0/series": "first.patch\nsecond.patch\n",
    "patches/0.35.0/first.patch": patch(("vllm/core.py", CORE, CORE_1)),
    "patches/0.35.0/second.patch": patch(
        ("tests/test_core.py", TEST, TEST_2),
        ("vllm/core.py", CORE_1, CORE_2),
        ("vllm/v1/worker.py", WORKER, WORKER_2),
        overlay="vllm/new/deep/helper.py",
    ),
    "overlay/vllm/new/deep/helper.py": HELPER,
}

# A later release changes one patch, drops the other, and brings another module.
CORE_NEXT = CORE.replace("core_10 = 10\n", "core_10 = 'better'\n")
NEXT_SERIES = {
    "patches/0.35.0/series": "first.patch\n",
    "patches/0.35.0/first.patch": patch(
        ("vllm/core.py", CORE, CORE_NEXT), overlay="vllm/other.py"
    ),
    "overlay/vllm/other.py": HELPER,
}


def write(root, files):
    for path, text in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).unlink(missing_ok=True)
        (root / path).write_bytes(text.encode())
    return root


def read(root, paths):
    return {path: (root / path).read_bytes().decode() for path in paths}


def snapshot(root):
    """Every file and folder, with its mode and bytes."""
    return {
        str(path.relative_to(root)): (
            stat.S_IMODE(path.lstat().st_mode),
            path.read_bytes() if path.is_file() else None,
        )
        for path in root.rglob("*")
    }
