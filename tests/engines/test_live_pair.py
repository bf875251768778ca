"""`stagewise verify` and vllm-router, on a pair with pipeline stages on both sides."""

import copy
import time

import pytest

from stagewise.verify import proof
from testbed import models
from testbed.engines.proxy import meddler, router
from testbed.engines.servers import Engine, free_port, wait_until
from testbed.judges import pairs
from testbed.setup import trees
from tests.engines.verifying import run_verify

slow = pytest.mark.slow
# Short, so that what a broken pair leaves behind is soon gone.
LEASE = {"kv_connector_extra_config": {"kv_lease_duration": 8}}
CACHING = ["--enable-prefix-caching"]
DAMAGING = "--worker-cls=stagewise_testbed.workers.DamagingWorker"
DEV_MODE = {"VLLM_SERVER_DEV_MODE": "1"}


@pytest.fixture(scope="module")
def engines(launch_shared):
    producer = launch_shared(
        "1x2",
        role="kv_producer",
        args=[*CACHING, DAMAGING],
        connector=LEASE,
        env=DEV_MODE,
    )
    consumer = launch_shared("1x2:2,4", role="kv_consumer", args=CACHING)
    return producer.wait(), consumer.wait()


@pytest.fixture
def verify(stagewise, engines, monkeypatch):
    """Gives the exit status, and each check's result or else the error's code."""
    producer, consumer = engines
    monkeypatch.setattr(proof, "RELEASE_SECONDS", 3)
    wait_until(lambda: not producer.metric("kv_cache_usage_perc"), "leases to end")

    def verify(*args, prefill=producer.url, decode=consumer.url):
        said = run_verify(stagewise, "--prefill", prefill, "--decode", decode, *args)
        verify.report = said.report
        return said[:2]

    return verify


def assert_the_router_works(stagewise, producer, consumer, logs):
    cases, received = producer.model.cases, consumer.tokens_received
    with router([producer.url], [consumer.url], logs) as url:
        front = copy.copy(consumer)
        front.url = url
        pairs.assert_answers(front.complete, cases)
        least = sum(len(case.prompt) - 1 for case in cases)
        wait_until(lambda: consumer.tokens_received - received >= least, "KV")
        assert run_verify(stagewise, "--router", url)[:2] == (0, "pass pass")
        pairs.assert_released(producer)
        mistaken = run_verify(stagewise, "--prefill", url, "--decode", url)
        assert mistaken.status == 1 and "--router" in mistaken.report

    fault = None
    with (
        meddler(producer, lambda body: fault(body, "prefill")) as prefill,
        meddler(consumer, lambda body: fault(body, "decode")) as decode,
        router([prefill], [decode], logs) as url,
    ):
        for fault, expected in ROUTED_FAULTS:
            said = run_verify(stagewise, "--router", url)
            assert said[:2] == expected, (fault.__name__, said.report)


def other_kv(body, leg):
    """Both legs agree on the prompt, so this stands for KV that no check catches."""
    body["prompt"][:-1] = [token + 1 for token in body["prompt"][:-1]]


def no_count(body, leg):
    body.pop("vllm_xargs", None)


def unlike_prompts(body, leg):
    """The decoder must not use such a prefill."""
    if leg == "prefill":
        body["prompt"][0] += 1


def refusing(body, leg):
    if leg == "decode":
        body["max_tokens"] = -1


def refusing_logprobs(body, leg):
    if body.get("logprobs"):
        body["logprobs"] = -9


ROUTED_FAULTS = [
    (other_kv, (1, "fail pass")),
    (no_count, (3, "pass unknown")),
    (unlike_prompts, (1, "pass fail")),
    (refusing_logprobs, (3, "unknown")),
    (refusing, (1, "fail")),
]


def test_a_healthy_pair(verify, engines):
    assert verify(prefill=f"{engines[0].url}/v1/") == (0, "pass pass pass")
    assert not engines[1].counter("nixl_failures")
    assert "'warnings': []" in verify.report
    # Two blocks of 32, two and a half, and beyond a step of 512.
    assert "At 30, 64, 80, 300 and 672 tokens" in verify.report


def test_other_lengths_and_load(verify, engines):
    finished = engines[0].metric("request_success_total")
    assert verify("--length", "7", "1016", "--load=8") == (0, "pass pass pass")
    assert "At 7, 30, 64, 80, 300, 672 and 1016 tokens" in verify.report
    assert engines[0].metric("request_success_total") - finished >= 2 * (7 + 8)
    assert verify("--length=1017") == (1, "too-long")


def test_engines_with_other_patch_sets(verify, engines):
    def relabel(reply):
        return reply.replace(trees.series().digest.encode(), b"0123abcd")

    with meddler(engines[1], change_reply=relabel) as url:
        assert verify(decode=url) == (0, "pass pass pass")
    assert f"has {trees.series().digest}; the decode engine" in verify.report
    assert "has 0123abcd" in verify.report


def test_another_model(verify):
    assert verify("--model=other") == (1, "no-such-model")


def test_the_router_in_pull_mode(stagewise, engines, tmp_path):
    assert_the_router_works(stagewise, *engines, tmp_path)


@slow
def test_the_router_in_push_mode(stagewise, launch, tmp_path):
    """It writes the parameters itself, with no `transfer_id` and no `pp_size`."""
    producer, consumer = (launch(layout, mode="push") for layout in ("1x2", "1x3"))
    assert_the_router_works(stagewise, producer.wait(), consumer.wait(), tmp_path)


def test_the_api_key(verify, engines, monkeypatch):
    with meddler(engines[1], key="s3cret") as url:
        assert verify(decode=url) == (1, "unauthorized")
        monkeypatch.setenv("VLLM_API_KEY", "s3cret\r\n")
        assert verify(decode=url) == (0, "pass pass pass")
    assert "s3cret" not in verify.report


def test_a_busy_prefill_engine_is_not_proved(verify, engines):
    with meddler(engines[0], lambda _: engines[0].complete([5], max_tokens=1)) as url:
        assert verify(prefill=url) == (3, "pass pass unknown")


def test_a_busy_decoder_is_not_proved(verify, engines):
    with meddler(engines[1], lambda _: engines[1].complete([5], max_tokens=1)) as url:
        assert verify(decode=url) == (3, "pass unknown pass")


@pytest.mark.parametrize(
    ("spoiled", "release"),
    [
        pytest.param("0{}", "pass", id="salt"),
        # Whoever forges a proof may be naming another request's blocks.
        pytest.param("{}0", "fail", id="seal", marks=slow),
    ],
)
def test_a_decoder_that_gets_spoiled_proofs(verify, engines, spoiled, release):
    def spoil(body):
        if params := body["kv_transfer_params"]:
            params["remote_proof"] = spoiled.format(params["remote_proof"])

    with meddler(engines[1], spoil) as url:
        assert verify(decode=url) == (1, f"pass fail {release}")
    assert "recomputed" in verify.report


def damaging(producer, group, is_hit=lambda prompt: True):
    """For a meddler before the decoder: spoils the prefill's last block in a group."""

    def damage(body):
        if (params := body["kv_transfer_params"]) and is_hit(body["prompt"]):
            args = [str(group), str(params["remote_block_ids"][group][-1])]
            producer.develop("collective_rpc", method="damage", args=args)

    return damage


def test_a_wrong_last_block(verify, engines):
    """In one layer, and only if it is the third and half full."""
    fault = damaging(engines[0], 0, lambda prompt: len(prompt) == 80)
    with meddler(engines[1], fault) as url:
        assert verify(decode=url) == (1, "fail fail pass")
    assert "At 80 tokens" in verify.report


@slow
def test_a_wrong_recurrent_state(verify, launch):
    producer = launch("1x2", "nemotron-h", args=[DAMAGING], env=DEV_MODE)
    consumer = launch("2x1", "nemotron-h")
    urls = {"prefill": producer.wait().url, "decode": consumer.wait().url}
    assert verify(**urls) == (0, "pass pass pass")
    with meddler(consumer, damaging(producer, group=0)) as url:
        assert verify(**urls | {"decode": url}) == (1, "fail fail pass")


@slow
def test_engines_with_other_weights(verify, engines, tmp_path):
    """Their difference must not pass for noise."""
    tuned = models.fine_tuned(engines[0].model)
    with Engine(tuned, "1x1", tmp_path) as other:
        assert verify(decode=other.wait().url)[0] == 1
    assert "Give both the same model" in verify.report


def test_a_decoder_that_silently_recomputes(verify, engines):
    """It is the second of two, and every pair is tried."""
    with meddler(engines[1], lambda body: body.pop("kv_transfer_params")) as url:
        assert verify("--decode", url) == (1, "pass pass pass pass fail fail")
    assert "recomputed" in verify.report and url.partition("//")[2] in verify.report


@slow
def test_a_decoder_whose_loads_fail_and_are_recomputed(verify, launch):
    def misdirect(body):
        if params := body["kv_transfer_params"]:
            params["remote_port"] = "nowhere"

    patient = launch("1x2", connector={"kv_load_failure_policy": "recompute"}).wait()
    with meddler(patient, misdirect) as url:
        assert verify(decode=url) == (1, "pass fail fail")


@slow
def test_an_engine_with_no_connector(verify, launch):
    plain = launch("1x1", role=None).wait()
    assert verify(prefill=plain.url) == (1, "fail") and "offers no KV" in verify.report
    assert verify(decode=plain.url) == (1, "pass fail fail")


def test_a_decoder_that_fails_or_is_not_there(verify, engines):
    def misdirect(body):
        if params := body["kv_transfer_params"]:
            params["remote_port"] = "nowhere"

    with meddler(engines[1], misdirect) as url:
        assert verify(decode=url) == (1, "fail") and "with 500" in verify.report
    with meddler(engines[1], lambda _: time.sleep(5)) as url:
        assert verify("--timeout=3", decode=url) == (1, "fail")
        assert "in time" in verify.report
    assert verify(decode=f"127.0.0.1:{free_port()}") == (1, "unreachable")
    assert verify(decode="ftp://127.0.0.1") == (1, "bad-url")
