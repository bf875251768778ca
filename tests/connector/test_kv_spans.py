"""The lengths that an engine tells `stagewise verify` to go beyond."""

from types import SimpleNamespace

import pytest
import transformers

from vllm.v1.metrics.kv_spans import kv_spans


@pytest.mark.parametrize(
    ("config", "spans"),
    [
        (transformers.LlamaConfig(), {}),
        (transformers.Gemma2Config(sliding_window=4096), {"window": 4096}),
        (transformers.DeepseekV32Config(index_topk=2048), {"indexer": 2048}),
        (
            transformers.DeepseekV4Config(index_topk=512, sliding_window=128),
            {"indexer": 2048, "window": 128},
        ),
    ],
)
def test_the_spans_of_a_model(config, spans):
    engine = SimpleNamespace(
        model_config=SimpleNamespace(hf_text_config=config),
        scheduler_config=SimpleNamespace(max_num_batched_tokens=8192),
    )
    assert kv_spans(engine) == spans | {"step": 8192}
