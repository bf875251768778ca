"""What large deployments use, on the GPU model runner and with stages on both sides."""

import functools
import uuid

import pytest
import requests

from testbed import models, mtp, vision
from testbed.engines.servers import REQUEST_SECONDS
from testbed.judges import pairs

pytestmark = pytest.mark.slow
modes = pytest.mark.parametrize("mode", ["pull", "push"])


@pytest.fixture
def launch(launch):
    return functools.partial(launch, runner="gpu")


@modes
def test_expert_parallelism(launch, mode):
    """The prefill's first stage has no experts. The decoder's are spread over DP."""
    args = [
        "--enable-expert-parallel",
        "--worker-cls=stagewise_testbed.expert_worker.ExpertWorker",
    ]
    producer = launch("2x2:1,3", "glm-moe", mode=mode, args=args)
    spread = [*args, "--data-parallel-size=2", "--api-server-count=1"]
    consumer = launch("1x2", "glm-moe", mode=mode, args=spread)
    pairs.assert_pair_works(producer.wait(), consumer.wait(), producer.model.cases[:-1])
    assert "Local/global number of experts: 2/4" in consumer.log
    for rank in "01":
        received = {"source": "external_kv_transfer", "engine": rank}
        assert consumer.counter("prompt_tokens_by_source", **received)


@modes
def test_mtp(launch, mode):
    options = {"mode": mode, "args": mtp.ARGS}
    model = mtp.generated()
    producer, consumer = (launch(each, model, **options) for each in ("1x2", "2x2:3,1"))
    cases = model.cases[2:-1]

    def accepted():
        return consumer.counter("spec_decode_num_accepted_tokens")

    pairs.assert_pair_works(producer.wait(), consumer.wait(), cases)
    transferred = accepted()
    pairs.assert_answers(lambda each: consumer.complete(each, **pairs.fresh()), cases)
    # The draft guesses as well from KV that it was sent as from its own.
    assert transferred >= 0.8 * (accepted() - transferred) > 0


def _chat(engine, picture, name, **fields):
    body = {"messages": vision.messages(picture), "temperature": 0, "logprobs": True}
    reply = requests.post(
        f"{engine.url}/v1/chat/completions",
        json=body | fields,
        headers={"X-Request-Id": name},
        timeout=REQUEST_SECONDS,
    )
    reply.raise_for_status()
    return reply.json()


@pytest.mark.parametrize(("kind", "mode"), [("qwen2-vl", "pull"), ("llava", "push")])
def test_images(launch, kind, mode):
    model = vision.generated(kind)
    options = {"mode": mode, "args": ["--no-skip-tokenizer-init"]}
    producer, consumer = (launch(each, model, **options) for each in ("1x2", "1x3"))
    producer.wait(), consumer.wait()

    def share_received(prefilled, asked):
        """Of the prompt, if the producer sees one picture and the decoder another."""
        name, salt, before = uuid.uuid4().hex, pairs.fresh(), consumer.tokens_received
        leg = {"kv_transfer_params": {"do_remote_decode": True}, "max_tokens": 1}
        params = _chat(producer, prefilled, name, **leg, **salt)["kv_transfer_params"]
        leg = {"kv_transfer_params": params, "max_tokens": models.NEW_TOKENS}
        reply = _chat(consumer, asked, name, **leg, **salt)
        said = [each["logprob"] for each in reply["choices"][0]["logprobs"]["content"]]
        assert said == pytest.approx(model.cases[asked], abs=2e-3)
        return (consumer.tokens_received - before) / reply["usage"]["prompt_tokens"]

    assert model.cases[0] != pytest.approx(model.cases[1], abs=2e-3)
    assert share_received(0, 0) > 0.9
    assert share_received(1, 1) > 0.9
    # The decoder cannot tell another picture from a front end's dummy.
    with pytest.raises(requests.HTTPError, match="500") as refusal:
        share_received(0, 1)
    assert "media" in refusal.value.response.text
    assert consumer.counter("nixl_failures", cause="missing_input") == 1
    pairs.assert_released(producer)
