"""No router or client can turn a guard off by leaving out or making up a field."""

import pytest

from testbed.sim.model import Model
from testbed.sim.pair import new_prompt

modes = pytest.mark.parametrize("mode", ["pull", "push"])
NO_PROOF = "failure:no_proof"
OPTIONAL = (
    "remote_blocks_expiry_time",
    "remote_checksum",
    "remote_input_proof",
    "remote_instance_id",
    "remote_keeps_window",
    "remote_num_tokens",
    "remote_proof",
    "remote_registration_generation",
)


def as_stock(engines):
    """Gives the producer a stock handshake, and returns what does so to a reply."""
    engines.producer.leave_out_of_handshake("capabilities")
    return dict.fromkeys(["remote_proof", "remote_input_proof", "remote_checksum"])


@modes
def test_kv_without_a_proof_is_computed_again(pair, warnings, mode):
    engines = pair("1x1", "2x1", mode=mode, ids=True)
    changes = as_stock(engines)
    for _ in range(2):
        prefilled = engines.prefill(new_prompt(100))
        engines.assert_computed(engines.decode(prefilled, **changes))
    assert engines.consumer.stats[NO_PROOF] >= 2
    assert warnings("has no valid proof") == 1
    if mode == "pull":
        engines.assert_released(prefilled)


@modes
def test_one_setting_allows_it(pair, mode):
    engines = pair(
        "1x1", "2x1", mode=mode, ids=True, d={"extra": {"check_input": False}}
    )
    prefilled = engines.prefill(new_prompt(100))
    engines.assert_transferred(engines.decode(prefilled, **as_stock(engines)))
    engines.assert_released(prefilled)


@modes
@pytest.mark.parametrize("swapped", ["remote_block_ids", "remote_request_id", "both"])
def test_two_replies_that_are_mixed_up(pair, mode, swapped):
    """Whichever of the optional fields the router drops as well."""
    engines = pair("1x1", "1x1", mode=mode, blocks=160, policy="recompute")
    names = (
        ["remote_block_ids", "remote_request_id"] if swapped == "both" else [swapped]
    )
    for dropped in [OPTIONAL, *(("remote_checksum", name) for name in OPTIONAL)]:
        mine, other = (engines.prefill(new_prompt(100)) for _ in range(2))
        changes = {name: other.params[name] for name in names} | dict.fromkeys(dropped)
        engines.assert_right(engines.decode(mine, **changes))


def forged(engines, prefilled, **changes):
    """By a client that knows the model's identity, but not the seal's key."""
    decoder = engines.consumer
    reply = decoder.submit(prefilled.prompt)
    request = decoder.scheduler.requests[reply.id]
    params = prefilled.params | changes | {"remote_checksum": None}
    proofs = decoder.scheduler.connector.connector_scheduler.proofs
    params["remote_proof"] = proofs.prove(request, [100], params)
    decoder.abort(reply)
    return params


@pytest.mark.parametrize("is_connected", [False, True])
def test_a_client_cannot_prove_another_requests_blocks(pair, is_connected):
    engines = pair("1x1", "1x2")
    if is_connected:
        engines.assert_serves(new_prompt(10))
    mine, other = (engines.prefill(new_prompt(100)) for _ in range(2))
    theirs = {k: other.params[k] for k in ("remote_block_ids", "remote_request_id")}
    engines.assert_computed(engines.decode(mine, **forged(engines, mine, **theirs)))
    assert engines.consumer.stats[NO_PROOF]
    engines.assert_transferred(engines.decode(other))


@pytest.mark.parametrize("is_forged", [False, True])
def test_a_raised_generation_fails_no_other_read(pair, is_forged):
    engines = pair("1x1", "1x1")
    engines.assert_serves(new_prompt(10))
    good, odd = (engines.prefill(new_prompt(100)) for _ in range(2))
    changes = {"remote_registration_generation": 99, "remote_checksum": None}
    changes = forged(engines, odd, **changes) if is_forged else changes
    bystander, reply = engines.decode(good), engines.decode(odd, **changes)
    engines.assert_transferred(bystander)
    engines.assert_computed(reply)


@modes
def test_a_clients_own_value_for_a_private_field(pair, mode):
    engines = pair("1x1", "1x1", mode=mode, model=Model("MF"), ids=True)
    params = {"do_remote_decode": True, "_p_side_truncated": True, "transfer_id": "x"}
    prefilled = engines.producer.submit(new_prompt(100), params, 1, "x")
    engines.run_until(lambda: prefilled.finish_reason)
    reply = engines.decode(prefilled, _other_input=True, _peer_stalled=True)
    engines.assert_transferred(reply)


@pytest.mark.parametrize("name", ["status_board", "block_runs", "check_input"])
@pytest.mark.parametrize("value", ["false", 0])
def test_a_switch_must_be_true_or_false(start, name, value):
    with pytest.raises(ValueError, match=f"{name} .* true or false, without quotes"):
        start("1x1", extra={name: value})
