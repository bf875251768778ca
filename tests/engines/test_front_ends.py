"""The real front ends, each before a pair with two stages on both sides."""

import functools
import random
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer

from testbed import models, vision
from testbed.deployments import front_ends
from testbed.deployments.front_ends import Dynamo, RayServe, Smg
from testbed.engines.servers import free_port, wait_until
from testbed.setup import provision
from tests.engines.verifying import run_verify

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]
LENGTH = 150


@functools.cache
def model():
    return models.with_tokenizer(models.generated("llama"))


def new_text(tokens):
    """Of that many tokens. smg takes no token ids."""
    return "".join(random.choices([" the", " of", " and", " to", " or"], k=tokens))


def new_case():
    text = new_text(LENGTH)
    prompt = AutoTokenizer.from_pretrained(model().path).encode(text)
    case = models.greedy(models.reference(model()), prompt, margin=2e-3)
    return case._replace(prompt=text) if case else new_case()


def ask(front_end, case, **more):
    fields = {"max_tokens": len(case.tokens), "logprobs": 1}
    fields |= {"return_tokens_as_token_ids": True}
    return front_end.post("completions", prompt=case.prompt, **fields, **more)


def is_right(reply, case):
    assert reply.ok, reply.text
    said = reply.json()["choices"][0]["logprobs"]
    return said["tokens"] == [f"token_id:{token}" for token in case.tokens] and said[
        "token_logprobs"
    ] == pytest.approx(case.logprobs, abs=case.tolerance)


def tokens_received(front_end):
    """For a new prompt, whose answer must be right."""
    case = new_case()
    reply, count = front_end.received(functools.partial(ask, front_end, case))
    assert is_right(reply, case)
    return count


def ask_while_held(front_end, fault, meanwhile):
    """The answer is right, or else an error. Returns whether it was an error."""
    case = new_case()
    front_end.fault.write_text(fault)
    with ThreadPoolExecutor(1) as pool:
        asked = pool.submit(ask, front_end, case)
        try:
            wait_until(lambda: front_end.fault.read_text() == "holding", "a decode leg")
            meanwhile()
        finally:
            front_end.fault.write_text("")
    reply = asked.result()
    assert reply.status_code >= 500 or is_right(reply, case)
    return not reply.ok


@pytest.fixture(scope="class", params=[Smg, Dynamo, RayServe])
def front_end(request, tmp_path_factory):
    with request.param(model(), tmp_path_factory.mktemp("logs")) as front_end:
        yield front_end


class TestPair:
    @pytest.fixture(autouse=True)
    def no_fault(self, front_end):
        front_end.fault.write_text("")

    def test_kv_is_transferred(self, front_end):
        assert tokens_received(front_end) >= LENGTH - 1

    def test_a_prefill_of_another_prompt_is_not_used(self, front_end):
        front_end.fault.write_text("changed")
        assert tokens_received(front_end) == 0

    def test_a_retried_decode_leg_reads_no_stale_blocks(self, front_end):
        def reuse_all_blocks():
            for _ in range(3):
                prompt = new_text(front_ends.BLOCKS * 12)
                assert front_end.post("completions", prompt=prompt, max_tokens=1).ok

        ask_while_held(front_end, "retried", reuse_all_blocks)
        assert tokens_received(front_end) >= LENGTH - 1

    def test_verify(self, front_end, stagewise):
        def verify(*more):
            said = run_verify(
                stagewise, "--router", front_end.url, "--timeout=300", *more
            )
            print(said.report)
            return said.results

        more = []
        if isinstance(front_end, Dynamo):
            assert verify() == "pass unknown"
            more = ["--metrics", front_end.metrics]
        assert verify(*more) == "pass pass"
        front_end.fault.write_text("dropped")
        assert verify(*more) == "pass fail"

    def test_a_dead_producer(self, front_end):
        ask_while_held(front_end, "held", front_end.kill_producer)
        case = new_case()
        assert (reply := ask(front_end, case)).status_code >= 500 or is_right(
            reply, case
        )


def test_smg_transfers_nothing_unless_it_is_told_the_connector(tmp_path, stagewise):
    with Smg(model(), tmp_path) as smg:
        smg.url = smg.start_router(free_port())
        assert tokens_received(smg) == 0
        assert run_verify(stagewise, "--router", smg.url).results == "pass fail"


@pytest.mark.parametrize("kind", ["llava", "qwen2-vl"])
def test_images_under_dynamo(tmp_path, kind):
    sees = vision.generated(kind)
    assert sees.cases[0] != pytest.approx(sees.cases[1], abs=0.02)
    # Dynamo gives the decoder of Qwen's models a dummy for each image.
    extra = {"check_input": kind == "llava"}
    with Dynamo(sees, tmp_path, ["--enable-multimodal"], extra) as dynamo:
        for seed, logprobs in enumerate(sees.cases):
            chat = {"messages": vision.messages(seed), "logprobs": True}
            chat |= {"max_tokens": len(logprobs), "top_logprobs": 1}
            post = functools.partial(dynamo.post, "chat/completions", **chat)
            reply, count = dynamo.received(post)
            assert reply.ok, reply.text
            steps = reply.json()["choices"][0]["logprobs"]["content"]
            assert [s["logprob"] for s in steps] == pytest.approx(logprobs, abs=2e-3)
            assert count >= reply.json()["usage"]["prompt_tokens"] - 1


def test_dynamo_rejects_push(monkeypatch):
    monkeypatch.syspath_prepend(provision.front_end_packages("dynamo"))
    from dynamo.vllm.kv_connector_protocols import make_kv_connector_protocol

    push = SimpleNamespace(kv_connector="NixlPushConnector")
    with pytest.raises(ValueError, match="Unsupported kv_connector"):
        make_kv_connector_protocol(SimpleNamespace(kv_transfer_config=push))
