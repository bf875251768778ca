"""How `stagewise verify` tells its own requests from other traffic."""

import itertools
from types import SimpleNamespace

import pytest

from stagewise.verify import checks


@pytest.mark.parametrize(("at_last", "result"), [(0, checks.PASS), (1, checks.UNKNOWN)])
def test_a_request_that_is_still_shown_as_running(monkeypatch, at_last, result):
    monkeypatch.setattr(checks, "COUNT_SECONDS", 1)
    server = SimpleNamespace(completions=0, metrics=lambda: {checks._RECEIVED: 0})
    watch = checks.Watch(server)
    running = itertools.chain([1], itertools.repeat(at_last))
    server.metrics = lambda: {checks._RECEIVED: 50, checks._RUNNING: next(running)}
    assert watch.judge_received("transfer", "decoder", 50, "").result == result
