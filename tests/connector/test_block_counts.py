"""Pools of any size work, and blocks that a peer does not have fail one request."""

import msgspec
import pytest

from testbed.sim.model import answer
from testbed.sim.pair import UNPROVEN, new_prompt
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.metadata import NixlAgentMetadata


@pytest.mark.parametrize(("p_blocks", "d_blocks"), [(200, 20), (20, 200)])
def test_pools_of_different_sizes(pair, p_blocks, d_blocks):
    engines = pair("2x2", "1x3", p={"blocks": p_blocks}, d={"blocks": d_blocks})
    used = set()
    for _ in range(14):
        prefilled = engines.prefill(new_prompt(480))
        used.update(*prefilled.params["remote_block_ids"])
        engines.assert_transferred(engines.decode(prefilled))
    assert max(used) == p_blocks - 1


BAD_IDS = {
    "past-the-pool": ([[1, 2, 64]], "block 64 is outside its pool of 64 blocks"),
    "negative": ([[1, -2, 3]], "block -2 is outside its pool"),
    "huge": ([[1, 2, 2**63]], "is outside its pool"),
    "too-few": ([[1, 2]], "group 0 lists 2 blocks but 3 are needed"),
    "extra-group": ([[1, 2, 3], [4]], "they list 2 KV cache groups, not 1"),
    "flat": ([1, 2, 3], "they are not one list per KV cache group"),
    "text": ([[1, 2, "3"]], "'3' is not a block id"),
    "fraction": ([[1, 2, 2.5]], "2.5 is not a block id"),
}


@pytest.mark.parametrize("decode", ["1x1", "2x2"])
def test_bad_block_ids_fail_one_request(pair, vllm_log, decode):
    engines = pair("1x2", decode, p={"role": "kv_producer"}, d=UNPROVEN)
    prefilled = engines.prefill(new_prompt(90))
    for block_ids, message in BAD_IDS.values():
        vllm_log.clear()
        engines.assert_failed(
            engines.decode(prefilled, remote_block_ids=block_ids, remote_checksum=None)
        )
        assert message in vllm_log.text, "the bad block is not named"
    engines.assert_transferred(engines.decode(prefilled))
    engines.assert_released(prefilled)


@pytest.mark.parametrize("block_size", [32, 64])
def test_a_short_list_is_not_paired_with_the_wrong_tokens(pair, vllm_log, block_size):
    """Lists pair from their ends, which would hide it after a prefix hit."""
    engines = pair("1x2", "1x2", d={"block_size": block_size} | UNPROVEN)
    prompt = new_prompt(128)
    engines.assert_serves(prompt)
    prefilled = engines.prefill(new_prompt(250, start=prompt))
    (block_ids,) = prefilled.params["remote_block_ids"]
    engines.assert_failed(
        engines.decode(
            prefilled, remote_block_ids=[block_ids[:-1]], remote_checksum=None
        )
    )
    assert "lists 7 blocks but 8 are needed" in vllm_log.text


def test_bad_block_ids_are_recomputed_on_request(pair):
    engines = pair("1x2", "1x3", policy="recompute")
    prefilled = engines.prefill(new_prompt(90))
    reply = engines.decode(prefilled, remote_block_ids=[[1, 2, 64]])
    engines.run_until(lambda: reply.finish_reason)
    assert reply.tokens == answer(reply.prompt, 4)
    assert engines.consumer.executor.first_computed[reply.id] == 0


def test_block_ids_that_a_transport_made_floats_still_work(pair):
    engines = pair("1x2", "1x2")
    prefilled = engines.prefill(new_prompt(90))
    floats = [[float(i) for i in ids] for ids in prefilled.params["remote_block_ids"]]
    engines.assert_transferred(engines.decode(prefilled, remote_block_ids=floats))


@pytest.mark.parametrize(("prefill", "decode"), [("2x1", "1x1"), ("1x2", "1x3")])
def test_ranks_that_disagree_fail_the_request(pair, start, vllm_log, prefill, decode):
    engines = pair(prefill, decode)
    odd = engines.producer.workers[-1]
    payload = odd.connector.get_handshake_metadata()
    metadata = msgspec.msgpack.decode(
        payload.agent_metadata_bytes, type=NixlAgentMetadata
    )
    metadata.num_blocks -= 3
    payload.agent_metadata_bytes = msgspec.msgpack.encode(metadata)
    engines.producer.scheduler.connector.set_xfer_handshake_metadata_pp_aware(
        odd.get_kv_connector_handshake_metadata()
    )
    engines.assert_failed(engines.decode(engines.prefill(new_prompt(90))))
    assert "disagree on the number of KV blocks: 64 and 61" in vllm_log.text
    assert "AssertionError" not in vllm_log.text

    engines.producer = start(prefill)
    engines.assert_serves(new_prompt(90))
