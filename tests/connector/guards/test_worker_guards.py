"""What a worker knows of its peers, its boards and its reads."""

from concurrent.futures import Future
from unittest.mock import Mock

import pytest

from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards import (
    backlog,
    status_board,
)
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.blocks import quarantine
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.peers import (
    channel as side_channel,
)
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.peers import (
    lost as lost_peers,
)
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.peers import (
    records as peers,
)
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.peers import (
    silent as silent_handshakes,
)
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.pull import (
    confirmer as read_confirmer,
)
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.pull import (
    loads as pull_loads,
)

ADDRESS, TIMEOUT = peers.Address("host", 1, 1), 45
State = pull_loads.LoadState


def ended(result):
    future = Future()
    is_error = isinstance(result, Exception)
    (future.set_exception if is_error else future.set_result)(result)
    return future


def test_peers_are_forgotten_whole_but_not_during_a_handshake():
    known = peers.Peers()
    known.connect("p", ADDRESS, ["agent"], notif_only=False)
    known["p"].is_broken = known["unknown"].is_broken = True
    known.start_handshake("p", ADDRESS)
    assert not known.broken()
    known.end_handshake("p")
    assert known.broken() == {"p"}
    known.forget("p")
    assert known["p"] == peers.Peer()


def test_only_a_slow_handshake_failure_is_shared_and_only_for_a_second(clock):
    silent, failed = silent_handshakes.SilentHandshakes(clock), ended(OSError())
    silent.note_failure("quick", ADDRESS, clock() - 0.1, failed)
    silent.note_failure("slow", ADDRESS, clock() - 5, failed)
    assert silent.recent("slow", ADDRESS) is failed
    assert not silent.recent("quick", ADDRESS)
    assert not silent.recent("slow", ADDRESS._replace(port=2))
    clock.advance(1.1)
    assert not silent.recent("slow", ADDRESS)


def test_a_backlog_allows_for_the_largest_transfer_to_that_peer(clock):
    queue, start = backlog.Backlog(clock), clock()
    for name, peer, seconds in [("big", "p", 20), ("small", "p", 1), ("far", "q", 1)]:
        queue.add(name, peer, seconds)
    clock.advance(TIMEOUT + 19)
    assert not queue.is_overdue("small", start, TIMEOUT)
    assert queue.is_overdue("far", start, TIMEOUT)
    clock.advance(2)
    assert queue.is_overdue("small", start, TIMEOUT)


@pytest.mark.parametrize(
    ("arrives", "waits"), [("first", "second"), ("second", "first")]
)
def test_only_an_arrival_ahead_of_a_transfer_is_its_progress(clock, arrives, waits):
    queue, start = backlog.Backlog(clock), clock()
    for name in ("first", "second"):
        queue.add(name, "p", 0)
        clock.advance(1)
    clock.advance(TIMEOUT)
    queue.note_arrival(arrives)
    assert queue.is_overdue(waits, start, TIMEOUT) == (waits == "first")


def test_a_lost_peer_is_probed_at_once_and_then_ever_less_often(clock):
    lost, times = lost_peers.LostPeer("p", ADDRESS, clock()), []

    def probe(_):
        times.append(clock() - lost.broke_at)
        return ended(False)

    connect = Mock(return_value=ended(RuntimeError("no route")))
    for _ in range(6000):
        lost.search(clock(), probe, connect)
        clock.advance(0.1)
    assert times[0] == 0 and times[4] < 1
    assert len(times) < 50 and connect.call_count < 50
    assert times[-1] - times[-2] == pytest.approx(30, abs=0.5)
    assert not lost.is_gone and not lost.is_back


@pytest.mark.parametrize(
    ("is_closed", "handshake", "is_gone"),
    [
        (True, RuntimeError(), True),
        (False, side_channel.PeerGoneError(), True),
        (False, None, False),
    ],
)
def test_how_the_search_for_a_lost_peer_ends(clock, is_closed, handshake, is_gone):
    lost = lost_peers.LostPeer("p", ADDRESS, clock())
    for _ in range(2):
        lost.search(clock(), lambda _: ended(is_closed), lambda *_: ended(handshake))
    assert (lost.is_gone, lost.is_back) == (is_gone, not is_gone)


def read(boards, key):
    boards.reader.ask("agent", key, "asker")
    (answer,) = boards.reader.poll()
    return answer.state


def test_an_end_on_a_board_is_final(boards):
    assert read(boards, "key") == status_board.UNKNOWN
    for state in (status_board.WAITING, status_board.FAILED, status_board.SENT):
        boards.theirs.post("key", state)
    assert read(boards, "key") == status_board.FAILED


def test_held_requests_are_on_the_board_until_they_leave(boards):
    held, key = status_board.HeldRequests(boards.theirs), status_board.prefill_key("a")
    held.add("a")
    assert read(boards, key) == status_board.HELD
    assert [held.count_release("a", reader) for reader in "xyx"] == [1, 1, 2]
    held.remove("a")
    assert read(boards, key) == status_board.UNKNOWN


def test_failed_board_reads_leak_no_buffer(boards, agent):
    read(boards, "key")
    agent.state, before = "ERR", agent.registered
    assert [read(boards, "key") for _ in range(10)] == [None] * 10
    assert agent.registered == before


def test_the_buffer_of_a_read_that_may_resume_is_not_reused(boards, agent):
    agent.state = "PROC"
    boards.reader.ask("agent", "key", "asker")
    assert not boards.reader.poll()
    address, agent.state = boards.reader.addresses.pop("agent"), "ERR"
    assert boards.reader.poll()
    boards.reader.add_peer("agent", address)
    before = agent.registered
    read(boards, "key")
    assert agent.registered == before + 1


@pytest.fixture
def holds():
    return quarantine.QuarantineRequests()


@pytest.fixture
def loads(clock, holds):
    loads = pull_loads.PullLoads(clock, holds)
    loads.add("decode", "p", "prefill", "host:1", seconds=5)
    loads.set_state(["decode"], State.MOVING)
    return loads


def expire_after(clock, seconds, loads, reads):
    clock.advance(seconds)
    return [failure.cause for failure in loads.expire(reads, TIMEOUT)]


def test_a_load_is_abandoned_when_its_reads_stop_ending(clock, loads, holds):
    reads = {"decode": ["one", "two"]}
    assert not expire_after(clock, 0, loads, reads)
    reads["decode"].pop()
    for seconds in (49, 49):
        assert not expire_after(clock, seconds, loads, reads)
    assert expire_after(clock, 2, loads, reads) == ["timeout"]
    assert (reads, loads.abandoned_reads) == ({}, {"decode": ["one"]})
    assert (holds.take(), holds.take_stuck()) == ({"decode": 1}, {"decode": "host:1"})

    loads.forget(["decode"])
    assert loads.stalled_engines() == loads.silent_engines() == {"p"}
    del loads.abandoned_reads["decode"]
    assert loads.end_abandoned(["decode"], failed=["decode"]) == {"p"}
    assert holds.take() == {"decode": -1} and not loads.get("decode")


@pytest.fixture
def confirmer(clock, loads, boards):
    def ticking():
        clock.advance(0.001)
        return clock()

    confirmer = read_confirmer.ReadConfirmer(ticking, loads, boards.reader)
    assert confirmer.expect("decode", "agent")
    return confirmer


@pytest.mark.parametrize(
    ("is_held", "state", "causes"),
    [
        (True, "DONE", []),
        (False, "DONE", ["stale_blocks"]),
        (True, "ERR", ["peer_disconnected"]),
    ],
)
def test_a_read_is_confirmed(confirmer, boards, agent, is_held, state, causes):
    if is_held:
        status_board.HeldRequests(boards.theirs).add("prefill")
    agent.state = state
    done, failures = confirmer.settle({"decode"})
    assert (bool(done), [each.cause for each in failures]) == (not causes, causes)


@pytest.mark.parametrize(("is_alone", "waited"), [(True, 0.01), (False, 0.001)])
def test_how_long_a_step_waits_to_confirm(
    confirmer, clock, loads, agent, is_alone, waited
):
    if not is_alone:
        loads.add("another", "p", "its prefill")
        loads.set_state(["another"], State.MOVING)
    agent.state, start = "PROC", clock()
    assert confirmer.settle({"decode"}) == (set(), [])
    assert clock() - start == pytest.approx(waited, abs=0.0025)


def test_a_producer_that_answers_again_is_used_though_a_read_never_ends(
    confirmer, clock, loads, agent
):
    reads, agent.state = {"decode": ["lost"]}, "PROC"
    expire_after(clock, 0, loads, reads)
    assert expire_after(clock, 60, loads, reads)
    confirmer.ask_if_back("decode")
    confirmer.settle(set())
    assert loads.silent_engines() == {"p"}
    agent.state = "DONE"
    assert confirmer.settle(set()) == (set(), [])
    assert (loads.silent_engines(), loads.stalled_engines()) == (set(), {"p"})


@pytest.mark.parametrize("how", ["clear", "pop", "subtract", "intersect"])
def test_no_way_out_of_the_held_requests_leaves_one_on_the_board(how):
    held = status_board.HeldRequests(board := Mock())
    held.add("a")
    if how == "subtract":
        held -= {"a"}
    elif how == "intersect":
        held &= {"b"}
    else:
        getattr(held, how)()
    assert not held
    board.remove.assert_called_once_with(status_board.prefill_key("a"))
