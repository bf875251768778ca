from testbed.failures import assert_ends  # noqa: F401
from testbed.launch import launch, launch_for_class, launch_shared  # noqa: F401
from testbed.two_hosts import across  # noqa: F401
