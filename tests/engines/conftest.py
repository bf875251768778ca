from testbed.engines.launch import launch, launch_for_class, launch_shared  # noqa: F401
from testbed.engines.two_hosts import across  # noqa: F401
from testbed.faults.failures import assert_ends  # noqa: F401
