"""Wrong parameters and malformed messages fail one request, and nothing else."""

import pytest
import zmq
from msgspec import msgpack

from testbed.sim.model import Model
from testbed.sim.pair import UNPROVEN, new_prompt
from vllm.config import KVTransferConfig

modes = pytest.mark.parametrize("mode", ["pull", "push"])
JUNK = ["", "x", -1, 1.5, 2**62, True, [], [1], {"a": 1}, float("nan"), "\ud800"]
NAMES = ["remote_engine_id", "remote_request_id", "remote_host", "remote_port"]
NUMBERS = ["tp_size", "pp_size", "dcp_size", "remote_num_tokens"]


def wrong_values(mode):
    for name in NAMES:
        yield from ({name: value} for value in [None, *JUNK] if value != "x")
    for name in NUMBERS:
        yield from ({name: value} for value in JUNK)
    yield {"remote_num_tokens": 200}
    yield {"do_remote_decode": True}
    if mode == "pull":
        wrong_shapes = [None, [[]], [[1], [2]], [[[1]]], [["1"] * 4], [[1, 2, 3, 64]]]
        yield from ({"remote_block_ids": value} for value in JUNK + wrong_shapes)
        yield from ({"remote_blocks_expiry_time": v} for v in ["x", [], float("nan")])


@modes
@pytest.mark.parametrize(("prefill", "decode"), [("2x1", "1x1"), ("1x2", "1x2")])
def test_wrong_parameters(pair, mode, prefill, decode):
    engines = pair(prefill, decode, d=UNPROVEN, mode=mode, enable_prefix_caching=False)
    engines.assert_serves(new_prompt(10))
    prefilled = engines.prefill(new_prompt(100))
    for change in wrong_values(mode):
        print(ascii(change))
        engines.assert_failed(engines.decode(prefilled, remote_checksum=None, **change))
    engines.assert_transferred(engines.decode(prefilled))
    engines.assert_released(prefilled)


@modes
def test_wrong_parameters_under_a_proof(pair, mode):
    """Some only void the proof, and the prompt is then computed."""
    engines = pair("1x1", "1x2", mode=mode, p={"blocks": 512})
    for change in wrong_values(mode):
        print(ascii(change))
        prefilled = engines.prefill(new_prompt(100))
        engines.finish(
            reply := engines.decode(prefilled, remote_checksum=None, **change)
        )
        if reply.tokens:
            engines.assert_computed(reply)
    engines.assert_transferred(engines.decode(engines.prefill(new_prompt(100))))


@modes
def test_wrong_parameters_of_a_request_that_is_aborted(pair, mode):
    engines = pair("1x1", "1x2", mode=mode)
    prefilled = engines.prefill(new_prompt(100))
    engines.consumer.abort(engines.decode(prefilled, remote_host=None))
    engines.assert_transferred(engines.decode(prefilled))
    engines.assert_released(prefilled)


@modes
@pytest.mark.parametrize("change", [{"pp_size": 3}, {"tp_size": 4}, {"tp_size": 1}])
@pytest.mark.parametrize("pattern", ["FFFF", "LLLL"])
def test_a_wrong_size_in_the_first_request(pair, vllm_log, mode, change, pattern):
    """The handshake that it starts is also the next request's."""
    engines = pair("2x2", "1x1", mode=mode, model=Model(pattern))
    first, second = (engines.prefill(new_prompt(100)) for _ in range(2))
    wrong, right = engines.decode(first, **change), engines.decode(second)
    engines.assert_transferred(right)
    engines.run_until(lambda: wrong.finish_reason)
    if wrong.tokens:  # It may have come after the right handshake.
        engines.assert_right(wrong)
    assert "Make the proxy forward kv_transfer_params unchanged" in vllm_log.text


def test_block_ids_that_are_valid_but_not_the_prefills(pair, vllm_log):
    engines = pair("1x2", "1x2")
    prefilled = engines.prefill(new_prompt(100))
    swapped = [ids[::-1] for ids in prefilled.params["remote_block_ids"]]
    engines.assert_failed(engines.decode(prefilled, remote_block_ids=swapped))
    assert "has changed on the way" in vllm_log.text


@modes
def test_numbers_as_floats(pair, mode):
    """As a router that speaks protobuf sends them."""
    engines = pair("1x2", "1x2", mode=mode)
    prefilled = engines.prefill(new_prompt(100))
    floats = {k: float(v) for k, v in prefilled.params.items() if type(v) is int}
    ids = [[*map(float, group)] for group in prefilled.params["remote_block_ids"]]
    engines.assert_transferred(
        engines.decode(prefilled, remote_block_ids=ids, **floats)
    )


@modes
@pytest.mark.parametrize("params", ["text", 7, [1], {"remote_port": []}])
def test_parameters_that_ask_for_nothing(pair, mode, params):
    engines = pair("1x1", "1x1", mode=mode)
    engines.assert_right(engines.consumer.submit(new_prompt(100), params))


def test_a_prefill_that_names_remote_blocks_without_bidirectional_transfer(pair):
    engines = pair("1x1", "1x1")
    params = engines.prefill(new_prompt(100)).params
    params |= {"do_remote_prefill": False, "do_remote_decode": True}
    engines.assert_right(engines.consumer.submit(new_prompt(200), params))


def test_a_malformed_query(pair):
    engines = pair("1x2", "1x1", role="kv_producer")
    prefilled = engines.prefill(new_prompt(100))
    queries = [(b"get_meta_msg", 2, 0), (b"get_meta_msg", [], 0), (b"other", 0, 0), 7]
    messages = [[b"", msgpack.encode(query)] for query in queries]
    with zmq.Context() as context, context.socket(zmq.DEALER) as client:
        client.linger = 0
        client.connect(f"tcp://127.0.0.1:{prefilled.params['remote_port']}")
        for frames in [*messages, [b"", b"\xc1"], [b"alone"], [b"", b"a", b"b"]]:
            client.send_multipart(frames)
            assert client.poll(5000), "the listener does not answer"
            assert client.recv_multipart()[1].startswith((b"the query", b"there is"))
    engines.assert_transferred(engines.decode(prefilled))


@modes
def test_a_malformed_notification(pair, mode):
    engines = pair("1x1", "1x1", mode=mode)
    engines.assert_serves(new_prompt(10))
    registrations = [b"\xc1", msgpack.encode([]), msgpack.encode({"request_id": "x"})]
    messages = [b"\xff", b"no colon", b"id:many", b"id:1/x"]
    for engine in (engines.producer, engines.consumer)[mode == "pull" :]:
        nixl = engine.workers[0].connector.connector_worker
        ((agent,),) = (agents.values() for agents in nixl._remote_agents.values())
        for message in messages + [b"PUSH_REG:" + each for each in registrations]:
            nixl.nixl_wrapper.send_notif(agent, notif_msg=message)
    engines.assert_serves(new_prompt(100))
    assert engines.producer.stats["failure:malformed_message"] >= len(messages)


@modes
def test_a_token_count_that_is_too_low(pair, mode):
    engines = pair("1x2", "1x2", mode=mode)
    prefilled = engines.prefill(new_prompt(100))
    reply = engines.decode(prefilled, remote_num_tokens=40)
    # A push has no checksum, but the proof holds for no other count.
    (engines.assert_failed if mode == "pull" else engines.assert_computed)(reply)


def test_a_timeout_that_is_no_number():
    config = KVTransferConfig(kv_connector_extra_config={"kv_transfer_timeout": "45s"})
    with pytest.raises(ValueError, match="a positive number of seconds, not '45s'"):
        config.get_transfer_timeout()
