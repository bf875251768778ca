"""No block returns to the pool while something may still write to it."""

import contextlib
import socket
from collections import Counter

import psutil
import pytest

from testbed.engines.connections import bytes_moved, sockets_of
from testbed.sim.model import Model
from testbed.sim.pair import Pair, new_prompt
from vllm.distributed.kv_transfer.kv_connector.v1.nixl import base_worker


@pytest.mark.parametrize("extra", [{}, {"num_threads": 4}], ids=["default", "chosen"])
def test_a_large_read_uses_one_connection(start, start_process, extra):
    """Else one connection's error would fail it while the other parts go on."""
    model, options = Model("F" * 240), {"blocks": 32, "extra": extra}
    # Each of the two ranks has half of a page's heads, so no pieces merge.
    engines = Pair(
        start_process("2x1", model, **options), start("1x1", model, **options)
    )

    def moved():
        with sockets_of([psutil.Process()]) as found:
            return Counter(
                {
                    (each.getsockname(), each.getpeername()): bytes_moved(each)
                    for each in found
                }
            )

    engines.assert_transferred(engines.decode(engines.prefill(new_prompt(10))))
    before = moved()
    engines.assert_transferred(engines.decode(engines.prefill(new_prompt(440))))
    busy = [count for count in (moved() - before).values() if count > 1e5]
    assert len(busy) == 2, "a rank's read was spread over connections"


class LateStream:
    """A GPU's stream: what is queued on it happens only when it is waited for."""

    def __init__(self):
        self.queued, self.is_current = [], False

    def __enter__(self):
        self.is_current = True

    def __exit__(self, *_):
        self.is_current = False

    def synchronize(self):
        while self.queued:
            self.queued.pop(0)()


@pytest.mark.parametrize("mode", ["pull", "push"])
def test_zeroing_ends_before_the_blocks_are_reused(pair, monkeypatch, mode):
    from vllm.distributed.kv_transfer.layouts.page_cuts import PageCut

    zero, models, side = PageCut.zero_unfilled, LateStream(), LateStream()

    def enqueue(*args):
        (side if side.is_current else models).queued.append(lambda: zero(*args))

    monkeypatch.setattr(PageCut, "zero_unfilled", enqueue)
    with contextlib.suppress(ImportError):
        from vllm.distributed.kv_transfer import side_stream

        monkeypatch.setattr(side_stream, "_stream", lambda _: side)
    engines = pair("1x1", "1x1", {"block_size": 32}, {"block_size": 48}, mode=mode)
    decoder, pool = engines.consumer, engines.consumer.scheduler.kv_cache_manager
    decoder.workers[0].forward = lambda *args, run=decoder.workers[0].forward: (
        models.synchronize() or run(*args)
    )
    first, second = (engines.prefill(new_prompt(length)) for length in (50, 150))

    # The client leaves between the load and the step that would use it.
    left = engines.decode(first)
    engines.run_until(lambda: left.id in decoder.scheduler.finished_recving_kv_req_ids)
    freed = set(pool.get_block_ids(left.id)[0])
    decoder.abort(left)
    reply = engines.decode(second)
    engines.run_until(lambda: pool.get_block_ids(reply.id)[0])
    assert freed <= set(pool.get_block_ids(reply.id)[0])
    engines.assert_transferred(reply)
    assert not side.queued


@pytest.mark.matrix
def test_a_push_worker_that_outlives_its_leader(start, start_process, monkeypatch):
    """The test holds the worker's port open, as a worker on another node would."""
    producer, decoder = start_process("1x1", mode="push"), start("1x1", mode="push")
    engines = Pair(producer, decoder)
    with socket.create_server(("127.0.0.1", 0)) as port:
        worker_class = base_worker.NixlBaseConnectorWorker
        load = worker_class._load_remote_agents

        def on_another_node(worker, fetched, *args):
            for metadata in fetched.values():
                if getattr(metadata, "worker_port", None):
                    metadata.worker_port = port.getsockname()
            return load(worker, fetched, *args)

        monkeypatch.setattr(worker_class, "_load_remote_agents", on_another_node)
        warm = engines.prefill(new_prompt(10))
        engines.assert_transferred(engines.decode(warm))
        fields = ("remote_engine_id", "remote_host", "remote_port", "tp_size")
        params = {key: warm.params[key] for key in fields} | {"do_remote_prefill": True}
        reply = decoder.submit(new_prompt(100), params | {"remote_request_id": "x"})
        engines.run_for_seconds(0.5)
        producer.kill()
        engines.assert_failed(reply)
        engines.run_for_seconds(7)
        assert decoder.quarantined_blocks == 4, "the blocks were freed"
    engines.run_until(lambda: not decoder.used_blocks, otherwise="it never ends")
