"""Nothing in one request's `kv_transfer_params` harms an engine or another request."""

import socket

import pytest

from testbed.judges import pairs
from tests.engines import hostile


@pytest.mark.parametrize("mode", ["pull", pytest.param("push", marks=pytest.mark.slow)])
def test_the_python_front_end(launch, mode):
    # A leg that names another prefill waits for this long.
    options = {"connector": {"kv_connector_extra_config": {"kv_transfer_timeout": 4}}}
    producer, consumer = (launch("1x1", mode=mode, **options) for _ in "pd")
    case = producer.wait().model.cases[3]
    with socket.create_server(("127.0.0.1", 0), backlog=4096) as silent:
        for count in 64, 1024:
            assert (
                hostile.name_silent_engines(consumer.wait(), count, silent).status_code
                == 404
            )
        # This is the decoder's first handshake with the producer.
        assert pairs.is_right(pairs.disaggregate(producer, consumer, case.prompt), case)
    hostile.assert_harmless(producer, consumer)
