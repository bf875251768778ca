"""`verify --metrics` judges a transfer by the decoders' counts."""

from collections import Counter
from types import SimpleNamespace

import pytest

from stagewise.verify import checks

LENGTHS = range(93, 101)
ALL = sum(LENGTHS) - len(LENGTHS)


@pytest.mark.parametrize(
    ("answered", "received", "result"),
    [
        (8, ALL, "pass"),
        (8, ALL - 99, "unknown"),
        (8, ALL - 2 * 92, "fail"),
        # With other traffic, and with a decoder that was not named.
        (9, ALL + 100, "unknown"),
        (9, 0, "fail"),
        (4, ALL // 2, "unknown"),
    ],
)
def test_the_verdict(monkeypatch, answered, received, result):
    monkeypatch.setattr(checks, "COUNT_SECONDS", 0)
    metrics = Counter({checks._FINISHED: 5, checks._RECEIVED: 700})
    counts = checks.Counts([SimpleNamespace(metrics=metrics.copy)])
    metrics.update({checks._FINISHED: answered, checks._RECEIVED: received})
    assert counts.judge(LENGTHS, "").result == result
