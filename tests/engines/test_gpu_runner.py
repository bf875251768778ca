"""Full engines as users run them: the GPU model runner, with vLLM's defaults."""

import functools
import re
import subprocess

import pytest
import requests

from testbed import models
from testbed.engines.servers import DEFAULT_ARGS, wait_until
from testbed.judges import pairs, reuse, turns
from testbed.setup import provision, trees
from testbed.setup.cache import CHECKOUT
from testbed.store import objects as store

slow = pytest.mark.slow
DEV_MODE = {"VLLM_SERVER_DEV_MODE": "1"}


@pytest.fixture
def launch(launch):
    return functools.partial(launch, runner="gpu")


class TestAsInTheOfficialImage:
    """Its Python applies the patches and serves, and workers are spawned."""

    @pytest.fixture(scope="class")
    @classmethod
    def engines(cls, launch_for_class, tmp_path_factory):
        python = provision.image_python()
        tree = trees.link_tree(provision.stock_tree(), tmp_path_factory.mktemp("tree"))
        subprocess.run([python, "-I", CHECKOUT / "tools/apply.py", tree], check=True)
        options = {"runner": "gpu", "python": python, "tree": tree}
        options["env"] = {"STAGEWISE_TESTBED_SPAWN": "1"}
        producer = launch_for_class("1x2:2,4", role="kv_producer", **options)
        consumer = launch_for_class("1x2", role="kv_consumer", **options)
        return producer.wait(), consumer.wait()

    def test_what_runs(self, engines):
        for engine in engines:
            assert f"stagewise patch set: {trees.series().digest}\n" in engine.log
            assert len(engine.workers) == 2
            for worker in engine.workers:
                assert worker["python"].startswith(f"{provision.IMAGE_PYTHON}.")
                assert (
                    "vllm.v1.worker.gpu.model_runner.GPUModelRunner"
                    in worker["runners"]
                )
                assert worker["scheduler"] == "AsyncScheduler"
                assert worker["prefix_caching"] and worker["extensible"]
                assert worker["variables"]["VLLM_WORKER_MULTIPROC_METHOD"] == "spawn"

    def test_the_docs_give_a_reason_for_each_changed_default(self, engines):
        changed = {arg.partition("=")[0] for arg in DEFAULT_ARGS}
        changed |= engines[1].workers[0]["variables"].keys()
        page = (CHECKOUT / "docs/testing.md").read_text()
        section = page.split("## Changed defaults")[1]
        assert changed - set(re.findall(r"`([\w-]+)", section)) == set()
        assert "VLLM_SSM_CONV_STATE_LAYOUT" not in changed

    def test_pull(self, engines):
        pairs.assert_pair_works(*engines)

    def test_prefix_caching(self, engines):
        assert_only_the_rest_is_transferred(*engines)


def assert_only_the_rest_is_transferred(producer, consumer):
    """The decoder has cached the start of the prompt, and then nearly all of it."""
    case, salt = producer.model.cases[-2], pairs.fresh()
    consumer.complete(case.prompt[:100], max_tokens=1, **salt)
    for rest in (len(case.prompt) - 96, 1):
        before = consumer.tokens_received
        with pairs.receiving(consumer, rest):
            reply = pairs.disaggregate(producer, consumer, case.prompt, **salt)
        assert pairs.is_right(reply, case)
        assert consumer.tokens_received - before == rest
    pairs.assert_released(producer)


@slow
@pytest.mark.parametrize("mode", ["pull", "push"])
def test_checksums_between_unequal_layouts(launch, mode):
    options = {"mode": mode, "connector": {"enable_kv_checksum": True}}
    producer = launch("1x2:1,5", env=DEV_MODE, **options)
    consumer = launch("2x2", **options)
    pairs.assert_pair_works(producer.wait(), consumer.wait(), producer.model.cases[:-1])
    assert_only_the_rest_is_transferred(producer, consumer)
    assert "KV checksum mismatch" not in consumer.log

    prompt, salt = producer.model.cases[-2].prompt, pairs.fresh()
    params = pairs.prefill(producer, prompt, **salt)
    block = params["remote_block_ids"][0][3]
    producer.develop("collective_rpc", method="flip_bit", args=["1", str(block)])
    with pytest.raises(requests.HTTPError, match="500"):
        consumer.complete(prompt, params, **salt)
    assert "KV checksum mismatch" in consumer.log
    pairs.assert_released(producer)


@pytest.mark.parametrize("mode", ["pull", pytest.param("push", marks=slow)])
def test_a_draft_model(launch, mode):
    extra = {"bidirectional_kv_xfer": mode == "pull"}
    args = turns.with_a_draft(models.generated("llama"))
    options = {"args": args, "connector": {"kv_connector_extra_config": extra}}
    producer, consumer = (
        launch(each, mode=mode, **options) for each in ("1x2", "1x2:4,2")
    )
    pairs.assert_pair_works(producer.wait(), consumer.wait(), producer.model.cases[2:5])
    assert consumer.counter("spec_decode_num_accepted_tokens")
    if mode == "pull":
        turns.assert_second_turns_work(producer, consumer)


@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        ("nemotron-h", "pull"),
        pytest.param("nemotron-h", "push", marks=slow),
        pytest.param("gemma3", "pull", marks=slow),
    ],
)
def test_a_hybrid(launch, kind, mode):
    producer, consumer = (launch(each, kind, mode=mode) for each in ("1x2", "2x2"))
    pairs.assert_pair_works(
        producer.wait(), consumer.wait(), producer.model.cases[::2][:3]
    )


def test_the_store(launch, tmp_path):
    env = store.on_disk(tmp_path, BLOCK_SIZE=reuse.CHUNK)
    writer, reader = (
        launch(each, connector=reuse.AIBRIX, env=env) for each in ("2x2", "1x3:1,4,1")
    )
    cases = writer.wait().model.cases
    pairs.assert_answers(writer.complete, cases)
    chunks = sum(map(reuse.whole_chunks, cases)) // reuse.CHUNK
    wait_until(lambda: writer.counter("aibrix_chunks_stored") >= chunks, "the store")
    reuse.assert_reuses_the_store(reader)
    assert not writer.counter("aibrix_errors")
