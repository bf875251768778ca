"""The connector, with no model, against real InfiniStore servers and Redis."""

import contextlib
import json
import random
import sys
import threading
import time
from pathlib import Path

import numpy
import pytest

from testbed.sim.engine import run_until
from testbed.sim.model import Model, answer
from testbed.sim.pair import new_prompt
from testbed.sim.store import CHUNK, StoreEngine
from testbed.store import guest_files, infinistore
from vllm.distributed.kv_transfer.kv_connector.v1 import aibrix
from vllm.distributed.kv_transfer.kv_connector.v1.aibrix.store_client import tables

LENGTH, WHOLE = 7 * CHUNK + 9, 7 * CHUNK
# An emulated server is slow. A call may take three seconds.
PATIENT = {"L2_CACHE_PER_TOKEN_TIMEOUT_MS": 3000 // CHUNK}


@pytest.fixture
def start():
    with contextlib.ExitStack() as stack:

        def start(layout, where, **values):
            env = where.variables(**PATIENT | values)
            return stack.enter_context(StoreEngine(Model("FFF"), layout, env))

        yield start


@pytest.fixture
def redis():
    with infinistore.Redis() as redis:
        yield redis


def test_rdma(servers):
    server = servers[0]
    variables = server.variables(
        INFINISTORE_CONNECTION_TYPE="RDMA",
        INFINISTORE_IB_PORT=1,
        INFINISTORE_VISIBLE_DEV_LIST=f"mlx5_0:1,{guest_files.DEVICE}:1",
    )
    script = Path(__file__).with_name("rdma_client.py")
    folder = Path(aibrix.__file__).parent
    server.machine.run(sys.executable, script, folder, json.dumps(variables))
    assert "RDMA works." in server.machine.log


def test_rdma_without_a_device(servers, start, vllm_log):
    """As in the reports, but on a host that lacks their cards."""
    values = {"INFINISTORE_CONNECTION_TYPE": "RDMA", "INFINISTORE_LINK_TYPE": "IB"}
    engine = start(
        "2x1", servers[0], INFINISTORE_VISIBLE_DEV_LIST="ibp0:1,ibp1:1", **values
    )
    prompt = new_prompt(LENGTH)
    assert [engine.serve(prompt), engine.serve(prompt)] == [0, 0]
    assert engine.count("errors", "unavailable")
    assert "chooses its own GID index" in vllm_log.text


def test_redis_comes_late_changes_and_goes(servers, start, redis, vllm_log):
    engine = start("2x1", redis, META_SERVICE_REFRESH_INTERVAL_S=1)
    assert engine.serve(new_prompt(LENGTH)) == 0
    assert "no list of servers from Redis" in vllm_log.text

    redis.start()
    late = start("1x1", redis)
    assert late.serve(new_prompt(LENGTH)) == 0
    assert "has no key 'kvcache_nodes' yet" in vllm_log.text
    redis.publish('{"nodes": [')
    assert engine.serve(new_prompt(LENGTH)) == 0

    redis.publish(servers[:1])
    engine.assert_recovers()
    late.assert_recovers()
    assert servers[0].num_objects and not servers[1].num_objects

    redis.publish(servers)
    time.sleep(3)
    prompts = [new_prompt(LENGTH) for _ in range(3)]
    for prompt in prompts:
        engine.serve(prompt)
    assert servers[1].num_objects
    reader = start("1x3", redis)
    assert reader.serve(prompts[0]) == WHOLE

    redis.stop()
    time.sleep(2)
    assert reader.serve(prompts[1]) == engine.serve(prompts[2]) == WHOLE


def test_eviction_between_lookup_and_load(servers, start):
    prompt, engine = new_prompt(LENGTH), start("1x2", servers[0])
    start("2x1", servers[0]).serve(prompt)
    reply = engine.submit(prompt)
    engine.step()
    run_until(lambda: not engine.manager._index._pending_results.empty())
    servers[0].purge()
    engine.settle()
    assert reply.tokens == answer(prompt, 4)
    assert engine.count("errors") == engine.count("errors", "missing") > 0
    assert start("1x1", servers[0]).serve(prompt) == WHOLE


def test_a_read_of_a_key_that_goes_after_the_check(servers, start):
    """InfiniStore's client then never returns."""
    engine, prompt = start("1x1", servers[0]), new_prompt(LENGTH)
    worker = engine.half(engine.workers[0]).connector_worker.worker
    link, call = worker._link, worker._link.call

    def purge_during_a_fetch(request):
        if request.op == "fetch":
            threading.Timer(random.uniform(0, 0.02), servers[0].purge).start()
        return call(request)

    link.call = purge_during_a_fetch
    for _ in range(100):
        engine.serve_all([prompt := new_prompt(LENGTH)])
        engine.serve(prompt)
        if engine.count("errors", "timeout"):
            break
    assert engine.count("errors", "timeout"), "no purge came between a check and a read"
    link.call = call
    engine.assert_recovers()


def test_a_frozen_server(servers, start):
    engine, prompt = start("1x2", servers[0]), new_prompt(LENGTH)
    engine.serve(prompt)
    servers[0].signal("STOP")
    try:
        assert engine.serve_all([prompt, new_prompt(LENGTH)]) == [0, 0]
        assert start("1x1", servers[0]).serve(prompt) == 0
        assert engine.count("errors", "timeout")
    finally:
        servers[0].signal("CONT")
    engine.assert_recovers()


def test_a_frozen_server_pauses_no_other(servers, start, redis):
    redis.start().publish(servers)
    engine, held = start("1x2", redis), {0: [], 1: []}
    while min(map(len, held.values())) < 3:
        before = servers[0].num_objects
        engine.serve(prompt := new_prompt(CHUNK + 1))
        held[servers[0].num_objects == before].append(prompt)
    reader = start("2x1", redis)
    servers[0].signal("STOP")
    try:
        for frozen, healthy in zip(held[0], held[1]):
            assert [reader.serve(frozen), reader.serve(healthy)] == [0, CHUNK]
        assert reader.count("errors", "timeout") and reader.count(
            "errors", "unavailable"
        )
    finally:
        servers[0].signal("CONT")


def test_a_chunk_is_few_objects_and_format_1_is_still_read(servers, start):
    first = new_prompt(CHUNK + 1)
    start("2x1", servers[0], L2_CACHE_FORMAT=1).serve(first)
    # Three layers of four heads, and the marker.
    assert servers[0].num_objects == 13
    longer = new_prompt(2 * CHUNK + 1, start=first)
    assert start("1x1", servers[0]).serve(longer) == CHUNK
    # One for each head, the contents and the marker.
    assert servers[0].num_objects == 13 + 6
    assert start("4x3", servers[0]).serve(longer) == 2 * CHUNK


def test_objects_of_the_largest_size_do_not_hang_the_server(servers):
    data = numpy.ones(tables.OBJECT_BYTES, numpy.uint8)
    with servers[0].connect() as connection:
        connection.tcp_write_cache("large", data.ctypes.data, data.size)
        for _ in range(1000):
            assert connection.check_exist("large")
            assert len(connection.tcp_read_cache("large")) == data.size


def test_a_full_server(servers, start):
    engine, prompt = start("1x2", servers[1]), new_prompt(LENGTH)
    engine.serve(prompt)
    filler = numpy.zeros(16 << 20, dtype=numpy.uint8)
    with servers[1].connect() as connection:
        for i in range(70):
            connection.tcp_write_cache(f"filler{i}", filler.ctypes.data, filler.size)
    assert engine.serve(prompt) == 0
    assert engine.count("errors", "missing")
    engine.assert_recovers()


def test_a_server_that_is_killed_and_restarted(servers, start):
    server, prompts = servers[1], [new_prompt(LENGTH) for _ in range(4)]
    engine = start("2x1", server)
    for prompt in prompts:
        engine.serve(prompt)
    replies = [engine.submit(prompt) for prompt in prompts]
    run_until(lambda: engine.used_blocks, engine)
    server.signal("KILL")
    try:
        engine.settle()
        assert [r.tokens for r in replies] == [answer(p, 4) for p in prompts]
        assert engine.count("errors", "unavailable")
        late = start("1x2", server)
        assert late.serve(prompts[0]) == 0
    finally:
        server.start()
        server.wait()
    engine.assert_recovers()
    late.assert_recovers()
