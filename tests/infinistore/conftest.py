import pytest

from testbed.store import infinistore
from tests.connector.conftest import seeded, vllm_log  # noqa: F401
from tests.engines.conftest import launch  # noqa: F401


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    """Each module has its own guest, which never gives memory back."""
    with infinistore.servers(2, tmp_path_factory.mktemp("guest")) as servers:
        yield servers


@pytest.fixture
def servers(running):
    """Two InfiniStore servers, both empty."""
    for server in running:
        server.reset()
    return [server.wait() for server in running]
