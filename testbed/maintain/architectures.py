"""Lists vLLM's generating architectures for `stagewise check`: `architectures FILE`."""

import sys
from pathlib import Path


def table():
    """Each with `stages` if it supports them. It needs Triton, as some import that."""
    from vllm.model_executor.models import ModelRegistry
    from vllm.model_executor.models.interfaces import supports_pp
    from vllm.model_executor.models.interfaces_base import is_text_generation_model

    rows = []
    for name, model in sorted(ModelRegistry.models.items()):
        if name.endswith(("ForCausalLM", "ForConditionalGeneration")):
            try:
                cls = model.load_model_cls()
            except Exception as error:
                print(f"{name} is left out, as it cannot be imported: {error!r}")
                continue
            if is_text_generation_model(cls):
                rows.append(f"{name} {'stages' if supports_pp(cls) else 'none'}\n")
    return "".join(rows)


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(table())
