"""Talks to one vLLM server, or to a router."""

import random
from typing import Any

from stagewise.errors import StagewiseError
from stagewise.verify.answers import LISTED, Answer
from stagewise.verify.endpoint import Endpoint, Refused

NEW_TOKENS = 8
# Taken for a router that does not say.
_ROUTER_LENGTH = 512
# The second is the Rust front end's.
_PATCH_SET_LABELS = {
    "vllm:patch_set_info": "digest",
    "vllm:cache_config_info": "patch_set",
}


class Server(Endpoint):
    """One that has vLLM's API."""

    def __init__(
        self,
        role: str,
        url: str,
        key: str | None,
        deadline: float,
        model: str | None = None,
    ) -> None:
        """`model` is one of those that it serves, by default the first."""
        super().__init__(role, url, key, deadline)
        self.completions, self._is_router = 0, role == "router"
        self._listed = LISTED
        try:
            cards = {str(c["id"]): c for c in self._json("GET", "/v1/models")["data"]}
            self.model = model or [*cards][0]
            if self.model not in cards:
                raise StagewiseError(
                    "no-such-model",
                    f"{self.name} does not serve {model}. Give --model one of: "
                    f"{', '.join(cards)[:400]}.",
                )
            length = cards[self.model].get("max_model_len")
            self.max_length = int(
                (length or _ROUTER_LENGTH) if self._is_router else length
            )
        except (LookupError, TypeError, ValueError):
            raise self._not_vllm("its list of models") from None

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
        unset = {f"remote_{k}": None for k in remote}
        reply = self._complete(prompt, name, 1, kv_transfer_params=ask | unset)
        params = reply.get("kv_transfer_params") if isinstance(reply, dict) else None
        if not (params and isinstance(params, dict)):
            raise Refused(
                "no-connector",
                f"{self.name} offers no KV. Start it with a NIXL connector. If it is a "
                "router, name it with --router.",
            )
        return both | params

    def answer(
        self, prompt: list[int], name: str, params: Any = None, length: int = NEW_TOKENS
    ) -> Answer:
        """A greedy answer. With `params`, it is the decode leg."""
        more = {"vllm_xargs": {"report_kv_received": 1}} if self._is_router else {}
        reply = self._complete(prompt, name, length, kv_transfer_params=params, **more)
        try:
            return Answer.of(reply, self._listed)
        except (LookupError, TypeError, ValueError):
            raise self._not_vllm("its completion") from None

    def write(
        self, tokens: list[int], length: int, name: str
    ) -> tuple[list[int], Answer]:
        """A random text of these tokens, and the answer that is all but its first."""
        # The penalty keeps one token from taking over. Logprobs are taken before it.
        how = {"temperature": 2, "frequency_penalty": 0.2, "allowed_token_ids": tokens}
        reply = self._complete(
            tokens[:1], name, length, seed=random.getrandbits(31), **how
        )
        try:
            answer = Answer.of(reply, self._listed)
            text = [self.token_id(answer.tokens[i]) for i in range(length)]
        except (LookupError, TypeError, ValueError):
            raise self._not_vllm("its completion") from None
        return tokens[:1] + text, answer

    def token_id(self, token: str) -> int:
        """Of a token in one of its answers."""
        try:
            return int(token.removeprefix("token_id:"))
        except ValueError:
            raise self._not_vllm("its completion") from None

    def spans(self) -> dict[str, int]:
        """The tokens in its `block`, and in any `step`, `window` and so on."""
        found = {}
        for sample in self._samples():
            if sample.name == "vllm:kv_span_tokens" and 0 < sample.value < 1e9:
                found[sample.labels.get("span", "")] = int(sample.value)
            elif sample.name == "vllm:cache_config_info":
                size = sample.labels.get("block_size", "")
                found["block"] = int(size) if size.isdecimal() else 0
                # Where they are with the Rust front end.
                for label, value in sample.labels.items():
                    if label.startswith("kv_span_") and value.isdecimal():
                        found[label.removeprefix("kv_span_")] = int(value)
        return found

    def patch_set(self) -> str | None:
        """The digest of its patches, if it publishes one."""
        digests = {
            sample.labels.get(_PATCH_SET_LABELS[sample.name], "")
            for sample in self._samples()
            if sample.name in _PATCH_SET_LABELS
        }
        return " and ".join(sorted(digests - {""})) or None

    def _complete(self, prompt: list[int], name: str, length: int, **more: Any) -> Any:
        body = {
            "model": self.model,
            "prompt": prompt,
            "max_tokens": length,
            "temperature": 0,
            "repetition_penalty": 1,
            "ignore_eos": True,
            "logprobs": self._listed,
            "return_tokens_as_token_ids": True,
            # No prefix cache may stand in for a transfer, or keep a decoy's KV.
            "cache_salt": name,
        } | more
        reply = self._send(body, name)
        self.completions += 1
        return reply

    def _send(self, body: dict[str, Any], name: str) -> Any:
        headers = {"X-Request-Id": name}
        return self._json("POST", "/v1/completions", json=body, headers=headers)

    def _json(self, method: str, path: str, **options: Any) -> Any:
        try:
            return self._call(method, path, **options).json()
        except ValueError:
            raise self._not_vllm(f"its reply to {path}") from None

    def _not_vllm(self, what: str) -> StagewiseError:
        cure = "Name the engine itself, or a router with --router."
        if self._is_router:
            cure = "It must pass on all fields of vLLM's completions API."
        cause = f"{self.name} does not look like vLLM, by {what}."
        return StagewiseError("not-vllm", f"{cause} {cure}")
