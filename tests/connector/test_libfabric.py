"""NIXL's LIBFABRIC backend reports no dead peer, and cannot add a peer twice."""

import os
from unittest.mock import Mock

import pytest

from testbed.setup import libfabric
from testbed.sim.pair import Pair, new_prompt

modes = pytest.mark.parametrize("mode", ["pull", "push"])
EXTRA = {"backends": ["LIBFABRIC"], "kv_transfer_timeout": 10}


def test_a_peer_is_not_removed_from_nixl(start):
    """It needs no libfabric, as the agent is a mock."""
    worker = start("1x1").workers[0].connector.connector_worker
    worker.nixl_backends, worker._nixl_wrapper_cls = ["LIBFABRIC"], Mock()
    worker._create_nixl_wrapper().remove_remote_agent("peer")
    nixl = worker._nixl_wrapper_cls.return_value
    assert not nixl.remove_remote_agent.called, "the peer was removed"


def serves_again_after_forgetting_its_peer(mode, start, start_process):
    engines = Pair(*(start("1x1", mode=mode, extra=EXTRA) for _ in "pd"))
    for _ in range(3):
        engines.assert_serves(new_prompt(100))
        for engine in engines.producer, engines.consumer:
            worker = engine.workers[0].connector.connector_worker
            for peer in list(worker._remote_agents):
                worker._cleanup_remote_engine(peer)


def outlives_a_producer(mode, start, start_process):
    decoder = start("1x1", mode=mode, extra=EXTRA)
    doomed, healthy = (
        Pair(start_process("1x1", mode=mode, extra=EXTRA), decoder) for _ in range(2)
    )
    for engines in doomed, healthy:
        engines.assert_transferred(engines.decode(engines.prefill(new_prompt(100))))
    prefilled = doomed.prefill(new_prompt(100))
    doomed.producer.kill()
    doomed.run_for_seconds(0.2)
    doomed.assert_failed(doomed.decode(prefilled))
    healthy.assert_transferred(healthy.decode(healthy.prefill(new_prompt(100))))


@pytest.mark.slow
@modes
@pytest.mark.parametrize(
    "case", [serves_again_after_forgetting_its_peer, outlives_a_producer]
)
def test_on_the_real_backend(request, start, start_process, mode, case):
    """The library path is read when a process starts, so it runs itself again."""
    if "FI_PROVIDER" in os.environ:
        case(mode, start, start_process)
    else:
        command = "-m", "pytest", "-qx", "--timeout=120", request.node.nodeid
        assert libfabric.run_python(*command) == 0
