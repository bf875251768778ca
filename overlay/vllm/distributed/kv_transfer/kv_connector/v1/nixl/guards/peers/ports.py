# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A port that is open for exactly as long as a worker's process lives.

A peer that has lost its connection to a worker cannot tell whether that worker may
still write. Once the worker's host refuses a connection to this port, it cannot.
"""

import contextlib
import socket

from vllm import envs
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.peers.channel import (
    loopback_hint,
)
from vllm.utils.network_utils import get_ip, is_valid_ipv6_address


def _listen(host: str) -> socket.socket:
    family = socket.AF_INET6 if is_valid_ipv6_address(host) else socket.AF_INET
    return socket.create_server((host, 0), family=family, backlog=1)


def open_worker_port() -> socket.socket:
    """It accepts nothing. Peers can reach the side channel's address, so it takes
    that one if this worker is on the leader's node."""
    if not loopback_hint(host := envs.VLLM_NIXL_SIDE_CHANNEL_HOST):
        with contextlib.suppress(OSError):
            return _listen(host)
    return _listen(get_ip())
