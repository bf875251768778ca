"""What the scheduler does with loads that fail, or that nobody waits for any more."""

import pickle

import pytest

from testbed.v0_10 import rig
from testbed.v0_10.rig import model_output, new_prompt, submit, used_blocks
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.v1 import outputs
from vllm.v1.request import RequestStatus

REMOTE = {
    "do_remote_prefill": True,
    "remote_block_ids": [1, 2, 3],
    "remote_engine_id": "prefill",
    "remote_host": "prefill",
    "remote_port": 1,
}


def new_scheduler(layout="1x2", blocks=64, **args):
    """`REMOTE` is made up, so it has no proof."""
    return rig.new_scheduler(rig.engine_config(layout, **rig.UNCHECKED | args), blocks)


def report(*received):
    """As it arrives from a worker's process."""
    output = model_output({}, outputs.KVConnectorOutput(None, set(received)))
    return pickle.loads(pickle.dumps(output))


def step(scheduler, output):
    replies = scheduler.update_from_output(scheduler.schedule(), output)
    return [reply for each in replies.values() for reply in each.outputs]


def loads(batch):
    return {
        name: meta.local_block_ids
        for name, meta in batch.kv_connector_metadata.reqs_to_recv.items()
    }


@pytest.mark.parametrize("failing", [0, 1], ids=["first", "last"])
def test_a_failure_on_one_worker_fails_that_request_alone(failing):
    scheduler, aggregator = new_scheduler(), KVOutputAggregator(2)
    bad, good = (submit(scheduler, new_prompt(40), REMOTE) for _ in range(2))
    reports = [report(bad, good), report(bad, good)]
    reports[failing] = report(outputs.FailedRecv(bad, "no route"), good)
    assert not step(scheduler, aggregator.aggregate([reports[0], report()]))
    assert used_blocks(scheduler) == 6, "the other worker may still be writing"

    (reply,) = step(scheduler, aggregator.aggregate([report(), reports[1]]))
    assert (reply.request_id, str(reply.finish_reason)) == (bad, "abort")
    assert reply.stop_reason == "KV transfer failed: no route"
    assert scheduler.schedule().num_scheduled_tokens == {good: 1}
    assert used_blocks(scheduler) == 3 and not scheduler.finished_recving_kv_req_ids


@pytest.mark.parametrize("fails", [False, True])
def test_abort_keeps_blocks_until_the_load_ends(fails):
    scheduler = new_scheduler()
    name = submit(scheduler, new_prompt(40), REMOTE)
    step(scheduler, report())
    scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)
    submit(scheduler, new_prompt(20), REMOTE, request_id=name)
    step(scheduler, report())
    assert used_blocks(scheduler) == 3

    assert not step(scheduler, report(outputs.FailedRecv(name) if fails else name))
    assert used_blocks(scheduler) == 0
    batch = scheduler.schedule()
    assert len(loads(batch)[name]) == 2 and not batch.num_scheduled_tokens
    assert not scheduler.schedule().num_scheduled_tokens


def test_abort_just_after_the_load():
    scheduler = new_scheduler()
    name = submit(scheduler, new_prompt(40), REMOTE)
    step(scheduler, report(name))
    scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)
    assert used_blocks(scheduler) == 0 and not scheduler.finished_recving_kv_req_ids


@pytest.mark.parametrize("how", ["abort", "preemption", "neither"])
def test_no_load_starts_while_a_stage_may_write(how):
    scheduler = new_scheduler("1x3", blocks=7)
    first = submit(scheduler, new_prompt(16), max_tokens=9)
    oldest = scheduler.schedule()
    second = submit(scheduler, new_prompt(80 if how == "preemption" else 16))
    writing = scheduler.schedule()
    scheduler.update_from_output(oldest, model_output({first: True}))
    if how == "preemption":
        scheduler.schedule()
        assert scheduler.requests[second].status == RequestStatus.PREEMPTED
        # It has no blocks now, and would keep the load from its turn.
        scheduler.waiting.pop_request()
    elif how == "abort":
        scheduler.finish_requests(second, RequestStatus.FINISHED_ABORTED)

    name = submit(scheduler, new_prompt(40), REMOTE)
    assert (name in loads(scheduler.schedule())) == (how == "neither")
    scheduler.update_from_output(writing, model_output({second: False}))
    assert (name in loads(scheduler.schedule())) == (how != "neither")


def test_no_load_starts_while_a_stage_may_read_a_block_that_left_the_window():
    scheduler = new_scheduler(**rig.WINDOWED)
    long = submit(scheduler, new_prompt(100))
    reading = scheduler.schedule()
    name = submit(scheduler, new_prompt(40), REMOTE)
    assert not loads(scheduler.schedule())
    scheduler.update_from_output(reading, model_output({long: False}))
    assert name in loads(scheduler.schedule())


@pytest.mark.parametrize("cause", ["a stale batch", "its name"])
def test_a_load_that_must_wait_does_not_block_one_that_holds_its_room(cause):
    scheduler = new_scheduler(blocks=11)
    aborted = submit(scheduler, new_prompt(16), REMOTE if cause == "its name" else None)
    holder = submit(scheduler, new_prompt(90), REMOTE)
    first = scheduler.schedule()
    scheduler.finish_requests(aborted, RequestStatus.FINISHED_ABORTED)
    name = aborted if cause == "its name" else None
    submit(scheduler, new_prompt(90), REMOTE, request_id=name)
    second = scheduler.schedule()
    scheduler.update_from_output(first, report())
    scheduler.update_from_output(second, report(holder, *loads(first)))
    assert scheduler.schedule().num_scheduled_tokens == {holder: 1}


def test_a_prefill_preempted_in_its_last_batch_is_computed_again():
    scheduler = new_scheduler("1x3", blocks=7)
    first = submit(scheduler, new_prompt(16), max_tokens=2)
    oldest = scheduler.schedule()
    name = submit(scheduler, new_prompt(80), {"do_remote_decode": True})
    lost = scheduler.schedule()
    scheduler.update_from_output(oldest, model_output({first: True}))
    preempting = scheduler.schedule()
    scheduler.update_from_output(lost, model_output({name: True}))
    assert scheduler.requests[name].status == RequestStatus.PREEMPTED

    scheduler.update_from_output(preempting, model_output({first: True}))
    (reply,) = step(scheduler, model_output({name: True}))
    assert len(reply.kv_transfer_params["remote_block_ids"]) == 5


def test_abort_of_a_finished_prefill():
    scheduler = new_scheduler()
    name = submit(scheduler, new_prompt(40), {"do_remote_decode": True})
    step(scheduler, model_output({name: True}))
    scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)
    assert used_blocks(scheduler) == 3
    step(scheduler, model_output({}, outputs.KVConnectorOutput({name})))
    assert used_blocks(scheduler) == 0
