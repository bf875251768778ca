"""Full engines with the multiprocessing executor, against transformers."""

import functools
import itertools
import json
import random
import re

import pytest
import requests

from testbed import models
from testbed.engines.servers import Engine
from testbed.judges import pairs
from testbed.setup import provision, trees
from testbed.v0_10.pairs import (
    assert_pair_works,
    assert_released,
    error_of,
    not_computed,
)

slow = pytest.mark.slow
FLASHINFER = {"VLLM_ATTENTION_BACKEND": "FLASHINFER_VLLM_V1"}
QUICK = ("1x2:2,4", "2x2")
LAYOUTS = ["1x1", "1x3:3,0,3", *QUICK]


@pytest.fixture(scope="module")
def engine(launch_shared):
    return functools.cache(lambda layout: launch_shared(layout))


@pytest.mark.parametrize(
    ("prefill", "decode"),
    [
        pytest.param(*pair, marks=[slow] * (pair != QUICK))
        for pair in itertools.permutations(LAYOUTS, 2)
        if pair[0] != "2x2"
    ],
)
def test_pair(engine, prefill, decode):
    producer, consumer = engine(prefill), engine(decode)
    assert_pair_works(producer.wait(), consumer.wait())


def test_stagewise_verify(engine, stagewise):
    random.seed(0)
    prefill, decode = (engine(layout).wait().url for layout in QUICK)
    status, report = stagewise("verify", "--prefill", prefill, "--decode", decode)
    assert status == 0, report


def test_engine_logs_the_digest(engine):
    log = engine(QUICK[0]).wait().log
    assert log.count(f"stagewise patch set: {trees.series().digest}\n") == 1


def test_a_list_of_prompts_and_samples(engine):
    producer, consumer = (engine(layout).wait() for layout in QUICK)
    cases = producer.model.cases[-2:]
    reply = pairs.disaggregate(producer, consumer, [case.prompt for case in cases])
    assert pairs.are_right(reply, cases)
    reply = pairs.disaggregate(producer, consumer, cases[0].prompt, n=3)
    assert pairs.are_right(reply, cases[:1] * 3)
    assert_released(producer)


@slow
def test_other_weights(engine, tmp_path):
    consumer = engine(QUICK[1]).wait()
    with Engine(models.fine_tuned(consumer.model), "1x1", tmp_path) as producer:
        case = consumer.model.cases[-2]
        reply = pairs.disaggregate(producer.wait(), consumer, case.prompt)
        assert pairs.is_right(reply, case) and not not_computed(reply)
        assert "comes from another model" in consumer.log


@slow
def test_prefill_engines_with_one_id(engine, launch):
    consumer = engine(QUICK[1]).wait()
    for producer in [launch("1x1", connector={"engine_id": "p"}) for _ in range(2)]:
        assert_pair_works(producer.wait(), consumer)


def test_a_refused_pair_gets_an_error_and_both_engines_go_on(engine):
    consumer, producer = (engine(layout).wait() for layout in QUICK)
    case = producer.model.cases[2]
    says = "tensor parallel size, 1, must be a multiple"
    assert says in error_of(pairs.disaggregate, producer, consumer, case.prompt)

    params = pairs.prefill(producer, case.prompt)
    body = {"prompt": case.prompt, "kv_transfer_params": params, "stream": True, "n": 2}
    reply = requests.post(f"{consumer.url}/v1/completions", json=body, timeout=60)
    event, end = (line.removeprefix("data: ") for line in reply.text.split("\n\n")[:-1])
    assert says in json.loads(event)["error"]["message"] and end == "[DONE]"
    for each in (producer, consumer):
        assert pairs.is_right(each.complete(case.prompt), case)


@slow
@pytest.mark.parametrize(
    ("kind", "prefill", "decode", "env"),
    [
        ("gemma2", "1x3:1,3,2", "2x2", {}),
        ("llama", "2x2:5,1", "4x1", FLASHINFER),
    ],
)
def test_other_kinds_of_pages(launch, kind, prefill, decode, env):
    options = {"env": env, "args": ["--enable-prefix-caching"]}
    producer, consumer = (launch(each, kind, **options) for each in (prefill, decode))
    assert_pair_works(producer.wait(), consumer.wait())


@slow
def test_a_stage_without_attention_keeps_the_batch_order(launch):
    engine = launch("1x2:6,0", role=None, env=FLASHINFER).wait()
    assert re.findall(r"Testbed reorders at: (\w+)", engine.log) == ["1", "1"]
    pairs.assert_answers(engine.complete, engine.model.cases)


@slow
def test_stock_peers(engine, launch):
    stock = functools.partial(launch, tree=provision.stock_tree())
    unchecked = {"connector": {"kv_connector_extra_config": {"check_input": False}}}
    narrow, wide, patched = stock("1x1"), stock("2x1"), launch("2x1", **unchecked)
    assert_pair_works(engine("1x1").wait(), wide.wait())
    assert_pair_works(patched.wait(), wide)
    assert_pair_works(wide, patched)
    assert_pair_works(narrow.wait(), patched)

    staged, prompt = engine(QUICK[0]).wait(), [5] * 40
    case = staged.model.cases[-2]
    reply = pairs.disaggregate(narrow, staged, case.prompt)
    assert pairs.is_right(reply, case) and not not_computed(reply)
    assert "Patch the prefill engine too" in staged.log
    # Stock cannot fail one request: any failed handshake stops it.
    error_of(pairs.disaggregate, staged, narrow, prompt)
    assert "an engine with pipeline stages; patch this one too" in narrow.log
