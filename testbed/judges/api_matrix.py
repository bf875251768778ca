"""Sends every kind of generating request through a router, beside a single engine.

A *cell* is one endpoint with one variant, streamed or not. Its *outcome* says how the
pair differed from the single engine, and whether the decoder received the KV.
"""

import base64
import contextlib
import http.client
import io
import json
import random
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import requests
import torch
import transformers

from testbed import models
from testbed.engines.servers import REQUEST_SECONDS, Engine, wait_until

ENGINE_ARGS = [
    "--no-skip-tokenizer-init",
    "--served-model-name=m",
    "--enable-prefix-caching",
    "--enable-prompt-tokens-details",
    "--enable-scale-out",
]
# No lease ends during a run, so only a decoder can free a prefill.
CONNECTOR = {"kv_connector_extra_config": {"kv_lease_duration": 3600}}

PATHS = {
    "completions": "/v1/completions",
    "chat": "/v1/chat/completions",
    "responses": "/v1/responses",
    "messages": "/v1/messages",
    "generate": "/inference/v1/generate",
    "batch": "/v1/chat/completions/batch",
}
_VARIANTS = {
    "plain": PATHS,
    "warm": PATHS,
    "n=2": ("completions", "chat", "generate"),
    "list": ("completions",),
    "list, n=2": ("completions",),
    "embeddings": ("completions",),
    "beam search": ("completions", "chat"),
    "prompt logprobs": ("completions", "chat", "generate"),
    "refused": PATHS,
    "refused list": ("completions",),
    "refused body": ("completions", "chat"),
    "client leaves": PATHS,
}
_UNSTREAMED = ("batch", "beam search", "prompt logprobs", "refused body")
_WORDS = ["the", "ferry", "leaves", "at", "nine", "with", "gulls", "ropes", "nets"]
_NEW_TOKENS, _MANY_TOKENS, _TOO_MANY_TOKENS = 16, 850, 5000
_TOLERANCE = 2e-3
# The fields of a reply that hold what the model said, and those that count cache hits.
_TEXTS = ("text", "content", "delta")
_NUMBERS = ("token_ids", "token_logprobs", "logprob")
_CACHED = ("cached_tokens", "cache_read_input_tokens")


class Cell(NamedTuple):
    endpoint: str
    variant: str
    is_streamed: bool

    def __str__(self) -> str:
        return f"{self.endpoint}, {self.variant}" + ", streamed" * self.is_streamed


class Outcome(NamedTuple):
    """`received` is None where the single engine gives no answer either."""

    faults: dict[str, str]
    received: bool | None


CELLS = [
    Cell(endpoint, variant, is_streamed)
    for variant, endpoints in _VARIANTS.items()
    for endpoint in endpoints
    for is_streamed in (False, True)
    if not (is_streamed and {endpoint, variant} & {*_UNSTREAMED})
]


class _Reply(NamedTuple):
    status: int
    # By choice.
    texts: dict[int, str]
    numbers: dict[int, list[float]]
    cached: int


def _leaves(
    value: Any, key: str = "", index: int = 0
) -> Iterator[tuple[int, str, Any]]:
    """Each plain value in a reply, with the index of its choice and its field."""
    if isinstance(value, dict):
        index = value.get("index", index) if key == "choices" else index
        for name in sorted(value.keys() - {"kv_transfer_params", "error"}):
            yield from _leaves(value[name], name, index)
    elif isinstance(value, list):
        for each in value:
            yield from _leaves(each, key, index)
    elif value is not None:
        yield index, key, value


def _read(reply: requests.Response) -> _Reply:
    read = _Reply(reply.status_code, {}, {}, 0)
    if not reply.ok:
        return read
    if "event-stream" in reply.headers["Content-Type"]:
        lines = (line.partition(b"data:")[2] for line in reply.content.split(b"\n"))
        parts = [json.loads(line) for line in lines if b"{" in line]
    else:
        parts = [reply.json()]
    if any(part.get("error") for part in parts):
        return read._replace(status=500)
    # A stream of responses says its text in pieces, and then whole.
    for index, key, value in _leaves([p for p in parts if "response" in p] or parts):
        if key in _TEXTS:
            read.texts[index] = read.texts.get(index, "") + value
        elif key in _NUMBERS:
            read.numbers.setdefault(index, []).append(value)
        elif key in _CACHED:
            read = read._replace(cached=value)
    assert any(read.texts.values()) or read.numbers, f"no answer in {parts}"
    return read


def _agree(ours: _Reply, theirs: _Reply) -> bool:
    def shape(reply: _Reply) -> Any:
        return reply.texts, {i: len(each) for i, each in reply.numbers.items()}

    return shape(ours) == shape(theirs) and all(
        abs(a - b) < _TOLERANCE
        for index in ours.numbers
        for a, b in zip(ours.numbers[index], theirs.numbers[index])
    )


def _becomes(condition: Callable[[], object], seconds: float) -> bool:
    with contextlib.suppress(AssertionError):
        wait_until(condition, "", seconds)
    return bool(condition())


class Matrix:
    """A pair behind the router at `url`, and a single engine of the same model."""

    def __init__(
        self, url: str, producer: Engine, decoder: Engine, single: Engine
    ) -> None:
        self._url, self._single = url, single
        self._producer, self._decoder = producer, decoder
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(single.model.path)
        self._embeddings = models.reference(single.model).get_input_embeddings()
        # The single engine serves several matrices, and must not have seen a prompt.
        self._random = random.Random(url)
        # The router sends a push's legs at once only after it has had one reply.
        self._post(url, Cell("completions", "plain", False), [self._text()])

    def run(self, cell: Cell) -> Outcome:
        is_list = "list" in cell.variant or cell.endpoint == "batch"
        texts = [self._text() for _ in range(3 if is_list else 1)]
        urls = self._single.url, self._url
        held, faults = self._held(), {}
        if cell.variant == "warm":
            for url in urls:
                self._post(url, cell, texts)
        # A count comes just after the reply.
        time.sleep(0.1)
        received, hits = self._decoder.tokens_received, self._hits()
        if cell.variant == "client leaves":
            is_answered = self._leave(cell, texts)
        else:
            single, pair = (self._post(url, cell, texts) for url in urls)
            is_answered = single.status == 200
            assert not (is_answered and "refused" in cell.variant)
            if pair.status != single.status:
                faults["answer"] = f"HTTP {pair.status}, not {single.status}"
            elif not _agree(pair, single):
                faults["answer"] = f"{pair}, not {single}"
            elif pair.cached != single.cached:
                faults["cached"] = f"{pair.cached} tokens, not {single.cached}"
        if not _becomes(lambda: self._held() <= held + 1e-6, 4):
            faults["pinned"] = "blocks are still held"
        if not is_answered:
            return Outcome(faults, None)

        def has_received() -> bool:
            least = sum(len(self._tokenizer.encode(text)) - 1 for text in texts)
            if cell.variant == "warm":
                # Only the last block is left to transfer.
                least = max(1, least - int(self._hits() - hits))
            return self._decoder.tokens_received - received >= least

        return Outcome(faults, _becomes(has_received, 1))

    def _held(self) -> float:
        engines = self._producer, self._decoder
        return sum(engine.metric("kv_cache_usage_perc") for engine in engines)

    def _hits(self) -> float:
        name = "prompt_tokens_by_source_total"
        return self._decoder.metric(name, source="local_cache_hit")

    def _text(self) -> str:
        """Over two blocks long. It ends within a block, as a chat does too."""
        while True:
            text = " ".join(self._random.choices(_WORDS, k=75))
            if 5 < len(self._tokenizer.encode(text)) % 32 < 20:
                return text

    def _post(self, url: str, cell: Cell, texts: list[str]) -> _Reply:
        body = self._body(cell, texts)
        try:
            path = url + PATHS[cell.endpoint]
            return _read(requests.post(path, json=body, timeout=REQUEST_SECONDS))
        except requests.Timeout:
            return _Reply(504, {}, {}, 0)

    def _leave(self, cell: Cell, texts: list[str]) -> bool:
        """Hang up once the decoder is generating. False if it never does."""
        generated = self._decoder.metric("generation_tokens_total")
        client = http.client.HTTPConnection(urlsplit(self._url).netloc)
        with contextlib.closing(client):
            body = json.dumps(self._body(cell, texts))
            headers = {"Content-Type": "application/json"}
            client.request("POST", PATHS[cell.endpoint], body, headers)
            return _becomes(
                lambda: (
                    self._decoder.metric("generation_tokens_total")
                    > generated + 3 * len(texts)
                    or self._decoder.metric("num_requests_running") >= len(texts)
                ),
                5,
            )

    def _body(self, cell: Cell, texts: list[str]) -> dict[str, Any]:
        endpoint, variant = cell.endpoint, cell.variant
        # The router asks the prefill engine for one token, so only a decoder refuses.
        count = _TOO_MANY_TOKENS if "refused" in variant else _NEW_TOKENS
        count = _MANY_TOKENS if variant == "client leaves" else count
        sampling: dict[str, Any] = {"temperature": 0}
        if "n=2" in variant:
            sampling = {"n": 2, "temperature": 1, "top_k": 1}
        elif variant == "beam search":
            sampling, count = {"n": 2, "use_beam_search": True, "temperature": 0}, 3
        elif variant == "prompt logprobs":
            sampling["prompt_logprobs"] = 0
        chats = [[{"role": "user", "content": text}] for text in texts]
        body: dict[str, Any] = {"model": "m", "stream": cell.is_streamed}
        has_usage = cell.is_streamed and endpoint in ("completions", "chat", "generate")
        # Without a stream this is invalid, and the router drops it from the prefill.
        if has_usage or variant == "refused body":
            body["stream_options"] = {"include_usage": True}
        if endpoint == "generate":
            tokens = self._tokenizer.encode(texts[0])
            sampling |= {"max_tokens": count, "logprobs": 0}
            if variant == "refused":
                # The Rust front end would lower `max_tokens` to what fits.
                sampling |= {"max_tokens": 2, "min_tokens": 3}
            return body | {"token_ids": tokens, "sampling_params": sampling}
        if endpoint == "responses":
            return body | sampling | {"input": texts[0], "max_output_tokens": count}
        body |= sampling | {"max_tokens": count}
        if endpoint == "batch":
            return body | {"messages": chats}
        if endpoint != "completions":
            return body | {"messages": chats[0]} | self._logprobs(cell, True)
        if variant == "embeddings":
            tokens = torch.tensor(self._tokenizer.encode(texts[0]))
            torch.save(self._embeddings(tokens).detach(), file := io.BytesIO())
            # The router insists on this field.
            body["prompt"] = []
            body["prompt_embeds"] = base64.b64encode(file.getvalue()).decode()
        else:
            body["prompt"] = texts if len(texts) > 1 else texts[0]
        return body | self._logprobs(cell, 0)

    @staticmethod
    def _logprobs(cell: Cell, value: int) -> dict[str, int]:
        # The router garbles a completion's logprobs if it has the prompt's too.
        has_none = cell.endpoint == "messages" or cell.variant in _UNSTREAMED
        return {} if has_none else {"logprobs": value}
