from tests.testbed.launch import launch, launch_shared  # noqa: F401
from tests.testbed.two_hosts import across  # noqa: F401
