from tests.testbed.launch import launch  # noqa: F401
