"""A small GLM with its own draft layer, for multi-token prediction (MTP).

A random draft layer would never guess right. So this one is a copy of the model's first
layer, and the other layers change little. Its guesses then depend on its own KV.
"""

import inspect
import json

from testbed import models
from testbed.setup.cache import cached

ARGS = ['--speculative-config={"method": "mtp", "num_speculative_tokens": 2}']


def generated() -> models.Model:
    plain = models.generated("glm")

    def build(folder):
        import torch
        from safetensors.torch import load_file, save_file

        model = models.reference(plain)
        embedding, layers = model.model.embed_tokens.weight.data, model.model.layers
        embedding[model.config.pad_token_id] = 1
        # The draft normalizes each embedding, which is then to change nothing.
        embedding /= embedding.square().mean(-1, keepdim=True).sqrt()
        for layer in layers[1:]:
            layer.self_attn.o_proj.weight.data *= 0.2
            layer.mlp.down_proj.weight.data *= 0.05
        model.config.num_nextn_predict_layers = 1
        model.save_pretrained(folder)

        width = embedding.shape[1]
        draft = layers[0].state_dict() | {
            "embed_tokens.weight": embedding,
            "enorm.weight": torch.ones(width),
            "hnorm.weight": torch.ones(width),
            # It takes the embedding, and ignores the model's hidden state.
            "eh_proj.weight": torch.eye(width, 2 * width),
            "shared_head.norm.weight": model.model.norm.weight.data,
            "shared_head.head.weight": model.lm_head.weight.data,
        }
        weights = load_file(file := folder / "model.safetensors")
        weights |= {f"model.layers.{len(layers)}.{k}": v for k, v in draft.items()}
        save_file({name: each.clone() for name, each in weights.items()}, file)
        cases = [models.greedy(model, case.prompt) for case in plain.cases]
        (folder / "cases.json").write_text(json.dumps(cases))

    folder = cached("model-mtp", [plain.path.name, inspect.getsource(build)], build)
    cases = json.loads((folder / "cases.json").read_text())
    return models.Model(folder, [models.Case(*case) for case in cases])
