"""The scheduler's guards, over a real pool of 16 blocks of 32 tokens."""

import itertools
from types import SimpleNamespace
from unittest.mock import Mock

import msgspec
import pytest

from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards import shared_prefills
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.blocks import (
    quarantine,
    refusals,
)
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.blocks import (
    shares as peer_shares,
)
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.blocks import (
    stuck as stuck_peers,
)
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.guards.push import (
    blocked as blocked_prefills,
)
from vllm.v1.request import RequestStatus

Verdict, ARRIVALS = peer_shares.Verdict, itertools.count()


class Request(SimpleNamespace):
    __hash__, __eq__ = object.__hash__, object.__eq__

    def __lt__(self, other):
        return self.arrival < other.arrival


def request(name, num_tokens=16, **params):
    return Request(
        arrival=next(ARRIVALS),
        request_id=name,
        num_tokens=num_tokens,
        num_prompt_tokens=num_tokens,
        status=RequestStatus.WAITING,
        kv_transfer_params=params,
        is_finished=lambda: False,
    )


@pytest.fixture
def manager(start):
    engine = start("1x1", role=None, blocks=17, block_size=32, max_model_len=256)
    manager = engine.scheduler.kv_cache_manager
    manager.coordinator.single_type_managers[0].req_to_blocks["stuck"] = (
        manager.block_pool.get_new_blocks(10)
    )
    return manager


@pytest.fixture
def held(manager):
    """A quarantine that has outlived the request of ten blocks that it is for."""
    held = quarantine.BlockQuarantine(manager)
    held.update({"stuck": 2})
    assert not held.is_settled
    held.update({}, {"stuck": "frozen:1"})
    own = manager.coordinator.single_type_managers[0].req_to_blocks.pop("stuck")
    manager.block_pool.free_blocks(own)
    return held


def test_blocks_return_when_the_last_worker_lets_go(manager, held):
    assert held.is_settled and held.num_blocks == held.num_stuck_blocks == 10
    for free in (6, 16):
        held.update({"stuck": -1})
        assert manager.block_pool.get_num_free_blocks() == free
    assert not held and not held.stuck and not held.num_stuck_blocks


def test_only_what_can_never_fit_is_refused(manager, held):
    guard = refusals.Refusals(manager, held, count := Mock())
    assert guard.check_room(request("fits", 6 * 32), 0)
    for _ in range(2):
        assert not guard.check_room(request("large", 6 * 32 + 1), 0)
    others = manager.block_pool.get_new_blocks(1)
    guard.on_out_of_blocks(request("waits"))
    manager.block_pool.free_blocks(others)
    guard.on_out_of_blocks(request("alone"))
    assert guard.take().keys() == {"large", "alone"} and not guard.take()
    assert count.call_count == 2 and "frozen:1" in guard.explain()


def test_shares_are_taken_in_turn_and_stuck_ones_refuse(manager):
    held = quarantine.BlockQuarantine(manager)
    shares = peer_shares.PeerShares(12, held, has_blocks=lambda _: False)
    stuck, large, small = map(request, ["stuck", "large", "small"])
    assert shares.decide(request("found no blocks"), "p", 12) is Verdict.START
    assert shares.decide(stuck, "p", 10) is Verdict.START
    stuck.status = RequestStatus.WAITING_FOR_REMOTE_KVS
    assert shares.decide(large, "p", 5) is shares.decide(small, "p", 1) is Verdict.WAIT
    assert shares.decide(large, "another", 15) is Verdict.START

    held.update({"stuck": 1}, {"stuck": "frozen:1"})
    shares.on_loads_ended(["stuck"])
    stuck.status = RequestStatus.FINISHED_ERROR
    shares.on_step()
    assert shares.decide(large, "p", 5) is Verdict.REFUSE
    assert shares.decide(small, "p", 1) is Verdict.START
    held.update({"stuck": -1})
    assert shares.decide(large, "p", 5) is Verdict.START


def test_stuck_peers_are_logged_each_minute(clock, held, vllm_log):
    guard = stuck_peers.StuckPeers(clock, held)
    for seconds in (0, 59, 2):
        clock.advance(seconds)
        assert not guard.on_step("own", 2)
    assert vllm_log.text.count("--engine own:2") == 2
    for frames in ([], [b"\xc1"], [msgspec.msgpack.encode((b"other", "frozen:1"))]):
        assert guard.answer(frames) is None
    guard.answer([msgspec.msgpack.encode((stuck_peers.STUCK_PEERS_MSG, "frozen:1"))])
    assert guard.on_step("own", 2) == {"stuck"}


def test_prefills_are_blocked_after_two_idle_seconds(clock):
    guard = blocked_prefills.BlockedPrefills(clock)
    guard.add(request("queued"))
    steps = [(0, 0), (1.5, 1), (1.5, 0), (1.5, 0), (1, 0)]
    blocked = []
    for seconds, num_tokens in steps:
        clock.advance(seconds)
        blocked.append(guard.on_step(num_tokens, holds_prefills=True))
    assert blocked == [set()] * 4 + [{"queued"}]
    assert not guard.on_step(0, holds_prefills=False)


def test_one_request_reads_a_prefill_and_the_other_waits_for_it():
    guard = shared_prefills.SharedPrefills()
    params = {"remote_block_ids": [[1]], "remote_request_id": "prefill"}
    first, second = (request(n, do_remote_prefill=True, **params) for n in "ab")
    guard.add(first)
    guard.add(second)
    assert not second.kv_transfer_params["do_remote_prefill"]
    assert guard.must_wait(second) and not guard.must_wait(first)
    first.status = RequestStatus.RUNNING
    assert not guard.must_wait(second)


def test_loads_are_counted_one_by_one_only_near_the_limit(manager):
    has_blocks = Mock(return_value=True)
    shares = peer_shares.PeerShares(10, quarantine.BlockQuarantine(manager), has_blocks)
    for name in "abcde":
        aborted = request(name)
        aborted.is_finished = lambda: True
        assert shares.decide(aborted, "p", 2) is Verdict.START
    assert not has_blocks.called
    for last in [request("f")] * 2:
        assert shares.decide(last, "p", 1) is Verdict.WAIT
        shares.on_step()
    has_blocks.return_value = False
    assert shares.decide(last, "p", 1) is Verdict.START


def test_a_line_moves_only_as_far_as_the_share_allows(manager):
    held = quarantine.BlockQuarantine(manager)
    shares = peer_shares.PeerShares(4, held, has_blocks=lambda _: False)
    first, *waiting = map(request, "abcde")
    assert shares.decide(first, "p", 4) is Verdict.START
    first.status = RequestStatus.WAITING_FOR_REMOTE_KVS
    assert {shares.decide(each, "p", 2) for each in waiting} == {Verdict.WAIT}
    assert not shares.take_turns()
    first.status = RequestStatus.RUNNING
    assert shares.take_turns() == waiting[:2]
    # They wait for a slot, so no more may follow them.
    assert not shares.take_turns()
    for each in waiting[:2]:
        assert shares.decide(each, "p", 2) is Verdict.START
        each.status = RequestStatus.WAITING_FOR_REMOTE_KVS
    # The producer freezes. The others are not left to wait, but come to be refused.
    held.update(dict.fromkeys("bc", 1), dict.fromkeys("bc", "frozen:1"))
    assert shares.take_turns() == waiting[2:]
