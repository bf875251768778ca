"""Full engines of a dense model, in every ordered pair of layouts."""

import functools
import itertools

import pytest
import requests

from testbed.engines.servers import wait_until
from testbed.judges import pairs
from testbed.setup import trees
from testbed.setup.cache import VLLM_VERSION

LAYOUTS = ["1x1", "2x1", "1x2", "2x2", "1x3", "1x4"]
IN_MAKE_TEST = {("1x1", "2x2"), ("2x2", "1x4"), ("1x4", "1x1")}


@pytest.fixture(scope="module")
def engine(launch_shared):
    launched = functools.cache(launch_shared)

    def engine(*layouts):
        starting = [launched(layout) for layout in layouts]
        return [each.wait() for each in starting]

    return engine


def pair_case(prefill, decode):
    marks = () if (prefill, decode) in IN_MAKE_TEST else pytest.mark.slow
    return pytest.param(prefill, decode, marks=marks)


@pytest.mark.parametrize(
    ("prefill", "decode"), [pair_case(*p) for p in itertools.product(LAYOUTS, LAYOUTS)]
)
def test_pair(engine, launch, prefill, decode):
    if prefill == decode:
        twin = launch(decode)
        pairs.assert_pair_works(*engine(prefill), twin.wait())
    else:
        pairs.assert_pair_works(*engine(prefill, decode))


def test_four_stages_without_a_transfer(launch):
    alone = launch("1x4", role=None).wait()
    pairs.assert_answers(alone.complete, alone.model.cases)


def test_engine_logs_the_digest_once(engine):
    (single,) = engine("1x1")
    assert single.log.count("stagewise patch set: ") == 1, "no digest is logged"
    assert f"stagewise patch set: {trees.series().digest}\n" in single.log
    assert requests.get(f"{single.url}/version").json() == {"version": VLLM_VERSION}
    assert single.metric("patch_set_info", digest=trees.series().digest) == 1


def test_a_reply_says_how_much_kv_was_received(engine):
    (single,) = engine("1x1")
    case, ask = single.model.cases[-2], {"vllm_xargs": {"report_kv_received": 1}}
    said = single.complete(case.prompt, **ask)["kv_transfer_params"]
    assert said == {"external_cached_tokens": 0}, "the reply has no count"
    assert single.complete(case.prompt)["kv_transfer_params"] is None
    reply = pairs.disaggregate(*engine("2x2"), single, case.prompt, **ask)
    count = reply["kv_transfer_params"]["external_cached_tokens"]
    assert pairs.is_right(reply, case) and 0 <= len(case.prompt) - count <= 1


def test_a_consumer_that_computes_counts_no_kv_as_received(engine):
    (single,) = engine("1x1")
    case, before = single.model.cases[-2], single.tokens_received
    computed = functools.partial(
        single.metric, "prompt_tokens_by_source_total", source="local_compute"
    )
    least = computed() + len(case.prompt)
    assert pairs.is_right(single.complete(case.prompt), case)
    wait_until(lambda: computed() >= least, "the count")
    assert single.tokens_received == before
