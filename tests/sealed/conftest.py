from testbed.launch import launch, launch_shared  # noqa: F401
