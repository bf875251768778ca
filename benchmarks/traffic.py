"""Multi-turn traffic, replayed on vLLM's own KV cache manager to age its pool."""

import itertools
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

from vllm.sampling_params import SamplingParams
from vllm.v1.request import Request

# The first prompt of a conversation, each later question, and each answer.
_OPENING, _QUESTION, _ANSWER = (64, 4096), (16, 512), (16, 512)
_SYSTEM_PROMPTS, _SYSTEM_TOKENS = 8, 256
MAX_TOKENS = 8192
_GOES_ON = 0.75
_CONVERSATIONS = 64
_PREFILL_BATCH = 2048
# A prefill engine holds a few requests until they are read. A decoder runs many.
_RUNNING = {"prefill": 4, "decode": 32}
_ids = itertools.count()


class Turn(NamedTuple):
    """A request. Its prompt continues the earlier turns of its conversation."""

    conversation: int
    prompt_tokens: int
    answer_tokens: int


def trace(count: int) -> Iterator[Turn]:
    """Turns of conversations that go on side by side, each for four on average."""
    rng, numbers = random.Random(0), itertools.count()
    histories: list[Turn | None] = [None] * _CONVERSATIONS
    for _ in range(count):
        last = histories[place := rng.randrange(_CONVERSATIONS)]
        conversation, tokens = next(numbers), _SYSTEM_TOKENS + rng.randint(*_OPENING)
        if last and rng.random() < _GOES_ON:
            more = last.prompt_tokens + last.answer_tokens + rng.randint(*_QUESTION)
            if more + _ANSWER[1] <= MAX_TOKENS:
                conversation, tokens = last.conversation, more
        histories[place] = turn = Turn(conversation, tokens, rng.randint(*_ANSWER))
        yield turn


def _request(turn: Turn, block_size: int, role: str) -> Any:
    """Its blocks' hashes come from their place, which spares hashing tokens."""

    def hashes(request: Any) -> list[bytes]:
        system = -1 - turn.conversation % _SYSTEM_PROMPTS
        return [
            b"%d %d"
            % (system if i * block_size < _SYSTEM_TOKENS else turn.conversation, i)
            for i in range(len(request.block_hashes), request.num_tokens // block_size)
        ]

    leg = "do_remote_decode" if role == "prefill" else "do_remote_prefill"
    sampling = SamplingParams(
        max_tokens=turn.answer_tokens, extra_args={"kv_transfer_params": {leg: True}}
    )
    prompt = [1] * turn.prompt_tokens
    return Request(f"aging-{next(_ids)}", prompt, sampling, None, block_hasher=hashes)


class Replay:
    """Takes and frees blocks as the scheduler of a prefill or a decode engine does."""

    def __init__(self, manager: Any, block_size: int, role: str) -> None:
        self._manager, self._block_size, self._role = manager, block_size, role
        self._running: list[Any] = []
        self._rng = random.Random(0)
        self._asked = self._hit = 0

    def run(self, turns: Iterator[Turn]) -> float:
        """Returns the share of prompt tokens that the prefix cache had."""
        for turn in turns:
            while len(self._running) >= _RUNNING[self._role]:
                self._advance()
            request = _request(turn, self._block_size, self._role)
            while not self._admit(request):
                self._advance()
        while self._running:
            self._advance()
        return self._hit / self._asked

    def _admit(self, request: Any) -> bool:
        manager, size = self._manager, self._block_size
        # No request is preempted, so keep room for the answers.
        room = request.num_tokens + _ANSWER[1] * (len(self._running) + 1)
        if self._running and manager.block_pool.get_num_free_blocks() * size < room:
            return False
        blocks, cached, *_ = manager.get_computed_blocks(request)
        self._asked, self._hit = self._asked + request.num_tokens, self._hit + cached
        batch = _PREFILL_BATCH if self._role == "prefill" else request.num_tokens
        first = min(batch, request.num_tokens - cached)
        assert manager.allocate_slots(request, first, cached, blocks) is not None
        request.num_computed_tokens = cached + first
        while rest := request.num_tokens - request.num_computed_tokens:
            self._compute(request, min(rest, batch))
        self._running.append(request)
        return True

    def _compute(self, request: Any, count: int) -> None:
        assert self._manager.allocate_slots(request, count) is not None
        request.num_computed_tokens += count

    def _advance(self) -> None:
        """One prefill is read, or each answer grows by a block."""
        if self._role == "prefill":
            done = [self._rng.choice(self._running)]
        else:
            for request in self._running:
                request.append_output_token_ids([1] * self._block_size)
                self._compute(request, self._block_size)
            done = [r for r in self._running if r.num_output_tokens >= r.max_tokens]
        for request in done:
            self._running.remove(request)
            self._manager.free(request)
