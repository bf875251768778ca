"""Peers that are deleted, and connections that break between healthy engines."""

import os
import socket
import socketserver
import subprocess
import sys
import threading
import time
import uuid

import psutil
import pytest

from testbed.engines.hosts import pod_address
from testbed.sim.pair import Pair, new_prompt

pytestmark = pytest.mark.matrix


@pytest.fixture
def pod(start_process):
    """Starts an engine at an address of its own, which the test can remove."""
    with pod_address() as (host, remove):

        def pod(mode):
            env = {"VLLM_NIXL_SIDE_CHANNEL_HOST": host}
            return start_process("1x1", mode=mode, env=env), remove

        yield pod


def test_a_push_producer_whose_pod_is_deleted(start, pod):
    producer, remove_address = pod("push")
    engines = Pair(producer, decoder := start("1x2", mode="push"))
    warm = engines.prefill(new_prompt(10))
    engines.assert_transferred(engines.decode(warm))
    fields = ("remote_engine_id", "remote_host", "remote_port", "tp_size")
    params = {key: warm.params[key] for key in fields} | {"do_remote_prefill": True}
    replies = [
        decoder.submit(new_prompt(100), params | {"remote_request_id": name}, 4, name)
        for name in ("first", "second")
    ]
    engines.run_for_seconds(0.5)
    producer.kill()
    for reply in replies:
        engines.assert_failed(reply)
    engines.run_for_seconds(0.5)
    remove_address()
    assert decoder.quarantined_blocks == 8
    engines.run_until(lambda: not decoder.is_busy(), otherwise="it never ends")
    assert not decoder.used_blocks


@pytest.mark.parametrize(
    ("mode", "side"), [("pull", "producer"), ("push", "producer"), ("push", "decoder")]
)
def test_the_operator_declares_a_peer_dead(start, pod, vllm_log, capsys, mode, side):
    from vllm.distributed.kv_transfer.stuck_peers import main

    (peer, remove_address), engine = pod(mode), start("1x2", mode=mode)
    engines = Pair(peer, engine) if side == "producer" else Pair(engine, peer)
    engines.assert_right(engines.decode(engines.prefill(new_prompt(10))))
    own = "--engine={remote_host}:{remote_port}".format(**engine.address)
    assert main([own]) == 0 and "No transfer is stuck" in capsys.readouterr().out

    prompt, name = new_prompt(100), uuid.uuid4().hex
    if side == "producer":
        prefilled = engines.prefill(prompt)
    else:
        params = {"do_remote_prefill": True, "remote_request_id": name}
        peer.submit(prompt, engine.address | params, 4, name)
    engines.run_for_seconds(0.3)
    # A host that has vanished answers nothing, like one that is frozen.
    peer.freeze()
    engine.set_timeout(0.5)
    engines.decode(prefilled) if side == "producer" else engines.prefill(prompt, name)
    engines.run_until(lambda: engine.stuck_peers == 1)
    engines.run_for(5)
    capsys.readouterr()
    assert main([own]) == 0
    (address,) = capsys.readouterr().out.split()
    assert f"Transfers with {address} are stuck, and keep 4 " in vllm_log.text

    assert "may only be frozen" in main([own, f"--drop-peer={address}"])
    assert f"Those with {address} are" in main([own, "--drop-peer=10.99.0.250:1"])
    assert "Write it as HOST:PORT" in main([own, "--drop-peer=producer"])
    remove_address()
    engines.run_for(50)
    assert engine.quarantined_blocks == 4
    assert main([own, f"--drop-peer={address}"]) == 0
    engines.run_until(lambda: not engine.is_busy())
    assert not engine.used_blocks + engine.quarantined_blocks + engine.stuck_peers

    other = start("1x1", mode=mode)
    engine.set_timeout(45)
    engines = Pair(other, engine) if side == "producer" else Pair(engine, other)
    engines.assert_transferred(engines.decode(engines.prefill(new_prompt(100))))


@pytest.mark.parametrize("proxy", ["hangs up", "stays silent"])
def test_a_peer_is_dropped_behind_a_meshs_proxy(start, proxy):
    """The proxy accepts every connection, and waits for the client's first bytes."""
    from vllm.distributed.kv_transfer.stuck_peers import main

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            while self.request.recv(100) and proxy == "stays silent":
                pass

    engine = start("1x1")
    scheduler = engine.scheduler.connector.connector_scheduler
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = "{}:{}".format(*server.server_address)
        scheduler.guards.quarantine.update({"request": 1}, {"request": address})
        own = "--engine={remote_host}:{remote_port}".format(**engine.address)
        command = [own, f"--drop-peer={address}"]
        if proxy == "stays silent":
            assert "add --force" in main(command)
            command.append("--force")
        assert main(command) == 0
        server.shutdown()
    assert scheduler.guards.stuck_peers.on_step("", 0) == {"request"}


def test_ucx_over_tcp_dies_with_its_reader():
    """When this fails, UCX has been mended, and the docs and `check` can say so."""
    command = [sys.executable, "-m", "testbed.faults.ucx_dying_reader"]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert "the server died" in ended.stdout and "unexpected error" in ended.stderr


def connections():
    found = psutil.Process().net_connections("tcp")
    return {(each.fd, each.laddr) for each in found if each.raddr}


@pytest.mark.parametrize("layout", ["1x1", "2x2"])
@pytest.mark.parametrize("mode", ["pull", "push"])
def test_a_connection_that_broke_while_idle(pair, mode, layout):
    others = connections()
    engines = pair(layout, layout, mode=mode, ids=True)
    engines.assert_serves(new_prompt(100))
    assert (ours := connections() - others)
    for descriptor, _ in ours:
        try:
            with socket.socket(fileno=os.dup(descriptor)) as connection:
                connection.shutdown(socket.SHUT_RDWR)
        except OSError:
            pass  # It went with its other end.
    time.sleep(1.1)
    engines.assert_serves(new_prompt(100))
    engines.assert_serves(new_prompt(100))
