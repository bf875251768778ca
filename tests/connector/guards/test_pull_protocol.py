"""A pull's state machine, under a fake clock and an unreliable network.

A worker reads from two ranks of a producer, which may give the blocks to another
request at any time. Reads end in any order or never, and answers from the status
boards are reordered, repeated and lost.
"""

import random
from collections import Counter

import pytest

from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards import status_board
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.blocks import quarantine
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.pull import (
    confirmer as read_confirmer,
)
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.pull import (
    loads as pull_loads,
)

TIMEOUT, RANKS, SEEDS = 3.0, ("first", "second"), range(400)


class World:
    """It is the worker, and also its board reader."""

    addresses = dict.fromkeys(RANKS, 1)

    def __init__(self, seed):
        self.random, self.now, self.is_calm = random.Random(seed), 0.0, False
        self.holds, self.net_holds = quarantine.QuarantineRequests(), 0
        self.loads = pull_loads.PullLoads(self.clock, self.holds)
        self.confirmer = read_confirmer.ReadConfirmer(self.clock, self.loads, self)
        self.questions, self.answers = [], []
        self.is_held, self.is_corrupt, self.outcome = True, False, None
        self.loads.add("decode", "p", "prefill")
        self.loads.set_state(["decode"], pull_loads.LoadState.MOVING)
        for rank in RANKS:
            self.confirmer.expect("decode", rank)
        self.in_flight = list(RANKS)
        self.reads = {"decode": list(RANKS)}

    def clock(self):
        self.now += 0.01
        return self.now

    def ask(self, peer, key, asker):
        self.questions.append((peer, asker))

    def poll(self):
        self.random.shuffle(self.answers)
        count = len(self.answers) if self.is_calm else self.random.randint(0, 2)
        taken, self.answers = self.answers[:count], self.answers[count:]
        return taken

    def answer(self):
        if self.questions:
            question = self.questions.pop(self.random.randrange(len(self.questions)))
            state = status_board.HELD if self.is_held else status_board.UNKNOWN
            copies = 1 if self.is_calm else self.random.choice([0, 1, 1, 1, 2])
            self.answers += [status_board.Answer(*question, state)] * copies

    def land(self):
        if self.in_flight:
            has_freed = self.outcome is not None and not self.net_holds
            assert not has_freed, "a read landed in blocks that were freed"
            self.in_flight.pop(self.random.randrange(len(self.in_flight)))
            self.is_corrupt |= not self.is_held

    def reuse_blocks(self):
        self.is_held = False

    def drain(self, reads):
        for request_id in reads:
            reads[request_id] = [h for h in reads[request_id] if h in self.in_flight]
        ended = {request_id for request_id in reads if not reads[request_id]}
        for request_id in ended:
            del reads[request_id]
        return ended

    def step(self):
        self.now += self.random.choice([0.1, 0.3, 1.0])
        done, failures = self.confirmer.settle(self.drain(self.reads))
        self.loads.set_state(done, pull_loads.LoadState.DONE)
        self.loads.end_abandoned(self.drain(self.loads.abandoned_reads), ())
        failures += self.loads.expire(self.reads, TIMEOUT)
        for outcome in ["received"] * len(done) + [each.cause for each in failures]:
            assert self.outcome is None, "the request ended twice"
            assert not (outcome == "received" and self.is_corrupt), "wrong tokens"
            self.outcome = outcome
            self.confirmer.ask_if_back("decode")
            self.loads.forget(["decode"])
        self.net_holds += self.holds.take()["decode"]

    def run(self):
        events = {self.step: 10, self.answer: 8, self.land: 3, self.reuse_blocks: 0.7}
        for event in self.random.choices([*events], [*events.values()], k=40):
            event()
        self.is_calm = True
        for _ in range(40):
            for event in (self.land, self.answer, self.step):
                event()
        assert self.outcome, "the request hangs"
        assert not self.net_holds and not self.loads.get("decode"), "it is never freed"
        return self.outcome


def test_every_load_ends_once_and_rightly():
    seen = Counter(World(seed).run() for seed in SEEDS)
    for outcome in ("received", "stale_blocks", "timeout"):
        assert seen[outcome] > 10, seen


@pytest.mark.parametrize(
    ("guard", "method", "violation"),
    [
        (read_confirmer.ReadConfirmer, "expect", "wrong tokens"),
        (quarantine.QuarantineRequests, "hold", "blocks that were freed"),
    ],
)
def test_it_fails_without_a_guard(monkeypatch, guard, method, violation):
    monkeypatch.setattr(guard, method, lambda *_: None)
    with pytest.raises(AssertionError, match=violation):
        for seed in SEEDS:
            World(seed).run()
