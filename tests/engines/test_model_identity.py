"""Full engines whose weights, settings or adapters differ give their own answers."""

import json

import pytest
import requests
import torch
from safetensors.torch import save_file

from testbed import models
from testbed.engines.servers import Engine, wait_until
from testbed.judges import pairs

pytestmark = pytest.mark.slow
DEVELOP = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 500000.0}}


def assert_computes(producer, consumer, case, **more):
    counted = consumer.counter("nixl_failures", cause="model_mismatch")
    assert pairs.is_right(
        pairs.disaggregate(producer, consumer, case.prompt, **more), case
    )
    wait_until(
        lambda: consumer.counter("nixl_failures", cause="model_mismatch") > counted,
        "the count",
    )


@pytest.mark.parametrize("mode", ["pull", "push"])
def test_other_weights_and_settings(tmp_path, mode):
    old = models.generated("llama")
    new, link = models.fine_tuned(old), tmp_path / "model"

    def engine(model, *args, layout="1x1"):
        link.unlink(missing_ok=True)
        link.symlink_to(model.path)
        model, options = model._replace(path=link), {"mode": mode, "env": DEVELOP}
        return Engine(
            model, layout, tmp_path, runner="gpu", args=args, **options
        ).wait()

    with engine(old) as producer:
        with engine(old, f"--hf-overrides={json.dumps(ROPE)}") as other:
            assert_computes(other, producer, old.cases[3])
        with engine(new, layout="1x2") as consumer:
            assert_computes(producer, consumer, new.cases[3])

            # The producer has the prompt in its prefix cache, from its old weights.
            producer.develop("collective_rpc", method="reload_weights")
            with pairs.receiving(consumer, len(new.cases[4].prompt) - 1):
                reply = pairs.disaggregate(producer, consumer, new.cases[4].prompt)
            assert pairs.is_right(reply, new.cases[4])
            assert pairs.is_right(producer.complete(new.cases[3].prompt), new.cases[3])

            case, back = old.cases[4], {"weights_path": str(old.path)}
            params = pairs.prefill(producer, case.prompt)
            consumer.develop("collective_rpc", method="reload_weights", kwargs=back)
            for given in params, None:
                assert pairs.is_right(consumer.complete(case.prompt, given), case)


def test_an_adapter_that_is_loaded_again_from_its_path(launch, tmp_path):
    settings = {
        "peft_type": "LORA",
        "r": 8,
        "lora_alpha": 8,
        "target_modules": ["v_proj"],
    }
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings))
    options = {"role": None, "runner": "gpu", "args": ["--enable-lora"], "env": DEVELOP}
    engine, prompt = launch("1x1", **options).wait(), models.random_prompt(70, seed=1)

    def answer(**more):
        return engine.complete(prompt, model="tuned", **more)["choices"][0]["token_ids"]

    answers = []
    for seed in range(2):
        torch.manual_seed(seed)
        name = "base_model.model.model.layers.0.self_attn.v_proj.lora_{}.weight"
        shapes = {"A": (8, 256), "B": (256, 8)}
        tensors = {
            name.format(k): torch.randn(shape) / 3 for k, shape in shapes.items()
        }
        save_file(tensors, tmp_path / "adapter_model.safetensors")
        body = {"lora_name": "tuned", "lora_path": str(tmp_path), "load_inplace": True}
        requests.post(
            f"{engine.url}/v1/load_lora_adapter", json=body
        ).raise_for_status()
        answers.append(answer())
        assert answers[-1] == answer(**pairs.fresh())
    assert answers[0] != answers[1]
