"""How `stagewise verify` tells a fault from rounding."""

import random

import pytest

from stagewise.verify.noise import Judge, Sample

LENGTHS = (30, 32, 40, 300, 10256)


def verdict(seed, scale, fault=lambda length: 0, tolerance=None):
    """Distances scatter widely, as they do in 16 bits."""
    rng, judge = random.Random(seed), Judge(tolerance)

    def draw(length):
        error, *noise = (scale * rng.lognormvariate(0, 0.7) for _ in range(3))
        return Sample(length, error + fault(length), noise)

    judge.samples += map(draw, LENGTHS)
    judge.confirm(draw)
    return judge.verdict("decoder").result


@pytest.mark.parametrize("scale", [0.001, 0.1])
def test_the_limit_follows_the_noise(scale):
    seeds = range(1000)
    assert sum(verdict(seed, scale) == "fail" for seed in seeds) <= 2
    at_one_length = [verdict(s, scale, lambda n: 20 * scale * (n == 40)) for s in seeds]
    assert at_one_length.count("fail") >= 970


def test_one_gross_error_among_many_answers():
    judge = Judge(None)
    judge.samples += [Sample(30, error, [0.01]) for error in [0.01] * 99 + [0.5]]
    assert judge.verdict("decoder").result == "fail"


def test_engines_that_disagree_have_no_noise_to_judge_by():
    assert verdict(0, scale=2) == "fail"


def test_a_tolerance_replaces_the_noise():
    assert verdict(0, 0.001, lambda _: 0.3, tolerance=0.4) == "pass"
    assert verdict(0, 0.001, lambda _: 0.5, tolerance=0.4) == "fail"
