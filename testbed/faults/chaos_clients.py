"""What the clients of a chaos run send, and how each answer is judged."""

import contextlib
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import requests

from testbed import models
from testbed.judges import pairs

# How long a client waits before it counts a request as unanswered. A decode leg whose
# prefill was lost holds its blocks for a whole timeout, and the decoder's pool may fit
# only one. So a request may queue for a timeout for each prompt of each other client.
PATIENCE = 90
# A long answer outgrows its blocks, and so the decoder's small pool.
_SHORT, _LONG = 4, 40
# In percent. Each is a method of `Client`.
HABITS = {
    "plain": 46,
    "long": 10,
    "abort": 5,
    "retry": 5,
    "again": 5,
    "changed": 6,
    "repeated_id": 5,
    "samples": 5,
    "list": 5,
    "dropped": 4,
    "mixed_up": 4,
}
# Those of a push alone. They break into a prefill whose KV is being streamed.
MID_STREAM = {"preempted": 4, "left": 4, "prefill_retried": 4}
# What a router may leave out of a prefill's reply.
_OPTIONAL = (
    "remote_blocks_expiry_time",
    "remote_checksum",
    "remote_input_proof",
    "remote_num_tokens",
    "remote_proof",
    "remote_registration_generation",
)


def cases_for(model):
    return models.longer_cases(model, _LONG)[:-1]


class Client:
    """One request of some habit, which returns the outcome of each answer in it.

    Its cache salt is its own. So KV must be transferred, unless an earlier part of
    the same habit has left it in the prefix cache.

    Args:
        engines: The producer and the consumer.
        address: A push producer's, if legs may be sent at once.
        cases: From `cases_for`.
        rng: Decides all that it does.
        given_up: A list that gets the start, end and outcome of each failed leg.
    """

    def __init__(self, engines, address, cases, rng, given_up):
        self._producer, self._consumer = engines
        self._address, self._rng, self._given_up = address, rng, given_up
        # Several at a time must fit in the pools.
        self._case, self._few = rng.choice(cases), rng.sample(cases[:-1], 2)
        self._longest = cases[-1]
        self._name = self._salt = uuid.uuid4().hex
        self.at_once = bool(address) and rng.random() < 0.5
        self.retries_on = self._consumer

    def plain(self):
        return [self._both([self._case], must_load=True)]

    def long(self):
        return [self._both([self._case], count=_LONG, must_load=True)]

    def abort(self):
        params = self._prefill([self._case.prompt])
        if isinstance(params, str):
            return [params]
        patience = self._rng.uniform(0.005, 0.1)
        self._decode([self._case], params, _LONG, patience=patience)
        return ["aborted"]

    def retry(self):
        params = self._prefill([self._case.prompt])
        if isinstance(params, str):
            return [params]
        first = self._decode([self._case], params, must_load=True)
        time.sleep(self._rng.uniform(0.2, 2))
        self._salt, self._consumer = uuid.uuid4().hex, self.retries_on
        return [first, f"{self._decode([self._case], params)} on retry"]

    def again(self):
        return self.plain() + self._later([self._case])

    def changed(self):
        """The prefill has another prompt, which may start alike."""
        prompt, rng = self._case.prompt, self._rng
        length = rng.choice([len(prompt), rng.randint(2, 250)])
        other = prompt[: rng.randrange(min(length, len(prompt)) - 1)]
        other += models.random_prompt(length - len(other), rng.random())
        return [self._both([self._case], [other]), *self._later([self._case])]

    def repeated_id(self):
        """Two clients have one name."""
        self.at_once = bool(self._address)
        with ThreadPoolExecutor(2) as pool:
            outcomes = list(pool.map(lambda case: self._both([case]), self._few))
        return outcomes + self._later(self._few)

    def samples(self):
        cases = self._few[:1]
        return [self._both(cases, n=self._rng.randint(2, 3)), *self._later(cases)]

    def list(self):
        return [self._both(self._few), *self._later(self._few)]

    def dropped(self):
        """The router drops some fields, and may have changed the prompt."""
        cases, rng = self._few[:1], self._rng
        other = models.random_prompt(len(cases[0].prompt), rng.random())
        params = self._prefill([rng.choice([cases[0].prompt, other])])
        if isinstance(params, str):
            return [params]
        params |= dict.fromkeys([*rng.sample(_OPTIONAL, 2), "remote_checksum"])
        return [self._decode(cases, params), *self._later(cases)]

    def mixed_up(self):
        """The router gives one request another's blocks."""
        mine, theirs = (self._prefill([case.prompt]) for case in self._few)
        if isinstance(mine, str) or isinstance(theirs, str):
            return [each for each in (mine, theirs) if isinstance(each, str)]
        mine |= {
            "remote_block_ids": theirs["remote_block_ids"],
            "remote_checksum": None,
        }
        legs = zip(self._few, (mine, theirs))
        return [self._decode([c], params) for c, params in legs] + self._later(
            self._few
        )

    def preempted(self):
        """An operator's reset preempts all the producer's running prefills."""

        def reset():
            time.sleep(self._rng.uniform(0.01, 0.1))
            url = f"{self._producer.url}/reset_prefix_cache?reset_running_requests=true"
            # It fails if finished prefills hold blocks, but has preempted by then.
            with contextlib.suppress(requests.RequestException):
                requests.post(url, timeout=PATIENCE)

        self.at_once, self._case = True, self._longest
        with ThreadPoolExecutor(1) as pool:
            pool.submit(reset)
            return self.again()

    def left(self):
        """The decode leg is aborted while the prefill runs."""
        self.at_once = True
        self._both([self._longest], patience=self._rng.uniform(0.02, 0.15))
        return ["aborted", *self._later([self._longest])]

    def prefill_retried(self):
        """The router gives up on the prefill leg, and sends it again."""
        cases, patience = [self._longest], self._rng.uniform(0.02, 0.15)
        with ThreadPoolExecutor(1) as pool:
            params = self._address | {"transfer_id": self._name}
            outcome = pool.submit(self._decode, cases, params)
            if isinstance(self._prefill([cases[0].prompt], patience=patience), str):
                self._prefill([cases[0].prompt])
        return [outcome.result(), *self._later(cases)]

    def _later(self, cases):
        """Blameless requests for the same prefixes, which the caches may now hold."""
        self._name = uuid.uuid4().hex
        return [f"{self._both(cases)} later"]

    def _both(self, cases, prompts=None, n=1, **how):
        prompts = prompts or [case.prompt for case in cases]
        if not self.at_once:
            params = self._prefill(prompts, n)
            failed = isinstance(params, str)
            return params if failed else self._decode(cases, params, n=n, **how)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(self._prefill, prompts, n)
            params = self._address | {"transfer_id": self._name}
            return self._decode(cases, params, n=n, **how)

    def _prefill(self, prompts, n=1, patience=PATIENCE):
        leg = {"do_remote_decode": True, "transfer_id": self._name}
        reply = self._ask(self._producer, prompts, leg, 1, patience, n)
        if isinstance(reply, str):
            return reply
        params = reply["kv_transfer_params"] | {"transfer_id": self._name}
        # With this, a stock consumer would report the producer's cache hits as its own.
        del params["remote_prefill_cached_tokens"]
        return params

    def _decode(
        self, cases, params, count=_SHORT, n=1, must_load=False, patience=PATIENCE
    ):
        prompts, start = [case.prompt for case in cases], time.monotonic()
        reply = self._ask(self._consumer, prompts, params, count, patience, n)
        if isinstance(reply, str):
            self._given_up.append((start, time.monotonic(), reply))
            return reply
        right = [
            case._replace(tokens=case.tokens[:count], logprobs=case.logprobs[:count])
            for case in cases
            for _ in range(n)
        ]
        if not pairs.are_right(reply, right):
            return "wrong"
        # Stock has no such count, and reports what it has loaded as cached.
        cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        counts = reply["kv_transfer_params"] or {}
        loaded = counts.get("external_cached_tokens", cached)
        return "recomputed" if must_load and loaded < len(prompts[0]) - 1 else "right"

    def _ask(self, engine, prompts, params, count, patience, n):
        more = {"n": n, "cache_salt": self._salt}
        more["vllm_xargs"] = {"report_kv_received": 1}
        try:
            return engine.complete(prompts, params, count, self._name, patience, **more)
        except requests.ReadTimeout:
            return "unanswered"
        except requests.RequestException:
            return "error"
