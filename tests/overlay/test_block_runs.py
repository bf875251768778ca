import pytest
from hypothesis import given, settings
from hypothesis import strategies as st


@pytest.fixture(scope="module")
def runs(load):
    return load("v1/core/block_runs.py")


@settings(derandomize=True, max_examples=300, database=None)
@given(st.lists(st.integers(1, 60), min_size=1, unique=True), st.data())
def test_it_chooses_so_many_distinct_candidates_in_order(runs, candidates, data):
    count = data.draw(st.integers(1, len(candidates)))
    chosen = runs.choose_runs(candidates, count)
    assert chosen == sorted(set(chosen) & set(candidates))
    assert len(chosen) == count


@pytest.mark.parametrize(
    "candidates, count, chosen",
    [
        ([9, 20, 3, 2, 1, 30], 3, [1, 2, 3]),
        # Of equal runs, the one that is due for eviction.
        ([8, 7, 2, 1], 2, [7, 8]),
        # The long run is left whole.
        ([1, 2, 3, 4, 5, 11, 12, 13], 2, [11, 12]),
        ([1, 2, 3, 4, 5, 11, 12, 13, 21], 4, [11, 12, 13, 21]),
    ],
)
def test_which_runs(runs, candidates, count, chosen):
    assert runs.choose_runs(candidates, count) == chosen


@pytest.mark.parametrize("pool, extra", [(39, 0), (4000, 100), (10**6, 512)])
def test_few_blocks_are_passed_over(runs, pool, extra):
    assert runs.num_candidates(20, pool) == 20 + extra
