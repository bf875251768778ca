"""A push's two state machines, under a fake clock and an unreliable network.

One producer worker writes to two consumer ranks. Messages are reordered, repeated and
lost, and answers from the status board come late.
"""

import random
from collections import Counter

import pytest

from vllm.distributed.kv_transfer.kv_connector.v1.nixl import metadata
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards import status_board
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.blocks import quarantine
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.peers import (
    records as peers,
)
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.push import messages
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.push import (
    receiver as push_receiver,
)
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.push import (
    sender as push_sender,
)

TIMEOUT, RANKS, SEEDS = 3.0, (0, 1), range(400)
CAPABILITIES = frozenset(metadata.PUSH_PROTOCOL)
REGISTRATION = {
    "request_id": "decode",
    "transfer_id": "transfer",
    "decode_engine_id": "d",
    "decode_host": "d",
    "decode_port": 1,
    "decode_tp_size": len(RANKS),
    "local_block_ids": [[1]],
    "remote_engine_id": "p",
    "remote_host": "p",
    "registration_timeout": 480.0,
}


class Board(dict):
    address = 1

    def post(self, key, state):
        if self.get(key) not in status_board.ENDS:
            self[key] = state


class Rank:
    """A consumer's worker. It is also its own NIXL agent and board reader."""

    addresses = {"agent": Board.address}

    def __init__(self, world, index):
        self.world, self.answers = world, []
        self.holds, self.net_holds = quarantine.QuarantineRequests(), 0
        self.outcome = None
        known = peers.Peers()
        known.connect("p", peers.Address("p", 1, 1), ["agent"], notif_only=True)
        known["p"].capabilities = CAPABILITIES
        self.receiver = push_receiver.PushReceiver(world.clock, known, self, self.holds)
        registration = REGISTRATION | {"decode_tp_rank": index}
        assert self.receiver.admit(self, registration, TIMEOUT) is None
        assert self.receiver.register(self, registration, num_writes=1)
        self.send_notif("agent", messages.encode(registration))

    def send_notif(self, _, notif_msg):
        self.world.network.append(notif_msg)

    def ask(self, peer, key, asker):
        state = self.world.board.get(key, status_board.UNKNOWN)
        self.answers.append(status_board.Answer(peer, asker, state))

    def is_reading(self, peer):
        return False

    def poll(self):
        return [self.answers.pop(0) for _ in range(self.world.take(self.answers))]

    def step(self):
        for failure in self.receiver.review(self, connect=None, probe=None):
            self.outcome = failure.end.cause
        self.net_holds += self.holds.take()["decode"]

    def receive(self):
        has_freed = self.outcome is not None and not self.net_holds
        assert not has_freed, "a write landed in blocks that were freed"
        if not self.receiver.count_write("decode"):
            self.outcome = "received"
            self.receiver.forget(["decode"])


class World:
    def __init__(self, seed):
        self.random, self.now, self.is_calm = random.Random(seed), 0.0, False
        self.network, self.writes, self.board = [], [], Board()
        self.sender = push_sender.PushSender(self.clock, self.board)
        self.sender.on_step({"prefill": metadata.PrefillNews("transfer")}, ())
        self.has_finished = False
        self.ranks = [Rank(self, index) for index in RANKS]

    def clock(self):
        return self.now

    def take(self, items):
        return len(items) if self.is_calm else self.random.randint(0, len(items))

    def tick(self):
        self.now += self.random.choice([0.1, 0.3, 1.0])
        self.sender.on_step({}, ())
        self.sender.review(TIMEOUT)
        in_flight = {"prefill"} if self.writes else ()
        for request_id in self.sender.settle(in_flight):
            self.sender.close(request_id)
        for rank in self.ranks:
            rank.step()

    def write(self, offers):
        is_due = offers and self.sender.is_due("prefill", 0, {0: RANKS})
        if is_due and self.sender.may_write("prefill"):
            self.writes += RANKS
            self.sender.mark_written("prefill", 0)

    def deliver(self):
        if self.network:
            notif = self.network.pop(self.random.randrange(len(self.network)))
            copies = 1 if self.is_calm else self.random.choice([0, 1, 1, 1, 2])
            self.network += [notif] * (copies == 2)
            if copies:
                self.write(self.sender.add_registration(messages.decode(notif)))

    def land(self):
        if self.writes:
            self.ranks[self.writes.pop()].receive()
            if not self.writes and self.sender.is_written("prefill"):
                self.sender.close("prefill", sent=True)

    def finish_prefill(self):
        if not self.has_finished:
            self.has_finished, self.sender.blocked = True, ()
            self.write(self.sender.add_prefill("prefill", [[2]], "transfer"))

    def block(self):
        self.sender.blocked = () if self.has_finished else {"prefill"}

    def abort(self):
        for rank in self.ranks:
            rank.receiver.abort(["decode"])

    def run(self):
        """Returns how the request ended on each rank."""
        events = {self.tick: 30, self.deliver: 20, self.land: 3, self.finish_prefill: 2}
        events |= {self.block: 2, self.abort: 0.5}
        for event in self.random.choices([*events], [*events.values()], k=80):
            event()
        self.is_calm = True
        for _ in range(100):
            for event in (self.finish_prefill, self.deliver, self.land, self.tick):
                event()
        for rank in self.ranks:
            assert rank.outcome, "the request hangs"
            assert not rank.net_holds, "the quarantine never ends"
        return [rank.outcome for rank in self.ranks]


def test_every_push_ends_and_no_write_lands_in_freed_blocks():
    seen = Counter(each for seed in SEEDS for each in World(seed).run())
    for outcome in ("received", "aborted", "timeout", "producer_full"):
        assert seen[outcome] > 10, seen


def test_it_fails_if_the_end_is_posted_while_a_write_is_in_flight(monkeypatch):
    settle = push_sender.PushSender.settle
    monkeypatch.setattr(
        push_sender.PushSender, "settle", lambda sender, _: settle(sender, ())
    )
    with pytest.raises(AssertionError, match="blocks that were freed"):
        for seed in SEEDS:
            World(seed).run()
