from testbed.engines.launch import launch, launch_shared  # noqa: F401
from testbed.engines.two_hosts import across  # noqa: F401
