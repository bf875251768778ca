"""A pair behind vLLM's Rust front end. test_api_matrix.py has every kind of request."""

import copy

import pytest

from testbed import monitoring
from testbed.engines.proxy import router
from testbed.engines.servers import wait_until
from testbed.judges import pairs
from testbed.setup import trees
from tests.engines import hostile
from tests.engines.verifying import run_verify


@pytest.fixture(scope="module")
def engines(launch_shared):
    options = {"env": {"VLLM_USE_RUST_FRONTEND": "1"}}
    options |= {"args": ["--enable-prefix-caching"]}
    roles = "kv_producer", "kv_consumer"
    started = [launch_shared("1x1", role=role, **options) for role in roles]
    return [engine.wait() for engine in started]


def test_our_metrics_are_reachable(engines):
    producer, consumer = engines
    labels = consumer.samples("cache_config_info")[0].labels
    assert labels.get("patch_set") == trees.series().digest, "no patch set"
    core = copy.copy(consumer)
    core.url = f"http://127.0.0.1:{labels['kv_metrics_port']}"

    first, second = producer.model.cases[-2:]
    told = [*second.prompt[: len(first.prompt)]]
    pairs.disaggregate(producer, consumer, first.prompt, told=told)
    wait_until(lambda: core.counter("nixl_failures", cause="input_mismatch"), "a count")
    own, others = monitoring.exported(core.url), monitoring.exported(consumer.url)
    # OpenMetrics declares a counter without its suffix.
    others |= {f"{name}_total" for name in others}
    wanted = {name for name in monitoring.named() if "nixl" in name}
    assert wanted <= own | others and not own & others


def test_samples_and_lists(engines):
    producer, consumer = engines
    cases = producer.model.cases[-3:]
    prompts = [case.prompt for case in cases]
    with pairs.receiving(consumer, sum(map(len, prompts)) - len(prompts)):
        reply = pairs.disaggregate(producer, consumer, prompts, n=2, **pairs.fresh())
    assert pairs.are_right(reply, [case for case in cases for _ in range(2)])
    pairs.assert_released(producer)


def test_verify(engines, stagewise, tmp_path):
    producer, consumer = engines
    urls = "--prefill", producer.url, "--decode", consumer.url
    status, report = stagewise("verify", *urls)
    assert (status, report["warnings"]) == (0, []), report
    assert {check["result"] for check in report["checks"]} == {"pass"}
    with router([producer.url], [consumer.url], tmp_path) as url:
        assert run_verify(stagewise, "--router", url)[:2] == (0, "pass pass")


def test_no_parameters_harm_the_engine(engines):
    hostile.assert_harmless(*engines)
