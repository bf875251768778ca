from testbed.engines.launch import launch, launch_shared  # noqa: F401
from tests.connector.conftest import pair, start, start_process, vllm_log  # noqa: F401
