from testbed.launch import launch, launch_shared  # noqa: F401
from testbed.two_hosts import across  # noqa: F401
