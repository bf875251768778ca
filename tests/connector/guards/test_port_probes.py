"""A worker's port shows its death at once, however often it was probed before."""

import socket
from unittest.mock import patch

import pytest

from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.peers import (
    channel,
    ports,
)

# When Linux first repeats a SYN. A deleted pod's address may last no longer.
TCP_REPEATS_AFTER_S = 1


@pytest.mark.parametrize("probe", [channel.is_port_closed, channel.is_port_unserved])
def test_a_probe_of_a_full_backlog_gives_up_before_tcp_would_repeat_it(probe):
    with ports.open_worker_port() as port:
        address = port.getsockname()[:2]
        while channel.connection_error(*address, timeout=0.1) is None:
            pass
        with patch.object(socket, "create_connection", wraps=socket.create_connection):
            assert not probe(*address)
            _, timeout = socket.create_connection.call_args.args
    assert timeout < TCP_REPEATS_AFTER_S / 2
    assert probe(*address)
