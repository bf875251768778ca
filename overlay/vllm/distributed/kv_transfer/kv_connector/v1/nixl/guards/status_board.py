# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A table in a worker's host memory that says what it is doing with each request.

Peers read it with NIXL, as they read KV, so an answer takes one round trip and
needs nothing from the worker's Python threads or from a connection in reverse.

It is a hash table of 64-bit entries: 56 bits of a key's hash, and a state. A key
that finds its bucket full is left out, which no reader takes for good news.
"""

import hashlib
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, MutableSet, Sequence
from typing import Any, NamedTuple

import numpy as np

# The states. Those from WAITING up mean "waiting", and count the engine's steps.
UNKNOWN, HELD, SENT, FAILED, OTHER_INPUT, WAITING = range(6)
# EXPIRED says that the prefill's lease ended before its consumer asked. From NO_ROOM
# up, the prefill waits for blocks that other finished prefills hold. GAVE_WAY answers
# a consumer that has cancelled for that reason.
EXPIRED, GAVE_WAY, NO_ROOM = 252, 253, 254
# A producer with this capability checks a registration's `proof`, and counts only up
# to LACKS_MEDIA. That says that the prefill had media which the decode request lacks.
PROOF_CAPABILITY = "push_model_proof"
LACKS_MEDIA = 251
# One with this counts only up to NO_PREFILL. ABSENT says that no prefill has arrived
# for a request, and NO_PREFILL answers a consumer that has cancelled for that reason.
ABSENT_CAPABILITY = "push_absent"
NO_PREFILL, ABSENT = 249, 250
# How a push can end. OTHER_INPUT says that its prefill had another prompt.
ENDS = (SENT, FAILED, OTHER_INPUT, EXPIRED, GAVE_WAY, LACKS_MEDIA, NO_PREFILL)

# Peers rely on these two.
_BUCKETS, _SLOTS = 16384, 16
_BUCKET_BYTES = _SLOTS * 8
_MAX_ENDED = 16384
_KEYS_PER_READ = 256


def prefill_key(request_id: str) -> str:
    return f"prefill {request_id}"


def _locate(key: str) -> tuple[int, int]:
    """A key's bucket, and its entry less the state."""
    digest = hashlib.blake2b(key.encode(errors="surrogatepass"), digest_size=16)
    tag, bucket = divmod(int.from_bytes(digest.digest(), "little"), 1 << 64)
    return bucket % _BUCKETS, tag & ~0xFF


def _register(agent: Any, backends: Sequence[str], table: np.ndarray) -> np.ndarray:
    descs = agent.get_reg_descs([(table.ctypes.data, table.nbytes, 0, "")], "DRAM")
    agent.register_memory(descs, backends=backends)
    return table


class StatusBoard:
    """This worker's board. Thread-safe.

    Attributes:
        address: Where peers can read it. None until it is attached.

    """

    def __init__(self) -> None:
        self._table = np.zeros((_BUCKETS, _SLOTS), dtype=np.uint64)
        self.address: int | None = None
        self._places: dict[str, tuple[int, int]] = {}
        self._ended: dict[str, None] = {}
        self._lock = threading.RLock()

    def attach(self, agent: Any, backends: Sequence[str]) -> None:
        """Let an agent's peers read it. A checkpoint restore brings a new agent."""
        self.address = _register(agent, backends, self._table).ctypes.data

    def post(self, key: str, state: int) -> None:
        """Set a key's state. The `ENDS` are final, and in time are dropped."""
        bucket, tag = _locate(key)
        with self._lock:
            if key in self._ended:
                return
            if key not in self._places:
                row = self._table[bucket].tolist()
                if 0 not in row:
                    return
                self._places[key] = bucket, row.index(0)
            self._table[self._places[key]] = tag | state
            if state in ENDS:
                self._ended[key] = None
                if len(self._ended) > _MAX_ENDED:
                    self.remove(next(iter(self._ended)))

    def remove(self, key: str) -> None:
        with self._lock:
            self._ended.pop(key, None)
            if place := self._places.pop(key, None):
                self._table[place] = 0


class HeldRequests(MutableSet[str]):
    """The requests whose blocks a worker holds, mirrored on its board.

    A request that has left never returns. So one that is on the board after a
    peer's read was held throughout that read. It wraps a set, so that every way of
    taking a request out goes through `discard`.
    """

    def __init__(self, board: StatusBoard) -> None:
        self._ids: set[str] = set()
        self._board = board
        self._readers: dict[str, Counter[str]] = defaultdict(Counter)

    @classmethod
    def _from_iterable(cls, values: Iterable[Any]) -> set[Any]:
        """The result of an operator such as `-` has no board."""
        return set(values)

    def __contains__(self, value: object) -> bool:
        return value in self._ids

    def __iter__(self) -> Iterator[str]:
        # A copy, as another thread may be changing it.
        return iter(list(self._ids))

    def __len__(self) -> int:
        return len(self._ids)

    def add(self, value: str) -> None:
        self._ids.add(value)
        self._board.post(prefill_key(value), HELD)

    def discard(self, value: str) -> None:
        self._board.remove(prefill_key(value))
        self._readers.pop(value, None)
        self._ids.discard(value)

    def remove(self, value: str) -> None:
        self.discard(value)

    def disown(self) -> None:
        """Stop vouching for all, because their KV is about to be discarded."""
        for request_id in self:
            self._board.remove(prefill_key(request_id))

    def count_release(self, request_id: str, reader: str) -> int:
        """How many workers of one decode request have now released a prefill."""
        self._readers[request_id][reader] += 1
        return self._readers[request_id][reader]


class Answer(NamedTuple):
    """A peer's state for a question. None if the peer could not be read."""

    peer: str
    asker: str
    state: int | None


class _Read(NamedTuple):
    handle: Any
    buffer: np.ndarray
    questions: list[tuple[str, str]]


class BoardReader:
    """Reads peers' boards without blocking, all questions to a peer in one transfer.

    Attributes:
        addresses: Where each board is, by the name of its NIXL agent.

    """

    def __init__(self) -> None:
        self._agent: Any = None
        self._backends: Sequence[str] = ()
        self.addresses: dict[str, int] = {}
        self._questions: dict[str, dict[tuple[str, str], None]] = defaultdict(dict)
        self._reads: dict[str, _Read] = {}
        self._spare: list[np.ndarray] = []
        # Buffers that a read may still write to. They are never reused or freed.
        self._retired: list[np.ndarray] = []

    def attach(self, agent: Any, backends: Sequence[str]) -> None:
        """Read through this agent from now on, and drop what an earlier one began."""
        self._retired += self._spare
        self._retired += (read.buffer for read in self._reads.values())
        self._spare, self._reads = [], {}
        self._questions.clear()
        self._agent, self._backends = agent, backends

    def add_peer(self, peer: str, address: int | None) -> bool:
        """Note where an agent's board is. Returns whether we can read it."""
        if address and self._agent is not None:
            self.addresses[peer] = address
        return peer in self.addresses

    def ask(self, peer: str, key: str, asker: str) -> None:
        """Have `poll` answer from a read that starts after this call."""
        self._questions[peer][key, asker] = None

    def is_reading(self, peer: str) -> bool:
        """Whether a read of its board has started, and has not ended."""
        return peer in self._reads

    def poll(self) -> list[Answer]:
        answers = []
        for peer in self._questions.keys() - self._reads.keys():
            answers += self._start(peer)
        for peer in list(self._reads):
            answers += self._finish(peer)
        return answers

    def _start(self, peer: str) -> list[Answer]:
        waiting = list(self._questions.pop(peer))
        questions = waiting[:_KEYS_PER_READ]
        for question in waiting[_KEYS_PER_READ:]:
            self._questions[peer][question] = None
        agent, handle, buffer = self._agent, None, None
        try:
            board = self.addresses[peer]
            if not self._spare:
                table = np.zeros((_KEYS_PER_READ, _SLOTS), dtype=np.uint64)
                self._spare.append(_register(agent, self._backends, table))
            buffer = self._spare.pop()
            rows = (buffer[i].ctypes.data for i in range(len(questions)))
            buckets = (board + _locate(k)[0] * _BUCKET_BYTES for k, _ in questions)
            local, remote = (
                agent.get_xfer_descs([(a, _BUCKET_BYTES, 0) for a in side], "DRAM")
                for side in (rows, buckets)
            )
            handle = agent.initialize_xfer("READ", local, remote, peer)
            agent.transfer(handle)
        except Exception:
            self._release(handle)
            if buffer is not None:
                self._spare.append(buffer)
            return [Answer(peer, asker, None) for _, asker in questions]
        self._reads[peer] = _Read(handle, buffer, questions)
        return []

    def _finish(self, peer: str) -> list[Answer]:
        handle, buffer, questions = self._reads[peer]
        try:
            status = self._agent.check_xfer_state(handle)
        except Exception:
            status = "ERR"
        if status == "PROC":
            return []
        del self._reads[peer]
        is_released = self._release(handle)
        if status != "DONE":
            # NIXL also fails a read whose peer we have removed, yet does not stop it.
            is_over = is_released and peer in self.addresses
            (self._spare if is_over else self._retired).append(buffer)
            return [Answer(peer, asker, None) for _, asker in questions]
        answers = []
        for row, (key, asker) in zip(buffer, questions):
            tag = _locate(key)[1]
            states = (entry & 0xFF for entry in row.tolist() if entry & ~0xFF == tag)
            answers.append(Answer(peer, asker, next(states, UNKNOWN)))
        self._spare.append(buffer)
        return answers

    def _release(self, handle: Any) -> bool:
        try:
            if handle is not None:
                self._agent.release_xfer_handle(handle)
        except Exception:
            return False
        return True
