"""Imports modules and runs tests in many vLLM trees, each forked from one warm Python.

The argument is a JSON file of jobs: [tree, folder, modules, tests].
"""

import importlib
import json
import multiprocessing
import os
import sys
from pathlib import Path

import pytest
import torch  # noqa: F401
import transformers  # noqa: F401


def run(job):
    """What went wrong, or nothing."""
    tree, folder, modules, tests = job
    os.chdir(folder)
    sys.path[:0] = [folder, tree]
    try:
        for module in modules:
            assert importlib.import_module(module).__file__.startswith(tree)
    except Exception as error:
        return f"{tree}: {error!r}"
    if tests and pytest.main(["-q", "--tb=short", "-p", "cpu_plugin", *tests]):
        return f"{tree}: {tests} failed"
    return ""


if __name__ == "__main__":
    jobs = json.loads(Path(sys.argv[1]).read_text())
    with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
        sys.exit("\n".join(filter(None, pool.map(run, jobs, chunksize=1))) or 0)
