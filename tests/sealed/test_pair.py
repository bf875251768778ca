"""A sealed series still moves KV between real engines with stages."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from testbed import models
from testbed.judges import pairs
from testbed.setup import trees

ONE_ID = {"role": "kv_consumer", "connector": {"engine_id": "decode"}}


@pytest.fixture(scope="module", params=["pull", "push"])
def mode(request):
    return request.param


@pytest.fixture(scope="module")
def engines(launch_shared, mode):
    producer = launch_shared("1x2", role="kv_producer", mode=mode)
    consumer = launch_shared("1x2", mode=mode, **ONE_ID)
    with producer, consumer:
        yield producer.wait(), consumer.wait()


def test_two_stages_to_two_stages(engines):
    assert f"stagewise patch set: {trees.series().digest}\n" in engines[1].log
    pairs.assert_pair_works(*engines)


def test_legs_with_different_prompts(engines, mode):
    producer, consumer = engines
    case = producer.model.cases[-2]
    other = models.random_prompt(len(case.prompt), seed=1)
    assert pairs.is_right(pairs.disaggregate(*engines, other, told=case.prompt), case)
    assert consumer.counter("nixl_failures", cause="input_mismatch") == 1
    if mode == "push":
        params = pairs.prefill(producer, case.prompt)
        assert pairs.is_right(consumer.complete(case.prompt, params), case)
        legs = *engines, pairs.address(params)
        assert pairs.is_right(pairs.at_once(*legs, case.prompt), case)
        with pytest.raises(requests.HTTPError, match="500"):
            pairs.at_once(*legs, other, told=case.prompt)
        assert "is not this prefill's" in producer.log
    pairs.assert_released(producer)


@pytest.mark.slow
def test_verify(engines, stagewise):
    urls = "--prefill", engines[0].url, "--decode", engines[1].url
    assert stagewise("verify", *urls)[0] == 0


@pytest.mark.slow
def test_decoders_with_one_id(engines, launch, mode):
    producer, consumer = engines
    both = [consumer, launch("1x2", mode=mode, **ONE_ID).wait()]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda each: pairs.assert_pair_works(producer, each), both))
