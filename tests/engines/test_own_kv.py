"""Full engines use no KV that belongs to another prompt, request or engine."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
import tokenizers
import transformers

from testbed import models
from testbed.engines.servers import wait_until
from testbed.judges import pairs

pytestmark = pytest.mark.slow
CACHING = ["--enable-prefix-caching"]
PREFILL = {"do_remote_decode": True}
# The names of a tool's arguments, in the order given, and then the messages.
TEMPLATE = (
    "{% for tool in tools or [] %}"
    "{% for name in tool.function.parameters.properties %}{{ name }} {% endfor %}"
    "{% endfor %}{% for message in messages %}{{ message.content }}{% endfor %}"
)


def words(tokens):
    return [f"t{token}" for token in tokens]


@pytest.fixture(scope="module")
def chat_args(tmp_path_factory):
    """The flags for a tokenizer in which the token 7 is written `t7`."""
    folder, ids = tmp_path_factory.mktemp("tokenizer"), range(models.VOCABULARY)
    model = tokenizers.models.WordLevel(dict(zip(words(ids), ids)), unk_token="t0")
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template=TEMPLATE
    ).save_pretrained(folder)
    return ["--no-skip-tokenizer-init", f"--tokenizer={folder}"]


@pytest.fixture(scope="module", params=["pull", "push"])
def mode(request):
    return request.param


@pytest.fixture(scope="module")
def engines(launch_shared, mode, chat_args):
    """A producer with stages, and a decoder with two data-parallel engines."""
    args = [*CACHING, *chat_args]
    producer = launch_shared("1x2", role="kv_producer", mode=mode, args=args)
    consumer = launch_shared("1x1", mode=mode, args=[*args, "-dp=2"])
    with producer, consumer:
        yield producer.wait(), consumer.wait()


@pytest.fixture
def cases(engines):
    return engines[0].model.cases


def fresh():
    """A prefix cache of its own."""
    return {"cache_salt": uuid.uuid4().hex}


def unlike(case):
    return models.random_prompt(len(case.prompt), seed=uuid.uuid4().int)


def mismatches(engine):
    return engine.counter("nixl_failures", cause="input_mismatch")


def address(engines):
    params = pairs.prefill(engines[0], [5, 6])
    engines[1].complete([5, 6], params)
    return pairs.address(params)


def test_legs_with_different_prompts(engines, cases):
    producer, consumer = engines
    counted = mismatches(consumer)
    for case in cases:
        cache = fresh()
        reply = pairs.disaggregate(*engines, unlike(case), told=case.prompt, **cache)
        assert pairs.is_right(reply, case)
        for _ in range(2):
            assert pairs.is_right(consumer.complete(case.prompt, **cache), case)
    wait_until(lambda: mismatches(consumer) == counted + len(cases), "the count")
    pairs.assert_released(engines[0])


def chat(engine, params, count, path="", **body):
    body |= {"max_tokens": count, "temperature": 0, "ignore_eos": True}
    reply = requests.post(
        f"{engine.url}/v1/chat/completions{path}",
        data=json.dumps(body | {"kv_transfer_params": params}),
        headers={"Content-Type": "application/json"},
        timeout=60,
    )
    assert reply.ok, reply.text
    return reply.json()


def said(reply):
    return [choice["message"]["content"].split() for choice in reply["choices"]]


def message(tokens):
    return [{"role": "user", "content": " ".join(words(tokens))}]


def test_tools_whose_keys_come_in_two_orders(engines, cases):
    """As from a router that serializes each leg by itself."""
    case = cases[-3]
    names = words(case.prompt[:6])

    def ask(engine, params, count, order):
        schema = {"type": "object", "properties": dict.fromkeys(order, {})}
        tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
        more = {"tools": tools, "tool_choice": "none"} | fresh()
        return chat(engine, params, count, messages=message(case.prompt[6:]), **more)

    for order, transferred in [(names, len(case.prompt) - 1), (names[::-1], 0)]:
        params = ask(engines[0], PREFILL, 1, order)["kv_transfer_params"]
        with pairs.receiving(engines[1], transferred):
            reply = ask(engines[1], params, models.NEW_TOKENS, names)
        assert said(reply) == [words(case.tokens)]
    pairs.assert_released(engines[0])


def test_a_list_of_prompts(engines, cases, mode):
    chosen = [cases[-2], cases[3], cases[-3]]
    prompts = [case.prompt for case in chosen]
    for _ in range(6):
        with pairs.receiving(engines[1], sum(len(each) - 1 for each in prompts)):
            reply = pairs.disaggregate(*engines, prompts, **fresh())
        assert pairs.are_right(reply, chosen), "wrong answers to a list"
    if mode == "push":
        reply = pairs.at_once(*engines, address(engines), prompts, **fresh())
        assert pairs.are_right(reply, chosen)
    pairs.assert_released(engines[0])


def test_a_list_that_the_decoder_rejects_is_freed(engines, cases):
    prompts = [case.prompt for case in cases[1:4]]
    with pytest.raises(requests.HTTPError, match="400"):
        pairs.disaggregate(*engines, prompts, max_tokens=5000)
    pairs.assert_released(engines[0])


def test_a_batch_of_chats(engines, cases):
    chosen = [cases[-3], cases[3]]
    body = {"path": "/batch", "messages": [message(case.prompt) for case in chosen]}
    leg = PREFILL | {"transfer_id": uuid.uuid4().hex}
    params = chat(engines[0], leg, 1, **body)["kv_transfer_params"]
    with pairs.receiving(engines[1], sum(len(case.prompt) - 1 for case in chosen)):
        reply = chat(engines[1], params, models.NEW_TOKENS, **body, **fresh())
    assert said(reply) == [words(case.tokens) for case in chosen]
    pairs.assert_released(engines[0])


@pytest.mark.parametrize("n", [2, 5])
def test_samples(engines, cases, mode, n):
    case = cases[-2]
    for _ in range(6):
        with pairs.receiving(engines[1], len(case.prompt) - 33):
            reply = pairs.disaggregate(*engines, case.prompt, n=n, **fresh())
        assert pairs.are_right(reply, [case] * n)
    if mode == "push":
        reply = pairs.at_once(*engines, address(engines), case.prompt, n=n, **fresh())
        assert pairs.are_right(reply, [case] * n)
    pairs.assert_released(engines[0])


def test_clients_that_repeat_a_request_id(engines, cases, mode):
    where = address(engines)

    def ask(case, name):
        if mode == "push":
            return pairs.at_once(*engines, where, case.prompt, name=name, **fresh())
        params = pairs.prefill(engines[0], case.prompt, name)
        return engines[1].complete(case.prompt, params, request_id=name, **fresh())

    for _ in range(6):
        with ThreadPoolExecutor(4) as pool:
            replies = pool.map(ask, cases[1:5], [uuid.uuid4().hex] * 4)
            assert all(map(pairs.is_right, replies, cases[1:5]))
    if mode == "push":
        case = cases[-2]
        reply = pairs.at_once(*engines, where, unlike(case), case.prompt, **fresh())
        assert pairs.is_right(reply, case)
    pairs.assert_released(engines[0])


def test_a_history_that_changes_between_turns(launch):
    turns = {"kv_connector_extra_config": {"bidirectional_kv_xfer": True}}
    starting = [launch("1x2", args=CACHING, connector=turns) for _ in range(2)]
    producer, consumer = (engine.wait() for engine in starting)
    reference = transformers.AutoModelForCausalLM.from_pretrained(producer.model.path)
    first = producer.model.cases[-3]
    for dropped in (0, 30):
        cache = fresh()
        reply = pairs.disaggregate(producer, consumer, first.prompt, 100, **cache)
        history = first.prompt + reply["choices"][0]["token_ids"][dropped:]
        case = models.greedy(reference.eval(), history + models.random_prompt(50, 1))
        with pairs.receiving(producer, 0 if dropped else 90):
            leg = producer.complete(
                case.prompt, reply["kv_transfer_params"], 1, **cache
            )
        for engine, params in [
            (consumer, leg["kv_transfer_params"]),
            (consumer, None),
            (producer, None),
        ]:
            assert pairs.is_right(engine.complete(case.prompt, params, **cache), case)
        assert mismatches(producer) == bool(dropped)
