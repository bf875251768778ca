"""A peer that stops costs its own requests a deadline, and nothing else."""

import itertools
import socket
import time

import pytest

from testbed.sim.pair import UNPROVEN, Pair, new_prompt

pytestmark = pytest.mark.matrix
modes = pytest.mark.parametrize("mode", ["pull", "push"])
HASTY, PATIENT = 1, 45


@pytest.fixture
def frozen(start, start_process):
    """A pair whose producer froze after some prefills."""

    def frozen(mode, prefills=1, producer=None, layout="1x2", **options):
        consumer = start(layout, mode=mode, **options)
        engines = Pair(start_process(layout, mode=mode, extra=producer), consumer)
        engines.assert_transferred(engines.decode(engines.prefill(new_prompt(10))))
        engines.assert_drained()
        prefilled = [engines.prefill(new_prompt(100)) for _ in range(prefills)]
        engines.run_for(50)
        engines.producer.freeze()
        consumer.set_timeout(HASTY)
        return engines, *prefilled

    return frozen


@pytest.mark.parametrize(
    ("mode", "policy", "layout"),
    [
        ("pull", "fail", "1x1"),
        *itertools.product(["pull", "push"], ["fail", "recompute"], ["1x2"]),
    ],
)
def test_a_frozen_producer(frozen, mode, policy, layout):
    options = {"layout": layout, "blocks": 13, "max_model_len": 256}
    engines, prefilled = frozen(mode, policy=policy, **options)
    consumer = engines.consumer
    reply = engines.decode(prefilled)
    (engines.assert_failed if policy == "fail" else engines.assert_right)(reply)
    engines.run_until(lambda: consumer.used_blocks == consumer.quarantined_blocks == 4)
    assert consumer.stats["failure:timeout"]

    # This takes all the other blocks, and is decoding when the transfer wakes up.
    local = consumer.submit(new_prompt(230), max_tokens=20)
    engines.run_until(lambda: local.tokens)
    engines.producer.thaw()
    consumer.set_timeout(PATIENT)
    time.sleep(0.5)
    engines.assert_right(local, 20)
    engines.run_until(lambda: not consumer.used_blocks + consumer.quarantined_blocks)
    engines.assert_transferred(engines.decode(engines.prefill(new_prompt(100))))


@pytest.mark.parametrize("delay", [0, 0.5])
@modes
def test_later_requests_do_not_join_the_quarantine(frozen, mode, delay):
    engines, first, second = frozen(mode, prefills=2)
    # A stage that is later than another sees the request fail, not its own deadline.
    engines.consumer.set_timeout(HASTY + delay, engines.consumer.stage(1))
    engines.assert_failed(engines.decode(first))
    engines.run_for_seconds(3)
    engines.assert_failed(engines.decode(second))
    engines.run_until(lambda: engines.consumer.used_blocks == 4)
    assert engines.consumer.stats["failure:peer_stalled"]


@pytest.mark.parametrize("board", [True, False])
@modes
def test_the_quarantine_ends_when_the_producer_dies(frozen, mode, board):
    engines, prefilled = frozen(mode, producer={"status_board": board})
    engines.assert_failed(engines.decode(prefilled))
    engines.run_until(lambda: engines.consumer.quarantined_blocks == 4)
    engines.producer.kill()
    engines.run_until(lambda: not engines.consumer.used_blocks)


@modes
def test_a_producer_that_freezes_before_the_handshake(start, start_process, mode):
    consumer = start("1x2", mode=mode, extra={"kv_transfer_timeout": HASTY})
    engines = Pair(start_process("1x1", mode=mode), consumer)
    prefilled = engines.prefill(new_prompt(100))
    engines.producer.freeze()
    engines.assert_failed(engines.decode(prefilled))
    engines.run_until(lambda: not engines.consumer.used_blocks)
    engines.producer.thaw()
    consumer.set_timeout(PATIENT)
    time.sleep(0.5)
    engines.assert_transferred(engines.decode(engines.prefill(new_prompt(10))))
    # The late handshake has started nothing: one block's worth has arrived.
    caches = engines.consumer.workers[0].caches.values()
    assert {int(cache.flatten(1).any(1).sum()) for cache in caches} == {1}


@modes
def test_a_dead_peer_does_not_delay_a_handshake(pair, mode):
    engines = pair("1x1", "1x1", mode=mode, d=UNPROVEN)
    prefilled = engines.prefill(new_prompt(100))
    with socket.create_server(("127.0.0.1", 0)) as silent:
        port = silent.getsockname()[1]
        stuck = engines.decode(
            prefilled, remote_engine_id="dead", remote_port=port, remote_checksum=None
        )
        engines.assert_transferred(engines.decode(prefilled))
        assert not stuck.finish_reason, "it waited for the dead peer"


@pytest.mark.parametrize("timeout", [0, "soon", None])
def test_a_timeout_that_is_no_time_is_refused(start, timeout):
    with pytest.raises(ValueError, match="must be a positive number of seconds"):
        start("1x1", extra={"kv_transfer_timeout": timeout})
