"""Engines that share an `engine_id` are told apart."""

import contextlib
import uuid

import pytest

from testbed.engines.servers import free_port
from testbed.sim.engine import SimEngine
from testbed.sim.pair import Pair, new_prompt
from tests.connector.conftest import DENSE
from vllm.distributed.kv_transfer.kv_connector.v1.nixl import metadata

modes = pytest.mark.parametrize("mode", ["pull", "push"])


def serve_early(engines):
    """A push with both legs at once, whose router knows only the address and id."""
    prompt, name = new_prompt(100), uuid.uuid4().hex
    reply = engines.decode_early(prompt, name)
    engines.prefill(prompt, name)
    return reply


@modes
def test_decoders_with_one_id(start, mode):
    producer = start("1x1", mode=mode)
    decoders = [start("1x1", mode=mode, engine_id="d") for _ in range(2)]
    one, two = (Pair(producer, each, ids=True) for each in decoders)
    running = one.decode(one.prefill(new_prompt(100)), max_tokens=50)
    one.run_until(lambda: running.tokens)
    two.assert_transferred(two.decode(two.prefill(new_prompt(100))))
    one.assert_transferred(running, 50)


@modes
@pytest.mark.parametrize("told", ["the instance", "only the address"])
def test_producers_with_one_id_and_two_layouts(start, mode, told):
    consumer = start("1x2", mode=mode)
    pairs = [Pair(start(p, mode=mode, engine_id="p"), consumer) for p in ("1x2", "2x1")]
    changes = {} if told == "the instance" else {"remote_instance_id": None}
    for _ in range(2):
        prefilled = [each.prefill(new_prompt(100)) for each in pairs]
        replies = [each.decode(p, **changes) for each, p in zip(pairs, prefilled)]
        for each, reply in zip(pairs, replies):
            each.assert_transferred(reply)
    for each in pairs:
        each.assert_drained()


@modes
@pytest.mark.parametrize("layout", ["1x1", "1x2"])
def test_both_sides_with_one_id(pair, mode, layout):
    engines = pair(layout, "2x1", mode=mode, engine_id="same")
    for _ in range(2):
        engines.assert_serves(new_prompt(100))
        engines = Pair(engines.consumer, engines.producer)


def test_a_decoder_that_gives_its_replicas_address_harms_nothing(start):
    """As when both advertise the name of their Service."""
    producer = start("1x1", mode="push")
    one, two = (Pair(producer, start("1x1", mode="push", engine_id="d")) for _ in "12")
    scheduler = two.consumer.scheduler.connector.connector_scheduler
    scheduler.side_channel_port = one.consumer.address["remote_port"]
    running = one.decode(one.prefill(new_prompt(100)), max_tokens=50)
    one.run_until(lambda: running.tokens)
    two.assert_failed(two.decode(two.prefill(new_prompt(100))))
    one.assert_transferred(running, 50)


@contextlib.contextmanager
def replaced(**options):
    """An engine whose port is free again afterwards."""
    with SimEngine(DENSE, "1x1", **options) as engine:
        yield engine
    engine.scheduler.connector.connector_scheduler.shutdown()


@modes
def test_a_producer_that_restarts_under_its_id_costs_no_request(start, mode):
    consumer = start("1x2", mode=mode)
    options = {"mode": mode, "engine_id": "p", "port": free_port()}
    with replaced(**options) as old:
        Pair(old, consumer).assert_serves(new_prompt(100))
    Pair(start("2x1", **options), consumer).assert_serves(new_prompt(100))


def as_stock(worker):
    metadata.CAPABILITIES.clear()


def test_a_producer_that_is_upgraded_under_its_id(start, start_process):
    """The router never learns the instance, so the decoder has to notice by itself."""
    consumer = start("1x1", mode="push")
    options = {"mode": "push", "engine_id": "p", "port": free_port()}
    old = start_process("1x1", prepare=as_stock, **options)
    engines = Pair(old, consumer)
    reply = engines.prefill(new_prompt(10)).params
    old.address = {key: reply[key] for key in consumer.address}
    engines.assert_computed(engines.decode_early(new_prompt(100), "x"))
    old.kill()
    engines = Pair(start("1x1", blocks=256, **options), consumer)

    def transfers():
        reply = serve_early(engines)
        engines.run_until(lambda: reply.finish_reason)
        return consumer.executor.first_computed.get(reply.id) == 99

    assert any(transfers() for _ in range(5))


def test_forgetting_one_name_of_a_process_spares_the_other(pair):
    engines = pair("1x1", "1x1", mode="push")
    engines.assert_transferred(serve_early(engines))
    engines.assert_serves(new_prompt(100))
    worker = engines.consumer.workers[0].connector.connector_worker
    by_address, _ = worker._remote_agents
    worker._cleanup_remote_engine(by_address)
    engines.assert_serves(new_prompt(100))
    engines.assert_transferred(serve_early(engines))
