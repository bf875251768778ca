"""Sends requests through a pair of engines on two hosts while things break.

A fault begins while KV is on the wire. Its window lasts until the fault is undone and
the pair serves again. Each request is judged by whether it met a window.
"""

import contextlib
import itertools
import random
import threading
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import psutil
import requests

from tests.testbed import models, pairs
from tests.testbed.engines import Engine, wait_until
from tests.testbed.hosts import Host

FAULTS = [
    (kind, side)
    for kind in ("freeze", "partition", "kill")
    for side in ("producer", "consumer")
]
CLIENTS = 6
TIMEOUT, LEASE, FAULT_SECONDS = 5, 12, 8
# How long a client waits before it counts a request as unanswered.
PATIENCE = 30
# Megabits: slow enough that transfers queue up for a fault to hit, and otherwise.
_SLOW, _FAST = 8, 2000
# More bytes than anything but KV puts on the wire in a tenth of a second.
_IN_FLIGHT = 30_000
# A long answer outgrows its blocks, and so the decoder's small pool.
_SHORT, _LONG = 4, 40
_HABITS = {"plain": 80, "long": 10, "abort": 5, "retry": 5}


@dataclass
class Report:
    """What happened.

    Attributes:
        outcomes: The count of each outcome, `calm` or `in a window`.
        hits: For each fault, the bytes of KV that were on their way when it struck.
        problems: What went against the rule, apart from the outcomes.
    """

    outcomes: Counter = field(default_factory=Counter)
    hits: dict = field(default_factory=dict)
    problems: list = field(default_factory=list)
    requests: int = 0
    preemptions: int = 0

    @property
    def violations(self):
        bad = {
            (outcome, when): count
            for (outcome, when), count in self.outcomes.items()
            if "wrong" in outcome
            or "unanswered" in outcome
            or (outcome in ("error", "recomputed") and when == "calm")
        }
        return [
            f"{n} {outcome}, {when}" for (outcome, when), n in bad.items()
        ] + self.problems

    def __str__(self):
        lines = [f"{self.requests} requests, {self.preemptions} preemptions"]
        lines += [
            f"{n:5} {what}, {when}" for (what, when), n in sorted(self.outcomes.items())
        ]
        lines += [
            f"{n:8} bytes in flight at {', '.join(f)}" for f, n in self.hits.items()
        ]
        return "\n".join(lines + self.problems)


class Chaos:
    """One run. The seed decides the order of faults and what each request does."""

    def __init__(self, logs, mode, layouts=("1x2:2,4", "1x2:4,2"), tree=None, seed=0):
        self._logs, self._mode, self._layouts, self._tree = logs, mode, layouts, tree
        self._seed, self._numbers = seed, itertools.count()
        self._model = models.generated("llama")
        self._cases = models.longer_cases(self._model, _LONG)[:-1]
        self._windows, self._records, self._given_up, self._busy = [], [], [], set()
        self._stop, self._running = threading.Event(), threading.Event()
        self._report = Report()

    def run(self, count, faults=FAULTS):
        faults = random.Random(self._seed).sample(faults, len(faults))
        with contextlib.ExitStack() as stack:
            self._start(stack)
            pool = stack.enter_context(ThreadPoolExecutor(CLIENTS))
            stack.callback(self._running.set)
            stack.callback(self._stop.set)
            self._running.set()
            clients = [pool.submit(self._client) for _ in range(CLIENTS)]
            for fault in [*faults, None]:
                if not self._calm(count // (len(faults) + 1) + 1):
                    break
                if fault:
                    self._hit(fault)
            self._settle("at the end")
            self._count_preemptions("consumer")
            self._stop.set()
            self._running.set()
            for client in clients:
                client.result()
        for outcome, start, end in self._records:
            met = any(start <= last and first <= end for first, last in self._windows)
            self._report.outcomes[outcome, "in a window" if met else "calm"] += 1
        return self._report

    def _start(self, stack):
        self._hosts, self._engines = {}, {}
        extra = {"kv_transfer_timeout": TIMEOUT, "kv_lease_duration": LEASE}
        sides = zip(("producer", "consumer"), self._layouts, (48, 14))
        for side, layout, blocks in sides:
            self._hosts[side] = host = stack.enter_context(Host(side))
            engine = Engine(
                self._model,
                layout,
                self._logs,
                role=f"kv_{side}",
                mode=self._mode,
                tree=self._tree,
                host=host,
                connector={"kv_connector_extra_config": extra},
                args=[
                    f"--num-gpu-blocks-override={blocks}",
                    "--max-model-len=320",
                    "--enable-prompt-tokens-details",
                ],
            )
            self._engines[side] = stack.enter_context(engine)
        self._producer, self._consumer = (e.wait() for e in self._engines.values())

    # Requests

    def _client(self):
        while self._running.wait() and not self._stop.is_set():
            number, start = next(self._numbers), time.monotonic()
            self._busy.add(number)
            try:
                outcomes = self._request(random.Random(f"{self._seed} {number}"))
            finally:
                self._busy.discard(number)
            self._records += [(each, start, time.monotonic()) for each in outcomes]
            self._report.requests += 1
            if "error" in outcomes:
                time.sleep(0.5)

    def _request(self, rng, habit=None):
        """Both legs, and perhaps an abort or a retry. Returns the outcomes."""
        case, name = rng.choice(self._cases), uuid.uuid4().hex
        habit = habit or rng.choices(*zip(*_HABITS.items()))[0]
        leg = {"do_remote_decode": True, "transfer_id": name}
        prefilled = _ask(self._producer, case.prompt, leg, 1, name, PATIENCE)
        if isinstance(prefilled, str):
            return [prefilled]
        # With this, the consumer would report the producer's cache hits as its own.
        prefilled["kv_transfer_params"].pop("remote_prefill_cached_tokens")
        prefilled["kv_transfer_params"]["transfer_id"] = name

        def decode(count, patience=PATIENCE):
            params, start = prefilled["kv_transfer_params"], time.monotonic()
            reply = _ask(self._consumer, case.prompt, params, count, name, patience)
            if isinstance(reply, str):
                self._given_up.append((start, time.monotonic(), reply))
                return reply
            right = case._replace(
                tokens=case.tokens[:count], logprobs=case.logprobs[:count]
            )
            if not pairs.is_right(reply, right):
                return "wrong"
            # The consumer has no prefix cache, so these tokens' KV was transferred.
            loaded = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
            return "right" if loaded >= len(case.prompt) - 1 else "recomputed"

        if habit == "abort":
            decode(_LONG, patience=rng.uniform(0.005, 0.1))
            return ["aborted"]
        first = decode(_LONG if habit == "long" else _SHORT)
        if habit != "retry":
            return [first]
        time.sleep(rng.uniform(0.2, 2))
        return [first, f"{decode(_SHORT)} on retry"]

    # Faults

    def _calm(self, count):
        """Let some requests pass. Returns False if the pair has stopped serving."""
        goal, start = self._report.requests + count, time.monotonic()
        while self._report.requests < goal:
            served = [end for what, _, end in self._records[-50:] if what == "right"]
            if time.monotonic() > max([start, *served]) + PATIENCE + 5:
                self._report.problems.append("the pair stopped serving")
                return False
            time.sleep(0.1)
        return True

    def _hit(self, fault):
        """Strike again if a transfer ended just in time."""
        for _ in range(4):
            self._report.hits[fault] = self._strike(*fault)
            if self._report.hits[fault] > _IN_FLIGHT:
                return
        self._report.problems.append(f"no transfer was hit: {', '.join(fault)}")

    def _strike(self, kind, side):
        """Returns how many bytes of KV crossed the wire just after the fault."""
        engine, host = self._engines[side], self._hosts[side]
        root = psutil.Process(engine.process.pid)
        workers = [each for each in root.children(True) if "Worker" in each.name()]
        worker = random.Random(len(self._windows)).choice(workers)
        self._count_preemptions(side if kind == "kill" else None)
        wire = self._hosts["producer"]
        opened, busy = time.monotonic(), 0
        wire.throttle(_SLOW)
        while busy < 5 and time.monotonic() < opened + PATIENCE:
            before = wire.bytes_sent
            time.sleep(0.1)
            busy = busy + 1 if wire.bytes_sent - before > _IN_FLIGHT else 0

        start = time.monotonic()
        if kind == "partition":
            host.connect(False)
        else:
            # A kill would empty the socket buffers before they can be measured.
            for each in workers if kind == "kill" else [worker]:
                each.suspend()
        sent = wire.bytes_sent
        time.sleep(0.1)
        in_flight = wire.bytes_sent - sent

        if kind == "kill":
            engine.stop()
            wire.throttle(_FAST)
            engine.start()
            engine.wait()
            if not any(began < start < ended for began, ended, _ in self._given_up):
                in_flight = 0
        else:
            wire.throttle(_FAST)
            time.sleep(FAULT_SECONDS)
            ended = (e for _, e, how in self._given_up if how == "error")
            if (
                (kind, side) != ("freeze", "consumer")
                and max(ended, default=0) < start + TIMEOUT / 2
                and in_flight > _IN_FLIGHT
            ):
                self._report.problems.append(
                    f"no deadline ended a load: {kind}, {side}"
                )
            host.connect()
            worker.resume()
        self._settle(f"after {kind}, {side}")
        self._windows.append((opened, time.monotonic()))
        self._running.set()
        return in_flight

    def _settle(self, when):
        """Hold the clients back until the pair serves and has all its blocks."""
        self._running.clear()
        wait_until(lambda: not self._busy, "the clients", 4 * PATIENCE)
        for side, engine in self._engines.items():
            if not engine.is_healthy():
                self._report.problems.append(f"the {side} died {when}")
                engine.stop()
                engine.start()
                engine.wait()
        rng = random.Random(when)
        for what, holds in [
            ("blocks leaked", self._pools_are_whole),
            (
                "no service",
                lambda: all(self._request(rng, "plain") == ["right"] for _ in range(3)),
            ),
            ("blocks leaked", self._pools_are_whole),
        ]:
            try:
                wait_until(holds, what, PATIENCE)
            except AssertionError:
                self._report.problems.append(f"{what} {when}")
                break

    def _pools_are_whole(self):
        return not any(e.metric("kv_cache_usage_perc") for e in self._engines.values())

    def _count_preemptions(self, side):
        if side == "consumer":
            self._report.preemptions += int(
                self._consumer.metric("num_preemptions_total")
            )


def _ask(engine, prompt, params, count, name, patience):
    try:
        return engine.complete(prompt, params, count, name, patience)
    except requests.ReadTimeout:
        return "unanswered"
    except requests.RequestException:
        return "error"
