"""Lists vLLM's generating architectures, in JSON: `registry FILE`."""

import json
import sys
from pathlib import Path

from testbed.families import absent_gpu


def generating() -> dict[str, bool]:
    """Each, and whether it has stages. One that cannot be imported may have them."""
    from vllm.model_executor.models import ModelRegistry, registry
    from vllm.model_executor.models.interfaces import supports_pp
    from vllm.model_executor.models.interfaces_base import is_text_generation_model

    names = {
        *registry._TEXT_GENERATION_MODELS,
        *registry._MULTIMODAL_MODELS,
        *registry._TRANSFORMERS_SUPPORTED_MODELS,
    }
    found = {}
    for name in sorted(names):
        try:
            cls = ModelRegistry.models[name].load_model_cls()
        except Exception:
            found[name] = True
        else:
            if is_text_generation_model(cls):
                found[name] = supports_pp(cls)
    return found


if __name__ == "__main__":
    absent_gpu.install("Hopper")
    Path(sys.argv[1]).write_text(json.dumps(generating()))
