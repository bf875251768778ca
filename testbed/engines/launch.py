"""Fixtures that start engines."""

import contextlib

import pytest

from testbed import models
from testbed.engines.servers import Engine


@contextlib.contextmanager
def _launcher(tmp_path_factory):
    logs = tmp_path_factory.mktemp("logs")
    with contextlib.ExitStack() as stack:

        def launch(layout, kind="llama", **options):
            """`kind` is that of a generated model, or a model itself."""
            model = models.generated(kind) if isinstance(kind, str) else kind
            engine = Engine(model, layout, logs, **options)
            return stack.enter_context(engine)

        yield launch


@pytest.fixture
def launch(tmp_path_factory):
    """Starts engines, and stops them after the test."""
    with _launcher(tmp_path_factory) as launch:
        yield launch


@pytest.fixture(scope="module")
def launch_shared(tmp_path_factory):
    """Starts engines, and stops them after the module's last test."""
    with _launcher(tmp_path_factory) as launch:
        yield launch


@pytest.fixture(scope="class")
def launch_for_class(tmp_path_factory):
    """Starts engines, and stops them after the class's last test."""
    with _launcher(tmp_path_factory) as launch:
        yield launch
