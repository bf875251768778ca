"""The table of families in docs/support.md is what real model classes give."""

import pytest

from testbed.families import table
from testbed.families.case import GPUS, Case, runner
from testbed.families.shapes import FAMILIES


def sample():
    """Each family on one GPU or the other, in columns that move from row to row."""
    for row, family in enumerate(FAMILIES):
        cases = [c for column in table.COLUMNS for c in table.cases(family, column)]
        yield cases[(5 * row + 2) % len(cases)], GPUS[row % 2]


def test_the_table_has_every_family():
    assert table.published().keys() == set(table.trials())


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    "trials", [sample, pytest.param(table.trials, marks=pytest.mark.slow)]
)
def test_the_table_is_true(trials):
    published = table.published()
    assert table.measure(trials()) == {each: published[each] for each in trials()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpu", "case"),
    [
        # Sparse MLA chooses another backend at TP 8.
        ("Blackwell", Case("DeepSeek V3.2", "2x1", "8x1", "pull")),
        # The largest blocks are equal, but belong to different layers.
        ("Hopper", Case("Gemma 4 26B", "2x1", "8x1", "push")),
        ("Hopper", Case("Gemma 4 31B", "8x1", "16x1", "pull")),
    ],
)
def test_beyond_the_table(gpu, case):
    with runner(gpu) as run:
        assert run(case) == ("works", "")
