"""Judges full engines that share a store."""

from testbed.engines.servers import wait_until
from testbed.judges import pairs
from testbed.store import objects as store

CHUNK = 64
AIBRIX = {"kv_connector": store.CONNECTOR}


def whole_chunks(case):
    """How many of a prompt's tokens lie in whole chunks."""
    return len(case.prompt) // CHUNK * CHUNK


def assert_loads(engine, case):
    """The answer is right, and all whole chunks of the prompt came from the store."""
    before = engine.tokens_received
    assert pairs.is_right(engine.complete(case.prompt), case)
    least = whole_chunks(case)
    wait_until(lambda: engine.tokens_received - before >= least, "a hit", 10)


def assert_fills_the_store(engine, kinds=1):
    """A cold engine answers rightly, and then does so again from what it stored."""
    cases = engine.wait().model.cases
    assert pairs.is_right(engine.complete(cases[-1].prompt), cases[-1])
    assert not engine.tokens_received
    pairs.assert_answers(engine.complete, cases)
    # A sliding window of one chunk adds the last chunk of each prompt.
    chunks = [whole_chunks(case) // CHUNK for case in cases]
    total = sum(chunks) + (kinds - 1) * sum(map(bool, chunks))
    wait_until(lambda: engine.counter("aibrix_chunks_stored") >= total, "the store")
    assert_loads(engine, cases[-1])
    assert engine.counter("aibrix_bytes", direction="write")
    assert not engine.counter("aibrix_errors")


def assert_reuses_the_store(engine):
    """A fresh engine hits at once, with the answers of transformers."""
    cases = engine.wait().model.cases
    assert_loads(engine, cases[-1])
    pairs.assert_answers(engine.complete, cases)
    wait_until(lambda: engine.counter("aibrix_chunk_hits", tier="l2"), "the metric")
    assert engine.counter("aibrix_bytes", direction="read")
    assert not engine.counter("aibrix_errors")
