"""Full engines of each kind of model, in both modes and three pairs of layouts."""

import itertools
import re

import pytest

from testbed.judges import pairs

# Each engine feeds those after it.
LAYOUTS = {
    "gemma2": ["1x2:1,5", "2x1", "1x3:3,2,1"],
    "gemma3": ["1x2:5,9", "2x1", "1x3:6,1,7"],
    "gpt-oss": ["1x2:1,5", "2x1", "1x3:3,2,1"],
    "mla": ["1x2:1,5", "2x1", "1x3:3,2,1"],
    "granite": ["1x2:2,4", "2x1", "1x3:3,2,1"],
    "nemotron-h": ["1x3:4,1,3", "2x1", "1x3:3,4,1"],
    "qwen3-next": ["1x2:2,4", "2x1", "1x3:3,2,1"],
}
IN_MAKE_TEST = {("gemma3", "push")}


def chosen_groups(engine):
    """How many groups the engine chose, or None if it kept the default ones."""
    found = re.search(r"Using (\d+) KV cache groups instead", engine.log)
    return found and int(found[1])


@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        pytest.param(*case, marks=() if case in IN_MAKE_TEST else pytest.mark.slow)
        for case in itertools.product(LAYOUTS, ["pull", "push"])
    ],
)
def test_kind(launch, kind, mode):
    env = {"VLLM_PP_KV_CACHE_GROUPING": "1"}
    engines = [launch(layout, kind, mode=mode, env=env) for layout in LAYOUTS[kind]]
    for producer, consumer in itertools.combinations(engines, 2):
        pairs.assert_pair_works(producer.wait(), consumer.wait())
    # MLA layers are all of one kind, and so always in one group.
    assert kind == "mla" or len(set(map(chosen_groups, engines))) > 1


def test_prefix_caching_with_a_stage_of_attention_only(launch):
    engine = launch("1x2:5,1", "granite", role=None, args=["--enable-prefix-caching"])
    # With prefix caching, vLLM's CPU kernel for Mamba2 takes one chunk at most.
    pairs.assert_answers(engine.wait().complete, engine.model.cases[:1])
    assert engine.metric("prefix_cache_queries_total")
