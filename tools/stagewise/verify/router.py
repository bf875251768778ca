"""Talks to a front end, which may take less than vLLM's whole API."""

from typing import Any

from stagewise.errors import StagewiseError
from stagewise.verify.answers import FEWER
from stagewise.verify.endpoint import Refused
from stagewise.verify.prompts import new_name
from stagewise.verify.server import Server

# The fields that a proof can do without, if a front end refuses them by name.
_OPTIONAL = "vllm_xargs", "allowed_token_ids", "cache_salt"
# After a space, each is one token in most vocabularies.
_WORDS = "the of and to in or for that with any"


class Router(Server):
    """It learns from each refusal what to leave out."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._left_out = {"kv_transfer_params"}
        # Each token's text, if the front end takes no token ids.
        self._texts: dict[int, str] = {}

    def usable(self, tokens: list[int]) -> list[int]:
        """These tokens if a prompt can be made of them, or else others that will do."""
        try:
            self.answer(tokens, new_name(), length=1)
            return tokens
        except Refused as error:
            is_for_ids = error.code == "bad-request" and not self._serves(tokens)
            if not (is_for_ids and self._serves(_WORDS)):
                raise
        for word in _WORDS.split():
            text: Any = f" {word}" * 3
            reply = self._complete(text, new_name(), 1, return_token_ids=True)
            try:
                if len(last := {*reply["choices"][0]["prompt_token_ids"][-3:]}) == 1:
                    self._texts[int(last.pop())] = f" {word}"
            except (LookupError, TypeError, ValueError):
                break
        if len(self._texts) < 2:
            raise self._takes_too_little("neither token ids nor return_token_ids")
        return [*self._texts][:3]

    def serves_plain_requests(self) -> bool:
        """Whether it answers one that has none of the fields that a proof needs."""
        return self._serves(_WORDS) or self._serves([100, 101])

    def _serves(self, prompt: str | list[int]) -> bool:
        body = {"model": self.model, "prompt": prompt, "max_tokens": 1}
        try:
            super()._send(body, new_name())
        except StagewiseError:
            return False
        return True

    def _send(self, body: dict[str, Any], name: str) -> Any:
        sent = {key: value for key, value in body.items() if key not in self._left_out}
        sent["logprobs"] = self._listed
        if "cache_salt" in self._left_out:
            sent["nvext"] = {"cache_salt": name}  # Where Dynamo takes it.
        if self._texts and isinstance(body["prompt"], list):
            if not self._texts.keys() >= {*body["prompt"]}:
                raise self._takes_too_little("neither token ids nor allowed_token_ids")
            sent["prompt"] = "".join(self._texts[token] for token in body["prompt"])
        try:
            return super()._send(sent, name)
        except Refused as error:
            if error.code != "bad-request" or not self._ask_less(sent, str(error)):
                raise
        return self._send(body, name)

    def _ask_less(self, sent: dict[str, Any], refusal: str) -> bool:
        """Give up what a refusal names. Returns whether it names anything."""
        named = {field for field in _OPTIONAL if field in sent and field in refusal}
        self._left_out |= named
        if not named and "logprobs" in refusal.lower() and sent["logprobs"] > FEWER:
            self._listed = FEWER
            return True
        return bool(named)

    def _takes_too_little(self, what: str) -> Refused:
        cure = "Name the engines themselves, with --prefill and --decode."
        return Refused("bad-request", f"{self.name} takes {what}. {cure}")
