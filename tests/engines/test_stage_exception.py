"""A step that raises on any stage fails requests, and `/health` with them."""

import pytest

from testbed.engines.two_hosts import RAY

slow = pytest.mark.slow
FAILING = "--worker-cls=stagewise_testbed.workers.FailingWorker"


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
