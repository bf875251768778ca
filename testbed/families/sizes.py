"""Prints what vLLM's own classes keep for each token, as `stagewise check` counts it.

Each line of input is a `Family`, a TP size and a KV dtype, in JSON. Each answer has the
model's whole configuration, and the bytes of each layer or why it cannot be built.
"""

import collections
import json
import os
import re
import sys

from testbed.families import absent_gpu
from testbed.families.shapes import Family

# These hold a few tokens of each request, and count as state.
_RINGS = ("state_cache", "tail_cache", "raw_key_cache")


def measure(family, tp, dtype):
    from testbed.families import model
    from vllm.engine.arg_utils import EngineArgs
    from vllm.v1.kv_cache_interface import MambaSpec

    args = model.engine_args(family) | {"max_model_len": 2048}
    whole = EngineArgs(str(family.folder), **args).create_model_config().hf_text_config
    answer = {"config": json.loads(whole.to_json_string(use_diff=False))}
    args |= {"tensor_parallel_size": tp, "kv_cache_dtype": dtype}
    try:
        specs = model.specs_of(EngineArgs(str(family.folder), **args))
    except Exception as error:
        return answer | {"error": repr(error)}
    layers = collections.Counter()
    for name, spec in specs.items():
        if not isinstance(spec, MambaSpec) and not name.endswith(_RINGS):
            size = tp * spec.real_page_size_bytes / spec.block_size
            layers[re.search(r"\b\d+", name)[0]] += size
    return answer | {"layers": layers}


def main():
    # vLLM logs to standard output.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    absent_gpu.install("Hopper")
    from testbed.families import trial

    trial.prepare()
    for line in sys.stdin:
        family, tp, dtype = json.loads(line)
        print(json.dumps(measure(Family(*family), tp, dtype)), file=answers, flush=True)


if __name__ == "__main__":
    main()
