import contextlib
import functools
import logging
import random

import pytest

from testbed.sim.engine import SimEngine
from testbed.sim.model import Model
from testbed.sim.pair import Pair
from testbed.sim.process import SimProcess
from vllm import logger as vllm_logger

DENSE = Model("F" * 8)


# Each test of these files is in `make quick` with its first case.
QUICK = {"pull", "push", "push_pairing", "stages", "failure_reports", "retries"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = set()
    for item in items:
        is_long = any(map(item.get_closest_marker, ["matrix", "slow"]))
        subject = item.path.stem.removeprefix("test_")
        if subject in QUICK and not is_long and item.function not in seen:
            seen.add(item.function)
            item.add_marker("quick")


@pytest.fixture(autouse=True)
def seeded(request):
    random.seed(request.node.nodeid)


@pytest.fixture
def start():
    """Starts simulated engines, and stops them after the test."""
    with contextlib.ExitStack() as stack:

        def start(layout, model=DENSE, **options):
            return stack.enter_context(SimEngine(model, layout, **options))

        yield start


@pytest.fixture
def start_process():
    """The same, each in a process of its own."""
    with contextlib.ExitStack() as stack:

        def start(layout, model=DENSE, **options):
            return stack.enter_context(SimProcess(model, layout, **options))

        yield start


@pytest.fixture
def pair(start):
    """Starts two engines. `p` and `d` hold the options of one side only."""

    def pair(prefill, decode, p=None, d=None, ids=False, **both):
        producer = start(prefill, **both | (p or {}))
        return Pair(producer, start(decode, **both | (d or {})), ids)

    return pair


@functools.cache
def _start_an_engine():
    with SimEngine(DENSE, "1x1", role=None):
        pass


@pytest.fixture
def vllm_log(caplog):
    """VLLM's logger does not propagate to pytest's."""
    logger = logging.getLogger("vllm")
    # A process's first engine sets up logging, which drops other handlers.
    _start_an_engine()
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)


@pytest.fixture
def warnings(vllm_log):
    """Counts the warnings that hold some text, as a new process would log them."""
    vllm_logger._print_warning_once.cache_clear()
    return lambda text: sum(
        text in record.getMessage() and record.levelno == logging.WARNING
        for record in vllm_log.records
    )
