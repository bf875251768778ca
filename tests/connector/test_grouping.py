"""Cache groups suit the pipeline stages, and need not match the peer's."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from testbed.sim.engine import run_until
from testbed.sim.model import Model, answer
from testbed.sim.pair import new_prompt
from testbed.sim.planner import Planner

HYBRID = Model("MMMF" * 4)
UNEVEN = "1x2:11,5"
MEMORY = {"model": HYBRID, "memory": 2 << 20}


def capacity(engine):
    return engine.config.cache_config.kv_cache_size_tokens


def test_an_uneven_partition_holds_more(start):
    stock = start("1x4:5,4,4,3", role=None, regroup=False, **MEMORY)
    engine = start("1x4:5,4,4,3", role=None, **MEMORY)
    assert capacity(engine) > 1.2 * capacity(stock), "no capacity is gained"
    reply = engine.submit(new_prompt(300))
    run_until(lambda: reply.finish_reason, engine)
    assert reply.tokens == answer(reply.prompt, 4)


@pytest.mark.parametrize(
    ("layout", "role", "setting", "regroups"),
    [
        (UNEVEN, None, None, True),
        (UNEVEN, None, False, False),
        (UNEVEN, "kv_both", None, False),
        (UNEVEN, "kv_both", True, True),
        ("1x1", None, True, False),
    ],
)
def test_the_setting(start, layout, role, setting, regroups):
    default = start("1x1", role=None, regroup=False, **MEMORY).groups
    engine = start(layout, role=role, regroup=setting, **MEMORY)
    assert (engine.groups != default) == regroups


def test_a_fitted_length_is_never_shorter(start):
    options = {"model": HYBRID, "memory": 1 << 19, "role": None, "max_model_len": -1}
    stock, engine = (start(UNEVEN, regroup=on, **options) for on in (False, True))
    assert engine.groups != stock.groups
    lengths = [each.config.model_config.max_model_len for each in (stock, engine)]
    assert lengths[0] <= lengths[1] <= 2048


@pytest.mark.parametrize("mode", ["pull", "push"])
@pytest.mark.parametrize(("prefill", "decode"), [(UNEVEN, "2x1"), ("2x2", UNEVEN)])
def test_sides_with_different_groups(pair, mode, prefill, decode):
    engines = pair(prefill, decode, mode=mode, regroup=True, **MEMORY)
    assert engines.producer.groups != engines.consumer.groups
    prompt = new_prompt(128)
    engines.assert_serves(prompt)
    engines.assert_serves(new_prompt(300, start=prompt))


def test_sides_with_different_windows_are_refused(pair, vllm_log):
    p, d = ({"model": Model("SFSF", window=window)} for window in (64, 128))
    engines = pair("1x2", "1x2", p, d, extra={"enforce_handshake_compat": False})
    engines.assert_failed(engines.decode(engines.prefill(new_prompt(200))))
    assert (
        "SlidingWindowManager 128 here but by SlidingWindowManager 64" in vllm_log.text
    )


def test_a_peer_that_pairs_by_index_is_refused(pair, vllm_log):
    engines = pair("1x1", UNEVEN, regroup=True, **MEMORY)
    engines.producer.leave_out_of_handshake("group_kinds")
    engines.assert_failed(engines.decode(engines.prefill(new_prompt(100))))
    assert "set VLLM_PP_KV_CACHE_GROUPING=0" in vllm_log.text, (
        "the setting is not named"
    )


@st.composite
def planners(draw):
    letters = draw(st.sampled_from(["SF", "SSSF", "CCCF", "MMMF", "MM--F", "MSF"]))
    more = draw(st.lists(st.sampled_from(letters), min_size=4, max_size=28))
    pattern = "".join(draw(st.permutations([*letters, *more])))
    cuts = draw(st.sets(st.integers(1, len(pattern) - 1), min_size=1, max_size=7))
    partition = [b - a for a, b in itertools.pairwise([0, *sorted(cuts), len(pattern)])]
    pages = [draw(st.integers(100_000, 400_000)) for _ in partition]
    model = Model(pattern, window=draw(st.sampled_from([128, 1024, 4096])))
    return Planner(model, partition, pages, draw(st.sampled_from([2048, 32768])))


@pytest.mark.matrix
@settings(max_examples=100)
@given(planners())
def test_the_choice_against_every_grouping(planner):
    from vllm.v1.core.pp_group_search import MAX_GROUPS

    stock = planner.capacity(planner.stock_groups())
    groups = planner.chosen_groups()
    chosen = planner.capacity(groups)
    assert len(groups) <= max(MAX_GROUPS, len(planner.stock_groups()))
    assert chosen.reported >= stock.reported
    assert chosen.decode >= stock.decode
    for other in map(planner.capacity, planner.all_groupings(MAX_GROUPS)):
        if other.reported > stock.reported:
            assert chosen.decode >= 0.98 * other.decode - 1


def test_a_push_between_groups_fills_whole_blocks(pair):
    """The consumer plans no cut unless its own groups are split, so zeroes nothing."""
    options = MEMORY | {"model": Model(HYBRID.pattern, kernel_block=8)}
    for prefill, decode in (UNEVEN, "1x1"), ("1x1", UNEVEN):
        engines = pair(prefill, decode, mode="push", regroup=True, **options)
        for worker in engines.consumer.workers:
            for cache in worker.caches.values():
                cache.fill_(-1)
        reply = engines.decode(engines.prefill(new_prompt(40)), max_tokens=2)
        engines.run_until(lambda: reply.tokens)  # noqa: B023
        blocks = engines.consumer.scheduler.kv_cache_manager.get_block_ids(reply.id)
        for worker in engines.consumer.workers:
            config = worker.kv_cache_config
            for group, ids in zip(config.kv_cache_groups, blocks):
                for name in group.layer_names:
                    if HYBRID.pattern[int(name.split(".")[2])] == "F":
                        pages = worker.caches[name].unflatten(
                            0, (config.num_blocks, -1)
                        )
                        assert not (pages[ids] == -1).any(), "stale bytes are left"
