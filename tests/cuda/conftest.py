import pytest

from testbed.engines.launch import launch  # noqa: F401
from testbed.engines.two_hosts import across  # noqa: F401
from testbed.faults.failures import assert_ends  # noqa: F401


@pytest.fixture
def serve(launch):  # noqa: F811
    """Starts an engine on some of the fake GPUs, with any more arguments."""

    def serve(layout, gpus, *args, env=None, **options):
        env = {"CUDA_VISIBLE_DEVICES": gpus} | (env or {})
        return launch(layout, runner="fake-cuda", args=args, env=env, **options)

    return serve
