"""A step that raises on any stage fails requests, and `/health` with them."""

import time

import pytest
import requests

from testbed import pairs
from testbed.engines import wait_until
from testbed.two_hosts import RAY

slow = pytest.mark.slow
FAILING = "--worker-cls=stagewise_testbed.workers.FailingWorker"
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


@pytest.mark.parametrize(
    ("layout", "rank", "role"),
    [
        pytest.param("1x2", 0, None, id="first"),
        pytest.param("1x3", 1, "kv_consumer", id="middle", marks=slow),
        pytest.param("2x2", 1, "kv_producer", id="second-tp-rank", marks=slow),
        pytest.param("1x2", 1, "kv_producer", id="last", marks=slow),
    ],
)
def test_an_exception_ends_the_engine(assert_ends, launch, layout, rank, role):
    assert_ends(launch(layout, role=role, args=[FAILING]), rank)


@slow
def test_under_ray(assert_ends, across):
    assert_ends(across("1x2", role=None, args=[*RAY, FAILING]), rank=0)
