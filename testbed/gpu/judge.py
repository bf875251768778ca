"""Measures how far an engine's answers are from what transformers computes.

In 16 bits an engine may rightly choose another token than transformers, where two are
nearly tied. So transformers is made to follow the engine's tokens, and says how likely
each was.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from testbed import models, mtp

Ask = Callable[[list[int]], dict]
_BLOCK = 16
# Loading and seeding in transformers are global.
_loading = threading.Lock()


class Judge:
    def __init__(self, kind: str, dtype: str, lengths: Sequence[int]) -> None:
        with _loading:
            self.model = mtp.generated() if kind == "mtp" else models.generated(kind)
            self._truth = models.reference(self.model)
        for weights in self._truth.parameters():
            weights.data = weights.data.to(getattr(torch, dtype)).float()
        self.prompts = [models.random_prompt(length, length) for length in lengths]
        self._logprobs = functools.cache(self._compute)

    def _compute(self, tokens: tuple[int, ...]) -> torch.Tensor:
        with torch.inference_mode():
            logits = self._truth(torch.tensor([tokens]), use_cache=False).logits
        return logits[0, -models.NEW_TOKENS :].log_softmax(-1)

    def error(self, prompt: list[int], reply: dict) -> float:
        """The most that a logprob is off, or that a token trails the likeliest."""
        (choice,) = reply["choices"]
        tokens, said = choice["token_ids"], choice["logprobs"]["token_logprobs"]
        assert len(tokens) == models.NEW_TOKENS, f"the answer was cut short: {choice}"
        truth = self._logprobs((*prompt, *tokens[:-1]))
        chosen = truth[range(len(tokens)), tokens]
        gaps = torch.stack([chosen - torch.tensor(said), truth.amax(-1) - chosen])
        return gaps.abs().max().item()

    def worst(self, ask: Ask) -> float:
        """Ask all at once, then one at a time; each way hides some faults."""
        with ThreadPoolExecutor(len(self.prompts)) as pool:
            replies = [*pool.map(ask, self.prompts)]
        replies += map(ask, self.prompts)
        errors = [*map(self.error, self.prompts * 2, replies)]
        return torch.tensor(errors).max().item()  # Unlike `max`, this keeps a NaN.

    def error_of_a_wrong_block(self, ask: Ask) -> float:
        """The control: an answer from other tokens in one block of five."""
        prompt = models.random_prompt(5 * _BLOCK, 0)
        other = prompt.copy()
        other[3 * _BLOCK : 4 * _BLOCK] = models.random_prompt(_BLOCK, 1)
        return self.error(prompt, ask(other))
