"""The sums behind the benchmarks' verdicts."""

import pytest

from benchmarks import report
from benchmarks.results import Comparison, Skipped, interleave


def compare(samples, baseline, **bounds):
    return Comparison("Time", "a case", "ms", samples, "stock", baseline, **bounds)


def test_contenders_take_turns_to_go_first_and_the_warm_up_is_dropped():
    calls = []

    def contender(name):
        return lambda turn: calls.append(name) or turn

    samples = interleave({name: contender(name) for name in "abc"}, rounds=2)
    assert "".join(calls) == "abcbcacab"
    assert samples == dict.fromkeys("abc", [1, 2])


def test_a_machine_that_slows_down_leaves_the_ratio_alone():
    result = compare([2, 20, 200, 2000], [1, 10, 100, 1000])
    assert (result.ratio, result.interval) == (2, (2, 2))


@pytest.mark.parametrize(
    "samples, bounds, verdict",
    [
        ([1.0, 1.01, 1.02], {"at_most": 1.03}, "met"),
        ([1.0, 1.02, 1.2], {"at_most": 1.03}, "met?"),
        ([1.0, 1.04, 1.2], {"at_most": 1.03}, "missed?"),
        ([1.1, 1.2, 1.3], {"at_most": 1.03}, "missed"),
        ([0.5, 0.6, 0.7], {"at_least": 0.8}, "missed"),
        ([2, 2, 2], {"at_least": 1, "at_most": 1}, "missed"),
        ([1, 1, 1], {"at_least": 1, "at_most": 1}, "met"),
        ([5, 5, 5], {}, ""),
    ],
)
def test_verdicts(samples, bounds, verdict):
    assert compare(samples, [1, 1, 1], **bounds).verdict == verdict


def test_the_table():
    results = [
        compare([90, 100, 110], [50, 50, 50], at_most=1.25),
        Skipped("Peer", "it does not load"),
        compare([3], [4], at_least=0.5),
    ]
    lines = report.table(results).splitlines()
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:]]
    assert [row[2:] for row in rows] == [
        ["100 ms ±5%", "stock: 50 ms ±0%", "2.000 (1.80 to 2.20)", "≤ 1.25", "missed"],
        ["3 ms", "stock: 4 ms", "0.750", "≥ 0.5", "met"],
        ["", "", "", "", "not measured"],
    ]
