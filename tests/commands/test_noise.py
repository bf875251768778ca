"""How `stagewise verify` tells a fault from rounding."""

import random
from types import SimpleNamespace

import pytest

from stagewise.verify.noise import Judge, Sample
from stagewise.verify.plan import Plan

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


def test_engines_that_disagree_only_about_long_prompts():
    def draw(length):
        error = 3 if length > 300 else 0.01
        return Sample(length, error, [error, 0.01])

    judge = Judge(None)
    judge.samples += map(draw, LENGTHS)
    judge.confirm(draw)
    check = judge.verdict("decoder")
    assert check.result == "fail"
    assert check.detail.startswith("At 10256 tokens, the engines' logprobs differ by 3")


@pytest.mark.parametrize(("spoiled", "result"), [(3, "pass"), (10, "fail")])
def test_a_race_that_spoils_a_few_answers_in_a_hundred(spoiled, result):
    judge = Judge(None)
    errors = [0.7] * spoiled + [0.1] * (100 - spoiled)
    judge.samples += [Sample(30, error, [0.22]) for error in errors]
    assert judge.verdict("decoder").result == result


def test_one_noisy_step_behind_a_router_is_no_disagreement():
    judge, noise = Judge(None), [0.1] * 7 + [0.9]
    judge.samples += [Sample(length, 0.1, noise) for length in LENGTHS]
    assert judge.verdict("decoder").result == "pass"
    judge.samples.append(Sample(100, 0.6, noise))
    assert judge.verdict("decoder").result == "fail"


def test_no_prompt_fills_the_context_for_a_span_that_it_cannot_cross():
    spans = {"block": 16, "step": 131072, "window": 4096}
    engine = SimpleNamespace(max_length=131072, spans=lambda: spans)
    assert Plan().choose_lengths(engine) == [30, 32, 40, 300, 5136]


def test_a_tolerance_replaces_the_noise():
    assert verdict(0, 0.001, lambda _: 0.3, tolerance=0.4) == "pass"
    assert verdict(0, 0.001, lambda _: 0.5, tolerance=0.4) == "fail"
