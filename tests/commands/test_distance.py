"""What `stagewise verify` takes for the same answer."""

import math

import pytest

from stagewise.verify.answers import Answer, distance

TIE = {"a": -0.70, "b": -0.72, "c": -9.0}
SURE = {"x": -0.01, "y": -6.0}


def answer(*steps):
    return Answer([max(step, key=step.get) for step in steps], list(steps))


def test_a_tie_that_rounding_tips_and_all_that_follows():
    tipped = {"a": -0.75, "b": -0.68, "d": -8.0}
    assert distance(answer(TIE, SURE), answer(tipped, {"z": 0.0})) < 0.1


@pytest.mark.parametrize(
    "other",
    [
        {"y": -0.01, "x": -6.0},
        {"p": -0.1, "q": -5.0},
        {"x": -0.9, "y": -1.0},
        {"x": math.nan},
    ],
    ids=["swapped", "unrelated", "less-sure", "nan"],
)
def test_a_later_step_that_differs(other):
    assert distance(answer(TIE, SURE), answer(TIE, other)) > 0.5


def test_flat_odds_on_different_tokens():
    ours, theirs = (
        answer(dict.fromkeys(tokens, -1.7)) for tokens in ("abcde", "vwxyz")
    )
    assert distance(ours, theirs) > 1
