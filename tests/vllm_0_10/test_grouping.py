"""The engine core's own planning of the KV cache, for workers that only describe it."""

import os
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from testbed.layout import Layout
from testbed.v0_10.rig import engine_config
from vllm.distributed.utils import get_pp_indices
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.engine.core import EngineCore
from vllm.v1.kv_cache_interface import FullAttentionSpec, SlidingWindowSpec

_SHAPE = (16, 8, 256, torch.half, False)
SPECS = {"f": FullAttentionSpec(*_SHAPE), "s": SlidingWindowSpec(*_SHAPE, 64)}
PAGE = SPECS["f"].page_size_bytes


@pytest.fixture(scope="module")
def config():
    return engine_config("1x1", connector=False, max_num_batched_tokens=256)


def plan(config, stages, pages, tp=1):
    """Each worker's configuration. A stage is a letter per layer; `-` has no KV."""
    numbers = iter(range(10**6))
    layers = [
        {f"layers.{n}": SPECS[c] for c, n in zip(stage, numbers) if c != "-"}
        for stage in stages
    ]
    workers = [dict(own) for own in layers for _ in range(tp)]
    config.parallel_config.tensor_parallel_size = tp
    planned = []
    executor = SimpleNamespace(
        get_kv_cache_specs=lambda: [dict(own) for own in workers],
        determine_available_memory=lambda: [count * PAGE for count in pages],
        initialize_from_config=planned.extend,
    )
    core = SimpleNamespace(model_executor=executor)
    EngineCore._initialize_kv_caches(core, config)

    KVCacheManager(planned[0], 1024, enable_caching=True)
    specs = [group.kv_cache_spec for group in planned[0].kv_cache_groups]
    for own, room, each in zip(workers, pages, planned, strict=True):
        groups, tensors = each.kv_cache_groups, each.kv_cache_tensors
        assert [group.kv_cache_spec for group in groups] == specs
        group_of = {n: i for i, group in enumerate(groups) for n in group.layer_names}
        assert sorted(n for t in tensors for n in t.shared_by) == sorted(own)
        assert sorted(group_of) == sorted(own)
        if not config.scheduler_config.disable_hybrid_kv_cache_manager:
            assert all(specs[group_of[name]] == own[name] for name in own)
        for tensor in tensors:
            assert tensor.size == planned[0].num_blocks * PAGE
            assert len({group_of[n] for n in tensor.shared_by}) == len(tensor.shared_by)
        assert sum(tensor.size for tensor in tensors) <= room * PAGE
    return planned


def split(layers, layout):
    parsed = Layout.parse(layout)
    with patch.dict(os.environ, parsed.env):
        bounds = [get_pp_indices(len(layers), i, parsed.pp) for i in range(parsed.pp)]
    return [layers[start:end] for start, end in bounds]


@pytest.mark.parametrize(
    "layout", ["1x2", "1x3", "1x4", "1x8", "1x2:1,41", "1x3:5,30,7"]
)
def test_report_b_is_planned(config, layout):
    stages = split("sf" * 21, layout)
    first, *_ = plan(config, stages, [10_000] * len(stages))
    kinds = {type(group.kv_cache_spec) for group in first.kv_cache_groups}
    assert kinds == {FullAttentionSpec, SlidingWindowSpec}


def test_tensors_shrink_to_the_smallest_count(config):
    planned = plan(config, ["ff"], [400, 300, 500, 301], tp=4)
    assert [each.num_blocks for each in planned] == [150] * 4


def test_groups_suit_the_stages(config):
    """In one group each, the first stage's four layers would quarter the pool."""
    first, _ = plan(config, ["ssss", "ffff"], [400, 4000])
    assert [len(group.layer_names) for group in first.kv_cache_groups] == [
        0,
        1,
        1,
        1,
        1,
    ]
    assert first.num_blocks == 400


def test_a_connector_gets_one_group_whatever_a_stage_holds():
    planned = plan(engine_config("1x1"), ["s", "fsf", "--"], [900, 900, 0])
    assert [len(each.kv_cache_groups) for each in planned] == [1, 1, 1]
    assert planned[0].num_blocks == 300


def test_a_pool_that_cannot_hold_a_request(config):
    """Each stage has room for its own layer, but a request needs both groups."""
    with pytest.raises(ValueError, match="needs 85 KV cache blocks.*room for 70"):
        plan(config, ["s", "f"], [70, 70])


@settings(max_examples=40)
@given(st.lists(st.text("sf-", max_size=9), min_size=2, max_size=6), st.data())
def test_any_stages(config, stages, data):
    tp = data.draw(st.integers(1, 2))
    stages[0] += "f"
    size = len(stages) * tp
    pages = data.draw(
        st.lists(st.integers(20_000, 90_000), min_size=size, max_size=size)
    )
    assert plan(config, stages, pages, tp)[0].num_blocks >= min(pages) // 10
