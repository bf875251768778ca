"""A streamed push's state machines, under a fake clock and an unreliable network.

One producer worker writes a prompt of several chunks to two consumer ranks. A write
copies its blocks only when it lands, so it carries whatever they hold by then.
"""

import random
import threading
from collections import Counter

import numpy as np
import pytest

from tests.connector.guards import test_push_protocol as whole
from tests.connector.guards.test_push_protocol import RANKS, TIMEOUT
from vllm.distributed.kv_transfer.kv_connector.v1.nixl import metadata
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.blocks import quarantine
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.push import (
    gate,
    messages,
    progress,
    sender,
    streams,
    writes,
)

BLOCKS, SEEDS = 6, range(600)


class Rank(whole.Rank):
    def __init__(self, world, index):
        super().__init__(world, index)
        self.memory = [None] * BLOCKS

    def land(self, pairs, is_last):
        has_freed = self.outcome is not None and not self.net_holds
        assert not has_freed, "a write landed in blocks that were freed"
        for ours, theirs in zip(*pairs):
            self.memory[theirs] = self.world.pool.get(ours)
        if is_last:
            self.receive()
            is_right = self.memory == list(range(BLOCKS))
            assert self.outcome != "received" or is_right, "wrong tokens"


class World:
    """It is the producer's scheduler, its device, its worker and the wire."""

    def __init__(self, seed):
        self.random, self.now, self.is_calm = random.Random(seed), 0.0, False
        self.network, self.board, self.seen = [], whole.Board(), Counter()
        self.holds, self.net_holds = quarantine.QuarantineRequests(), 0
        self.sender = sender.PushSender(self.clock, ends := gate.EndGate(self.board))
        self.writes = writes.PushWrites(self.clock, 99, self.holds, self.sender.record)
        self.streams = streams.PushStreams(
            self.clock, threading.Lock(), ends, self.sender, self.writes, 0.0
        )
        # Each write is its rank, its pairs and whether it is the last.
        self.wire, self.broken, self.frozen_until = [], [], 0.0
        self.pool, self.device, self.prefill = {}, [], 0
        self.start_prefill()
        self.ranks = [Rank(self, index) for index in RANKS]

    clock, take = whole.World.clock, whole.World.take

    # The scheduler and the device

    def start_prefill(self):
        self.prefill += 1
        self.id, self.blocks, self.has_finished = f"prefill {self.prefill}", [], False
        self.sender.on_step({self.id: metadata.PrefillNews("transfer")}, ())

    def schedule(self):
        if len(self.blocks) < BLOCKS:
            restarts, block = not self.blocks, len(self.blocks) + 10
            self.device.append(work := (block, len(self.blocks)))
            self.blocks.append(block)
            final = [block] * (len(self.blocks) < BLOCKS)
            news = {self.id: progress.Progress(restarts, [final])}
            self.streams.on_step(news, lambda: all(w is not work for w in self.device))

    def compute(self):
        if self.device:
            block, value = self.device.pop(0)
            self.pool[block] = value
        elif len(self.blocks) == BLOCKS and not self.has_finished:
            self.has_finished = True
            self.write(self.sender.add_prefill(self.id, [self.blocks], "transfer"))

    def preempt(self):
        """Another request uses the blocks, and the prefill then gets the same ones."""
        if not self.has_finished:
            self.seen["preempted in flight"] += bool(self.wire)
            self.pool, self.device, self.blocks = {}, [], []

    def retry(self):
        if not self.has_finished:
            self.seen["retried in flight"] += bool(self.wire)
            self.sender.on_step({}, [self.id])
            self.streams.forget([self.id])
            self.pool, self.device = {}, []
            self.start_prefill()

    # The worker

    def early_targets(self, to):
        return {0: RANKS}

    def early_pairs(self, to, rank, blocks):
        return [(np.array(blocks[0], int), np.arange(len(blocks[0])))]

    def post_early(self, to, rank, pairs, handles):
        handles.append(write := (rank[1], pairs[0], False))
        self.wire.append(write)

    def poll_early(self, to, handles):
        has_failed = any(h is each for h in handles for each in self.broken)
        handles[:] = [h for h in handles if any(h is each for each in self.wire)]
        return has_failed

    def advance(self):
        self.write(self.streams.advance(self))

    def write(self, offers):
        for offer in offers:
            is_due = self.sender.is_due(self.id, 0, {0: RANKS})
            if is_due and self.sender.may_write(self.id):
                if self.streams.holds_back(offer):
                    continue
                for rank in RANKS:
                    lists = [self.blocks], [range(BLOCKS)]
                    (ours,), (theirs,) = self.streams.unsent(self.id, (0, rank), *lists)
                    self.seen["shortened"] += len(ours) < BLOCKS
                    self.wire.append((rank, (ours, theirs), True))
                self.sender.mark_written(self.id, 0)

    def is_last_in_flight(self):
        return any(is_last for *_, is_last in self.wire)

    def tick(self):
        self.now += self.random.choice([0.02, 0.05, 0.1, 0.3])
        self.sender.on_step({}, ())
        self.sender.review(TIMEOUT)
        stuck = self.writes.review((), TIMEOUT)
        self.seen["stuck"] += len(stuck)
        assert not self.streams.stop_stuck(stuck)
        for request_id in self.sender.settle([self.id] * self.is_last_in_flight()):
            self.close(request_id)
        self.net_holds += sum(self.holds.take().values())
        for rank in self.ranks:
            rank.step()

    def close(self, request_id, sent=False):
        self.sender.close(request_id, sent)
        self.streams.forget([request_id])
        self.pool = {}

    # The network and the consumer

    def deliver(self):
        if self.network:
            notif = self.network.pop(self.random.randrange(len(self.network)))
            copies = 1 if self.is_calm else self.random.choice([0, 1, 1, 1, 1, 2])
            self.network += [notif] * (copies == 2)
            if copies:
                self.write(self.sender.add_registration(messages.decode(notif)))

    def land(self):
        if self.wire and self.now >= self.frozen_until:
            rank, pairs, is_last = self.wire.pop(self.random.randrange(len(self.wire)))
            self.ranks[rank].land(pairs, is_last)
            is_sent = is_last and not self.is_last_in_flight()
            if is_sent and self.sender.is_written(self.id):
                self.close(self.id, sent=True)

    def freeze(self):
        self.frozen_until = self.now + self.random.choice([0.5, 2 * TIMEOUT])

    def disconnect(self):
        if self.wire and not self.is_last_in_flight():
            self.seen["broken"] += 1
            self.broken.append(self.wire.pop())

    def abort(self):
        self.seen["aborted in flight"] += bool(self.wire)
        for rank in self.ranks:
            rank.receiver.abort(["decode"])

    def run(self):
        """Returns how the request ended on each rank, and what it met."""
        calm = {self.tick: 20, self.deliver: 20, self.land: 12, self.advance: 20}
        calm |= {self.schedule: 5, self.compute: 6}
        faults = {self.preempt: 0.7, self.retry: 0.5, self.freeze: 0.5}
        events = calm | faults | {self.disconnect: 0.3, self.abort: 0.3}
        for event in self.random.choices([*events], [*events.values()], k=250):
            event()
        self.is_calm = True
        for _ in range(150):
            for event in calm:
                event()
        for rank in self.ranks:
            assert rank.outcome, "the request hangs"
            assert not rank.net_holds, "the quarantine never ends"
            self.seen[rank.outcome] += 1
        assert not (self.net_holds or self.streams.peers()), "a stream never ends"
        return self.seen


def test_every_streamed_push_ends_rightly():
    seen = sum((World(seed).run() for seed in SEEDS), Counter())
    faults = [f"{each} in flight" for each in ("preempted", "retried", "aborted")]
    for case in "received", "shortened", "push_refused", "stuck", "broken", *faults:
        assert seen[case] > 10, seen


def goes_on_after_a_preemption(on_step):
    def ignoring(self, news, has_ended):
        for request_id in news.keys() & self._runs.keys():
            if news[request_id].restarts:
                run = self._runs[request_id]
                run.blocks, news = [[]], {request_id: (False, news[request_id].blocks)}
                run.queued.clear()
        on_step(self, news, has_ended)

    return ignoring


@pytest.mark.parametrize(
    ("owner", "method", "broken", "fault"),
    [
        (gate.EndGate, "post", lambda _: lambda s, *a: s._board.post(*a), "were freed"),
        (streams.PushStreams, "holds_back", lambda _: lambda *_: False, "wrong|freed"),
        (streams.PushStreams, "on_step", goes_on_after_a_preemption, "wrong tokens"),
        (
            streams.PushStreams,
            "on_step",
            lambda on_step: lambda s, news, _: on_step(s, news, lambda: True),
            "wrong tokens",
        ),
    ],
    ids=["an early end", "an early last write", "no restart", "no wait for the device"],
)
def test_it_fails_without_a_rule(monkeypatch, owner, method, broken, fault):
    monkeypatch.setattr(owner, method, broken(getattr(owner, method)))
    with pytest.raises(AssertionError, match=fault):
        for seed in SEEDS:
            World(seed).run()
