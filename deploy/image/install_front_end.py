"""Adds a front end beside this Python's patched vLLM: `dynamo` or `ray-serve`.

Each has an extra that would bring its own vLLM, so that is left out.
"""

import importlib.metadata
import sys
from pathlib import Path

from install import install, installed, run

DYNAMO = "1.6.1"
# Dynamo rules out the newest releases of these, and vLLM takes older ones.
_DYNAMO_MOVES = "pydantic", "pydantic-core", "redis", "googleapis-common-protos"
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
        install(f"ai-dynamo=={DYNAMO}", may_move=_DYNAMO_MOVES)
        place = importlib.metadata.distribution("ai-dynamo").locate_file("")
        bridge_dynamo(Path(str(place)))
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
