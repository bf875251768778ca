"""Makes a step raise on one worker, and times the engine's end."""

import time

import pytest
import requests

from testbed.engines.servers import wait_until
from testbed.judges import pairs

# Stock takes 300 s.
DEADLINE = 10


@pytest.fixture
def assert_ends(tmp_path, monkeypatch):
    monkeypatch.setenv("STAGEWISE_TESTBED_FAIL", str(tmp_path))

    def assert_ends(engine, rank):
        case = engine.wait().model.cases[0]
        assert pairs.is_right(engine.complete(case.prompt), case)
        (tmp_path / str(rank)).touch()
        start = time.monotonic()
        with pytest.raises(requests.RequestException) as error:
            engine.complete(case.prompt, timeout=DEADLINE)
        assert not isinstance(error.value, requests.Timeout), "the request hangs"
        wait_until(lambda: not engine.is_healthy(), "/health to fail")
        assert time.monotonic() - start < DEADLINE
        assert "out of memory, as the test asked" in engine.log

    return assert_ends
