import contextlib
import functools

import pytest

from testbed.sim.model import Model
from testbed.sim.store import StoreEngine
from testbed.store import objects as store

DENSE = Model("F" * 6)
# A busy machine must not turn a hit into a timeout.
PATIENT = {"L2_CACHE_PER_TOKEN_TIMEOUT_MS": 300}


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def start(folder):
    """Starts engines on one folder. Options in capitals are the store's variables."""
    with contextlib.ExitStack() as stack:

        def start(layout, model=DENSE, env=None, **options):
            values = {k: options.pop(k) for k in [*options] if k.isupper()}
            env = store.on_disk(folder, **PATIENT | values) | (env or {})
            return stack.enter_context(StoreEngine(model, layout, env, **options))

        yield start


@pytest.fixture(params=[1, 2], ids="format-{}".format)
def start_in_each_format(start, request):
    return functools.partial(start, L2_CACHE_FORMAT=request.param)
