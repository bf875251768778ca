"""Talks to one vLLM server."""

import time
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families

from stagewise.errors import StagewiseError
from stagewise.verify.answers import LISTED, Answer

NEW_TOKENS = 8
KEY_VARIABLE = "VLLM_API_KEY"


class Refused(StagewiseError):
    """A server answered with an error."""


class Server:
    """A vLLM server, all of whose replies must come before one deadline."""

    def __init__(self, role: str, url: str, key: str | None, deadline: float) -> None:
        self._deadline, self.completions = deadline, 0
        try:
            address = httpx.URL(url if "://" in url else f"http://{url}")
            if address.scheme not in ("http", "https") or not address.host:
                raise httpx.InvalidURL("it is not HTTP")
        except httpx.InvalidURL as error:
            raise StagewiseError(
                "bad-url", f"--{role} is no URL: {error}. Write it as http://host:8000."
            ) from None
        self.address = address.netloc.decode()
        self._name = f"the {role} engine at {self.address}"
        self._client = httpx.Client(
            base_url=address.copy_with(
                path=address.path.rstrip("/").removesuffix("/v1")
            ),
            headers={"Authorization": f"Bearer {key}"} if key else {},
        )
        try:
            card = self._json("GET", "/v1/models")["data"][0]
            self.model, self.max_length = str(card["id"]), int(card["max_model_len"])
        except (LookupError, TypeError, ValueError):
            raise self._not_vllm("its list of models") from None

    @property
    def seconds_left(self) -> float:
        """Until the deadline."""
        return self._deadline - time.monotonic()

    def tokenize(self, text: str) -> list[int] | None:
        """The text's tokens, or None if the server has no tokenizer."""
        try:
            reply = self._json("POST", "/tokenize", json={"prompt": text})
            return [int(token) for token in reply["tokens"]]
        except (Refused, LookupError, TypeError, ValueError):
            return None

    def prefill(self, prompt: list[int], name: str) -> dict[str, Any]:
        """Run the prefill leg, and return what a proxy passes to the decode leg."""
        remote = ("engine_id", "block_ids", "host", "port")
        # From 0.36.0 on, stock vLLM pushes nothing unless both legs have this.
        both = {"transfer_id": name}
        ask = both | {"do_remote_decode": True, "do_remote_prefill": False}
        reply = self._complete(
            prompt, name, 1, ask | {f"remote_{k}": None for k in remote}
        )
        params = reply.get("kv_transfer_params") if isinstance(reply, dict) else None
        if not (params and isinstance(params, dict)):
            raise Refused(
                "no-connector",
                f"{self._name} offers no KV. Start it with a NIXL connector.",
            )
        return both | params

    def answer(
        self, prompt: list[int], name: str, params: Any = None, length: int = NEW_TOKENS
    ) -> Answer:
        """A greedy answer. With `params`, it is the decode leg."""
        try:
            return Answer.of(self._complete(prompt, name, length, params))
        except (LookupError, TypeError, ValueError):
            raise self._not_vllm("its completion") from None

    def metrics(self) -> dict[str, float]:
        """Its metrics, each summed over its labels. Empty if it has none.

        One that has a `source` is also given for each, as `NAME SOURCE`.
        """
        totals: dict[str, float] = {}
        try:
            for family in text_string_to_metric_families(
                self._call("GET", "/metrics").text
            ):
                for sample in family.samples:
                    by_source = f"{sample.name} {sample.labels.get('source')}"
                    for name in (sample.name, by_source):
                        totals[name] = totals.get(name, 0) + sample.value
        except (Refused, ValueError):
            return {}
        return totals

    def _complete(self, prompt: list[int], name: str, length: int, params: Any) -> Any:
        body = {
            "model": self.model,
            "prompt": prompt,
            "max_tokens": length,
            "temperature": 0,
            "repetition_penalty": 1,
            "ignore_eos": True,
            "logprobs": LISTED,
            "return_tokens_as_token_ids": True,
            # No prefix cache may stand in for a transfer, or keep a decoy's KV.
            "cache_salt": name,
            "kv_transfer_params": params,
        }
        headers = {"X-Request-Id": name}
        reply = self._json("POST", "/v1/completions", json=body, headers=headers)
        self.completions += 1
        return reply

    def _json(self, method: str, path: str, **options: Any) -> Any:
        try:
            return self._call(method, path, **options).json()
        except ValueError:
            raise self._not_vllm(f"its reply to {path}") from None

    def _call(self, method: str, path: str, **options: Any) -> httpx.Response:
        left = max(self.seconds_left, 0.001)
        try:
            reply = self._client.request(method, path, timeout=left, **options)
        except httpx.TimeoutException:
            raise StagewiseError(
                "timeout",
                f"{self._name} did not answer {path} in time. See its log for a "
                "failed handshake. If it is only slow, raise --timeout.",
            ) from None
        except httpx.HTTPError as error:
            raise StagewiseError(
                "unreachable",
                f"cannot reach {self._name}: {error}. Check the URL and the engine.",
            ) from None
        if reply.status_code in (401, 403):
            raise Refused(
                "unauthorized",
                f"{self._name} wants an API key. Set {KEY_VARIABLE} to it.",
            )
        if not reply.is_success:
            said = " ".join(reply.text.split())[:400]
            raise Refused(
                "refused",
                f"{self._name} answered {path} with {reply.status_code}: {said}. "
                "See its log.",
            )
        return reply

    def _not_vllm(self, what: str) -> StagewiseError:
        return StagewiseError(
            "not-vllm",
            f"{self._name} does not look like vLLM, by {what}. Name the engine "
            "itself, not a router.",
        )
