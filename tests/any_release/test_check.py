"""`stagewise check` works without vLLM, and must agree with it all the same."""

import pytest

from stagewise.check.models.model import ATTENTION, read_model
from stagewise.check.models.pair import Layout
from testbed import models
from testbed.maintain import flags
from testbed.setup.cache import CHECKOUT, ON_0_10, VLLM_VERSION
from vllm.config import ModelConfig
from vllm.distributed.utils import get_pp_indices


def test_the_list_of_flags():
    file = CHECKOUT / f"tools/stagewise/check/flags/{VLLM_VERSION}.txt"
    cure = (
        f"run: make testbed VLLM={VLLM_VERSION} CMD='python -m {flags.__name__} {file}'"
    )
    assert file.read_text() == flags.flag_table(), cure


def test_what_the_parser_makes_of_flags():
    parser = flags.serve_parser()
    assert parser.parse_args(["m", "--tensor_parallel", "4"]).tensor_parallel_size == 4
    with pytest.raises(SystemExit):
        parser.parse_args(["m", "--pp" if ON_0_10 else "--swap-space", "2"])
    if not ON_0_10:
        assert parser.parse_args(["m", "--pp", "2"]).pipeline_parallel_size == 1


def test_the_default_partition():
    for layers in range(1, 70):
        for pp in range(1, 17):
            real = [range(*get_pp_indices(layers, rank, pp)) for rank in range(pp)]
            assert Layout(1, pp).stages(layers) == real


HYBRIDS = {"granite": 2, "nemotron-h": 2, "qwen3-next": 2}


@pytest.mark.parametrize(
    "kind",
    [
        "llama",
        *(
            pytest.param(kind, marks=pytest.mark.slow)
            for kind in ["mla", *(() if ON_0_10 else HYBRIDS)]
        ),
    ],
)
def test_the_shape_of_a_model(kind):
    folder = str(models.generated(kind).path)
    ours, real = read_model(folder), ModelConfig(folder, skip_tokenizer_init=True)
    halves = 1 if real.use_mla else 2
    (cache,) = ours.caches(ours.layers.index(ATTENTION))
    assert (ours.is_mla, cache.values) == (
        real.use_mla,
        halves * real.get_head_size(),
    )
    assert cache.heads == (1 if real.use_mla else real.get_total_num_kv_heads())
    assert ours.has_state == real.is_hybrid
    assert ours.layers.count(ATTENTION) == HYBRIDS.get(kind, 6)
