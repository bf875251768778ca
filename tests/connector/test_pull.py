"""Pull mode moves the right bytes between any two layouts."""

import itertools

import pytest

from testbed.sim.model import BLOCK_SIZE, Model
from testbed.sim.pair import new_prompt

LAYOUTS = ["1x1", "2x1", "1x2", "2x2", "4x2:7,1", "1x3:1,5,2", "1x4", "1x8"]


def loaded_stages(worker):
    (agents,) = worker.connector.connector_worker._remote_agents.values()
    return {stage for stage, _ in agents}


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("prefill", "decode"), list(itertools.product(LAYOUTS, LAYOUTS))
)
def test_any_layout_to_any_layout(pair, prefill, decode):
    engines = pair(prefill, decode)
    prompt = new_prompt(3 * BLOCK_SIZE + 5)
    engines.assert_serves(prompt)
    engines.assert_serves(new_prompt(300, start=prompt))


@pytest.mark.parametrize("p_role", ["kv_producer", "kv_consumer", "kv_both"])
@pytest.mark.parametrize("d_role", ["kv_producer", "kv_consumer", "kv_both"])
def test_any_role(pair, p_role, d_role):
    engines = pair("1x2", "1x3", p={"role": p_role}, d={"role": d_role})
    engines.assert_serves(new_prompt(100))


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_many_requests_at_once(pair, async_scheduling):
    engines = pair("2x2", "1x3", async_scheduling=async_scheduling)
    prefilled = [engines.prefill(new_prompt(n)) for n in (2, 31, 32, 33, 64, 290)]
    for reply in [engines.decode(leg) for leg in prefilled]:
        engines.assert_transferred(reply)
    engines.assert_released(*prefilled)


@pytest.mark.parametrize("block_size", [BLOCK_SIZE, 2 * BLOCK_SIZE])
def test_a_stage_that_holds_no_layer_of_a_group(pair, block_size):
    model = Model("SSSFSSSF")
    engines = pair(
        "1x2:5,3", "1x3:2,5,1", model=model, blocks=128, d={"block_size": block_size}
    )
    engines.assert_serves(new_prompt(200))


def test_a_worker_loads_only_the_stages_it_shares_layers_with(pair):
    engines = pair("1x4", "2x3:1,4,3")
    engines.assert_serves(new_prompt(40))
    loaded = [loaded_stages(worker) for worker in engines.consumer.workers]
    assert loaded == [{0}, {0}, {0, 1, 2}, {0, 1, 2}, {2, 3}, {2, 3}]


def test_every_worker_knows_the_layers_of_every_stage(start):
    engine = start("2x3:1,5,2", role="kv_producer")
    layers = [set(engine.stage(index)[0].layers) for index in range(3)]
    for worker in engine.workers:
        stages = worker.kv_cache_config.pipeline_stages
        assert [stage.layers for stage in stages] == layers


def test_a_proxy_that_understates_the_stages_gets_an_error(pair, vllm_log):
    engines = pair("1x2", "1x2")
    engines.producer.leave_out_of_handshake("pp_size")
    prefilled = engines.prefill(new_prompt(70))
    engines.assert_failed(engines.decode(prefilled, pp_size=1))
    assert "they lack 4 (such as model.layers.4.mixer)" in vllm_log.text
    # No stage took the producer for a smaller engine, so a correct retry works.
    engines.assert_transferred(engines.decode(prefilled))
    engines.assert_released(prefilled)


def test_the_checksum_model_notices_one_wrong_byte(pair):
    engines = pair("1x2", "1x1", p={"role": "kv_producer"})
    prefilled = engines.prefill(new_prompt(70))
    block = prefilled.params["remote_block_ids"][0][1]
    cache = engines.producer.stage(1)[0].caches["model.layers.6.mixer"]
    cache.numpy().view("uint8")[block, 2, 17, 3] ^= 1
    with pytest.raises(AssertionError):
        engines.assert_transferred(engines.decode(prefilled))
