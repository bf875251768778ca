"""Adds a front end beside this Python's patched vLLM: `dynamo` or `ray-serve`.

Each has an extra that would bring its own vLLM, so that is left out.
"""

import importlib.metadata
import re
import sys
from pathlib import Path

from install import install, installed, run

DYNAMO = "1.6.1"
# Dynamo's own packages, and those of which it may want another release.
_DYNAMO_MOVES = "ai-dynamo", "ai-dynamo-runtime", "pydantic", "pydantic-core", "redis"
# Only its planner needs aisimulate, which brings JAX, and has no build for Python 3.14.
_NOT_NEEDED = re.compile(r"^aisimulate\b|extra ==")
_EMBEDDING_WORKERS = "dynamo/vllm/embedding_worker_processes.py"
_GONE = "get_engine_zmq_addresses"
_REFUSAL = "this vLLM cannot run with --embedding-worker-processes above 1"


def bridge_dynamo(site_packages: Path) -> None:
    """Its worker imports a function that vLLM has dropped, and one option calls it."""
    file = site_packages / _EMBEDDING_WORKERS
    text = file.read_text().replace(f"import {_GONE}, ", "import ")
    call = f"addresses = {_GONE}(vllm_config, process_count)"
    text = text.replace(call, f"raise ValueError({_REFUSAL!r})")
    # It may be a link into the installer's cache.
    file.unlink()
    file.write_text(text)


def main(names: list[str]) -> None:
    """Fail, and with that fail the build, unless the front end can be imported."""
    if names == ["dynamo"]:
        install("--no-deps", f"ai-dynamo=={DYNAMO}", may_move=_DYNAMO_MOVES)
        dynamo = importlib.metadata.distribution("ai-dynamo")
        needs = [each for each in dynamo.requires or () if not _NOT_NEEDED.search(each)]
        install(*needs, may_move=_DYNAMO_MOVES)
        bridge_dynamo(Path(str(dynamo.locate_file(""))))
        module = "dynamo.vllm.main"
    elif names == ["ray-serve"]:
        version = installed().get("ray")
        install("ray[data,serve]" + (f"=={version}" if version else ""), "jsonref")
        module = "ray.serve.llm"
    else:
        sys.exit("stagewise: error: name one front end: dynamo or ray-serve.")
    run(sys.executable, "-c", f"import {module}")


if __name__ == "__main__":
    main(sys.argv[1:])
