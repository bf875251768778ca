"""A pytest plugin for upstream's unit tests, the same on stock and patched."""

import gc
import sys
from pathlib import Path

import pytest
import tokenizers
import transformers

# The tests name these models but read only their configuration, so a folder of that
# name in the working directory will do.
_CONFIGS = {
    "facebook/opt-125m": ("opt", "OPTForCausalLM", {}),
    "facebook/opt-350m": (
        "opt",
        "OPTForCausalLM",
        {"hidden_size": 1024, "num_attention_heads": 16, "num_hidden_layers": 24},
    ),
    "llava-hf/llava-1.5-7b-hf": (
        "llava",
        "LlavaForConditionalGeneration",
        {"text_config": {"model_type": "llama", "max_position_embeddings": 4096}},
    ),
    "Qwen/Qwen1.5-7B": ("qwen2", "Qwen2ForCausalLM", {}),
    "Qwen/Qwen3-0.6B": (
        "qwen3",
        "Qwen3ForCausalLM",
        {"hidden_size": 1024, "num_attention_heads": 16, "num_key_value_heads": 8},
    ),
    "Qwen/Qwen3-Next-80B-A3B-Instruct": ("qwen3_next", "Qwen3NextForCausalLM", {}),
}


def pytest_sessionstart():
    for name, (kind, architecture, shape) in _CONFIGS.items():
        if kind not in transformers.CONFIG_MAPPING:
            continue  # It is newer than this release.
        transformers.AutoConfig.for_model(
            kind, architectures=[architecture], dtype="float16", **shape
        ).save_pretrained(Path(name))
    _save_llava_processor(Path("llava-hf/llava-1.5-7b-hf"))


def _save_llava_processor(folder):
    """The scheduler sizes its encoder cache by asking the model's processor."""
    words = {f"w{i}": i for i in range(32000)} | {"<image>": 32000}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0")),
        extra_special_tokens={"image_token": "<image>"},
    )
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 336}, crop_size=336)
    transformers.LlavaProcessor(
        images,
        tokenizer,
        patch_size=14,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
    ).save_pretrained(folder)


def _prepare_for_0_10():
    """Its tests load tokenizers, and its fixture for a process group asks for NCCL."""
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    llama = "meta-llama/Llama-3.2-1B"
    transformers.LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained(llama)
    steps = tokenizers.pre_tokenizers.ByteLevel
    letters = {letter: i for i, letter in enumerate(sorted(steps.alphabet()))}
    bytewise = tokenizers.Tokenizer(tokenizers.models.BPE(letters, []))
    bytewise.pre_tokenizer = steps(add_prefix_space=False)
    bytewise.decoder = tokenizers.decoders.ByteLevel()
    for name in ("facebook/opt-125m", llama):
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=bytewise, bos_token="<s>", eos_token="</s>"
        ).save_pretrained(name)
    conftest = sys.modules["tests.conftest"]
    start = conftest.init_distributed_environment
    conftest.init_distributed_environment = lambda **options: start(
        **options | {"backend": "gloo"}
    )


def pytest_collection_finish():
    from vllm import __version__
    from vllm.config import VllmConfig

    if __version__ == "0.10.2":
        _prepare_for_0_10()
    # These tests build schedulers and connectors, but never the CPU model runner,
    # so what that runner lacks, such as speculative decoding, does not matter.
    VllmConfig._get_standalone_cpu_model_runner_unsupported_features = lambda _: []
    # Upstream collects all garbage after each test, which takes longer than the test.
    gc.unfreeze = lambda: None


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    gc.freeze()
