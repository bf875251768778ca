import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

LAYERS = 16
partitions = st.sets(st.integers(1, LAYERS - 1)).map(
    lambda cuts: [
        {f"layers.{i}" for i in range(*span)}
        for span in itertools.pairwise([0, *sorted(cuts), LAYERS])
    ]
)


@pytest.fixture(scope="module")
def overlap(load):
    return load("distributed/kv_transfer/layouts/stage_overlap.py")


@given(partitions, partitions)
def test_a_stage_expects_exactly_the_readers_that_come(overlap, prefill, decode):
    overlap.check_same_layers(decode, prefill)
    sources = [overlap.overlapping_stages(stage, prefill) for stage in decode]
    for stage, ranks in zip(decode, sources):
        assert stage <= set().union(*(prefill[rank] for rank in ranks))
    for rank, stage in enumerate(prefill):
        readers = [reader for reader, ranks in enumerate(sources) if rank in ranks]
        assert readers == overlap.overlapping_stages(stage, decode) != []
    assert sum(map(len, sources)) <= len(prefill) + len(decode) - 1


@pytest.mark.parametrize(
    ("remote", "says"),
    [
        ([{"a"}], r"lack 1 \(such as b\) and have none"),
        ([{"a", "b"}, {"b"}], r"lack none and have 1 \(such as b\)"),
        ([{"a", "b"}, {"draft"}], r"have 1 \(such as draft\)"),
    ],
)
def test_other_layers_are_refused(overlap, remote, says):
    with pytest.raises(ValueError, match=says):
        overlap.check_same_layers([{"a"}, {"b"}], remote)
