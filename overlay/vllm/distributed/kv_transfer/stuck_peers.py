# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""List the NIXL peers that keep an engine's blocks in quarantine, or declare one dead.

Declare a peer dead only when its process has ended. If it is merely frozen or cut
off, its transfers can resume, and requests then get wrong tokens.
"""

import argparse
import sys

import msgspec
import zmq

from vllm import envs
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.blocks.stuck import (
    COMMAND,
    STUCK_PEERS_MSG,
)
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.peers.channel import (
    connection_error,
    is_port_unserved,
)
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.utils import zmq_ctx
from vllm.utils.network_utils import make_zmq_path

_ANSWER_MS = 5000
# How long (s) a service mesh's proxy is given to hang up.
_PROXY_S = 2


class CommandError(Exception):
    pass


def _split(address: str) -> tuple[str, int]:
    host, _, port = address.strip().rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 65536):
        raise CommandError(f"{address!r} is no address. Write it as HOST:PORT.")
    return host.strip("[]"), int(port)


def _ask(engine: str, dead: str = "") -> list[str]:
    try:
        with zmq_ctx(zmq.REQ, make_zmq_path("tcp", *_split(engine))) as sock:
            sock.setsockopt(zmq.RCVTIMEO, _ANSWER_MS)
            sock.send(msgspec.msgpack.encode((STUCK_PEERS_MSG, dead)))
            peers: list[str] = msgspec.msgpack.decode(sock.recv(), type=list[str])
    except (zmq.ZMQError, msgspec.DecodeError):
        raise CommandError(
            f"No patched engine answers at {engine}. Pass --engine with the address "
            "of its side channel, which its warning about stuck transfers gives."
        ) from None
    return peers


def _drop_peer(engine: str, peer: str, force: bool) -> str:
    host, port = _split(peer)
    peer = f"{host}:{port}"
    if peer not in (stuck := _ask(engine)):
        others = f"Those with {', '.join(stuck)} are." if stuck else "None is."
        raise CommandError(f"No transfer with {peer} is stuck. {others}")
    is_open = connection_error(host, port, timeout=2) is None
    if is_open and not (force or is_port_unserved(host, port, _PROXY_S)):
        raise CommandError(
            f"{peer} still accepts connections, so it may only be frozen. End its "
            "processes, which frees the blocks too. If they have ended and it is a "
            "proxy that accepts, add --force."
        )
    _ask(engine, peer)
    return f"Declared {peer} dead. The engine frees the blocks unless it is paused."


def main(argv: list[str] | None = None) -> int | str:
    parser = argparse.ArgumentParser(COMMAND, description=__doc__)
    own = f"{envs.VLLM_NIXL_SIDE_CHANNEL_HOST}:{envs.VLLM_NIXL_SIDE_CHANNEL_PORT}"
    parser.add_argument(
        "--engine",
        metavar="HOST:PORT",
        default=own,
        help="the engine's side channel (default: %(default)s)",
    )
    parser.add_argument(
        "--drop-peer",
        metavar="HOST:PORT",
        help="declare this peer dead, and free the blocks of its transfers",
    )
    parser.add_argument(
        "--force",
        action="store_true",
        help="do so even if its port accepts connections, as in a service mesh",
    )
    args = parser.parse_args(argv)
    try:
        if args.drop_peer is not None:
            print(_drop_peer(args.engine, args.drop_peer, args.force))
        else:
            print("\n".join(_ask(args.engine)) or "No transfer is stuck.")
    except CommandError as e:
        return f"error: {e}"
    return 0


if __name__ == "__main__":
    sys.exit(main())
