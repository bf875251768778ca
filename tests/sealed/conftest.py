from tests.testbed.launch import launch, launch_shared  # noqa: F401
