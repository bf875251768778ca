"""Each side of a push, alone."""

from concurrent.futures import Future

import pytest

from tests.connector.guards.test_push_protocol import REGISTRATION
from vllm.distributed.kv_transfer.kv_connector.v1.nixl import metadata
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards import (
    status_board,
    timing,
)
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.blocks import quarantine
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.peers import (
    records as peers,
)
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.push import (
    ends as push_ends,
)
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.push import messages
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.push import (
    receiver as push_receiver,
)
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.push import (
    record as push_record,
)
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.push import (
    sender as push_sender,
)
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.push import (
    writes as push_writes,
)

TIMEOUT = 45
KEY = messages.push_key(REGISTRATION)


class Decoder:
    """A receiver that has registered one push, of ten seconds' worth of bytes."""

    def __init__(self, clock, agent, boards):
        self.clock, self.agent, self.is_port_closed = clock, agent, False
        self.holds, known = quarantine.QuarantineRequests(), peers.Peers()
        known.connect("p", peers.Address("p", 1, 1), ["agent"], notif_only=True)
        known["p"].capabilities = frozenset(metadata.PUSH_PROTOCOL)
        self.receiver = push_receiver.PushReceiver(
            clock, known, boards.reader, self.holds
        )
        assert self.receiver.admit(agent, REGISTRATION, TIMEOUT, 10) is None
        assert self.receiver.register(agent, REGISTRATION, num_writes=1)

    def probe(self, _):
        future = Future()
        future.set_result(self.is_port_closed)
        return future

    def run(self, seconds):
        """The causes of the failures in that time."""
        failures = []
        for _ in range(seconds * 4):
            self.clock.advance(0.25)
            failures += self.receiver.review(self.agent, None, self.probe)
        return [failure.end.cause for failure in failures]


@pytest.fixture
def decoder(clock, agent, boards):
    return Decoder(clock, agent, boards)


def test_a_push_waits_for_as_long_as_its_producer_steps(decoder, boards):
    for step in range(3):
        boards.theirs.post(KEY, status_board.WAITING + step)
        assert not decoder.run(TIMEOUT + 9)
    assert decoder.run(3) == ["timeout"]
    assert decoder.holds.take() == {"decode": 1}
    assert messages.decode(decoder.agent.sent[-1])["cancel"] == "failed"

    decoder.run(3)
    assert decoder.holds.take_stuck() == {"decode": "p:1"}
    later = REGISTRATION | {"request_id": "later"}
    assert decoder.receiver.admit(decoder.agent, later, TIMEOUT).cause == "peer_stalled"
    boards.theirs.post(KEY, status_board.FAILED)
    decoder.run(1)
    assert decoder.holds.take() == {"decode": -1}


def test_an_abort_is_not_stuck_until_a_write_could_have_ended(decoder):
    decoder.receiver.abort(["decode"])
    assert decoder.run(19) == ["aborted"] and not decoder.holds.take_stuck()
    decoder.run(2)
    assert decoder.holds.take_stuck()


def test_a_closed_port_ends_the_quarantine_once_the_registration_is_old(decoder):
    decoder.agent.state, decoder.is_port_closed = "ERR", True
    assert decoder.run(1) == ["peer_disconnected"]
    decoder.is_port_closed = False
    decoder.run(4)
    assert decoder.holds.take() == {"decode": 1}
    decoder.run(3)
    assert decoder.holds.take() == {"decode": -1}


def test_a_port_is_probed_as_soon_as_the_board_is_silent(decoder):
    """Over RDMA the break shows 8 s late, when a deleted pod's address has gone."""
    decoder.agent.state, decoder.is_port_closed = "PROC", True
    assert not decoder.run(1)
    decoder.is_port_closed = False
    assert not decoder.run(7)
    decoder.agent.state = "ERR"
    assert decoder.run(8) == ["peer_disconnected"]
    assert not decoder.receiver.pushes and not decoder.holds.take()["decode"]


def test_a_board_that_answers_again_voids_what_the_probe_found(decoder):
    decoder.agent.state, decoder.is_port_closed = "PROC", True
    decoder.run(1)
    decoder.agent.state, decoder.is_port_closed = "DONE", False
    decoder.run(1)
    decoder.agent.state = "ERR"
    decoder.run(60)
    assert decoder.holds.take() == {"decode": 1}


@pytest.mark.parametrize(("host", "is_freed"), [("p", True), ("another node", False)])
def test_in_a_mesh_a_hang_up_counts_beside_an_engine_that_has_gone(
    decoder, host, is_freed
):
    (push,) = decoder.receiver.pushes.values()
    push.ports = {"agent": peers.Address(host, 2, 1)}
    hung_up, decoder.agent.state = Future(), "ERR"
    hung_up.set_result(True)
    decoder.receiver.probe_worker = lambda _: hung_up
    decoder.run(20)
    assert decoder.receiver.pushes, "the worker may only be cut off"
    # Another engine has answered the handshake at that address.
    push.lost.is_gone = True
    decoder.run(1)
    assert bool(decoder.receiver.pushes) is not is_freed


def test_only_the_operator_ends_it_if_the_port_never_answers(decoder):
    decoder.agent.state = "ERR"
    decoder.run(600)
    assert decoder.holds.take() == {"decode": 1}
    decoder.receiver.write_off(["decode"])
    decoder.run(1)
    assert decoder.holds.take() == {"decode": -1}


@pytest.fixture
def sender(clock, boards):
    return push_sender.PushSender(clock, boards.theirs)


def test_no_write_starts_on_an_old_registration(sender, clock):
    assert not sender.add_registration(REGISTRATION)
    clock.advance(timing.REGISTRATION_LEASE_S + 1)
    assert sender.add_prefill("prefill", [[2]], "transfer")
    assert not sender.is_due("prefill", 0, {0: [0]})
    # Meanwhile, heartbeats that name its transfer keep its lease.
    assert sender.leases_named({messages.lease_name("transfer")}) == ["prefill"]
    assert sender.add_registration(REGISTRATION)
    assert sender.is_due("prefill", 0, {0: [0]})


def test_a_registration_whose_prefill_never_comes_is_ended(sender, clock):
    sender.add_registration(REGISTRATION)
    clock.advance(TIMEOUT - 1)
    assert not sender.review(TIMEOUT)
    clock.advance(2)
    assert sender.review(TIMEOUT) == [REGISTRATION]
    sender.add_prefill("prefill", [[2]], "transfer")
    assert not sender.add_registration(REGISTRATION), "its blocks may be reused"


def test_writes_beyond_a_consumers_share_start_in_order(clock):
    holds = quarantine.QuarantineRequests()
    writes = push_writes.PushWrites(clock, 10, holds, push_record.Push)
    first, large, small = (push_record.Write(name, (), REGISTRATION) for name in "abc")
    started = [writes.start(*each, 0) for each in [(first, 6), (large, 20), (small, 1)]]
    assert started == [True, False, False]
    clock.advance(TIMEOUT - 1)
    assert not writes.review((), TIMEOUT)
    assert writes.take_retries() == [large, small]
    assert writes.start(large, 20, 5) and not writes.start(small, 1, 0)
    clock.advance(TIMEOUT + 4)
    assert not writes.review({"b"}, TIMEOUT)
    clock.advance(2)
    assert writes.review({"b"}, TIMEOUT) == ["b"]


def test_a_new_push_does_not_look_at_each_healthy_one(decoder, monkeypatch):
    seen = []
    monkeypatch.setattr(
        push_receiver.Awaited, "stalled_writers", lambda *call: seen.append(call) or ()
    )
    for name in "abc":
        later = REGISTRATION | {"request_id": name}
        assert decoder.receiver.admit(decoder.agent, later, TIMEOUT) is None
    assert not seen


def test_each_end_that_a_board_can_show_is_cancelled_and_posted_as_itself():
    ends = push_ends.PushEnd
    assert {end.state for end in ends} == set(status_board.ENDS)
    for end in filter(lambda end: end.recomputes, ends):
        assert ends.cancelled_as(end.cancel) is ends.posted_as(end.state) is end
    assert ends.cancelled_as("cached") is ends.posted_as(status_board.FAILED)
