"""The caches of large models, at their real depth, as vLLM's own classes build them."""

from dataclasses import replace
from typing import Any, NamedTuple

from testbed.families.shapes import FAMILIES

LONG = 1 << 17
# A pool this large is never backed.
OPTIONS = {"memory": 24 << 30, "max_model_len": LONG + 64}


class Shape(NamedTuple):
    family: str
    layers: int
    fields: dict[str, Any] = {}

    def build(self) -> Any:
        """Call it in a process that has imported `on_hopper`."""
        from testbed.families.model import FamilyModel

        family = FAMILIES[self.family]
        fields = {"num_hidden_layers": self.layers, "max_position_embeddings": 2 * LONG}
        return FamilyModel(replace(family, fields=family.fields | fields | self.fields))


LLAMA_70B = Shape("Llama 3 70B", 80)
DEEPSEEK_V4 = Shape("DeepSeek V4", 43, {"compress_ratios": [0, 0, *[4, 128] * 21]})
QWEN_35 = Shape("Qwen3.5", 60)
