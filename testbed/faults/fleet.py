"""Two producers and two decoders behind vllm-router, of which one at a time is sick.

A tap in front of each engine notes which requests reach it. A request that never
reaches the sick engine must be right, and must not take longer than the timeout.
"""

import contextlib
import copy
import functools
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

from testbed import models
from testbed.engines import proxy
from testbed.engines.hosts import Host
from testbed.engines.servers import Engine, wait_until
from testbed.faults.chaos import chunks
from testbed.judges import pairs

FAULTS = list(
    itertools.product(["freeze", "partition", "delete"], ["producer", "consumer"])
)
CLIENTS = 6
# In the ratio of the defaults.
TIMEOUT, LEASE, FAULT_SECONDS = 12, 8, 18
_SIDES = {"producer": (["1x2:2,4", "1x1"], 56), "consumer": (["1x2:4,2", "1x1"], 28)}
_LONGEST_PROMPT = 320
# Megabits: slow enough that transfers queue up for a fault to hit, and otherwise.
_SLOW, _FAST = 8, 2000
# The router takes a minute or two to trust an engine again.
_PATIENCE = 180


@dataclass
class _Request:
    case: models.Case
    is_in_fault: bool
    engines: set = field(default_factory=set)
    has_met_fault: bool = False
    # Set once its client need not wait for it.
    released: threading.Event = field(default_factory=threading.Event)
    outcome: str | None = None
    seconds: float = 0.0


@dataclass
class Report:
    """What happened.

    Attributes:
        outcomes: The count of each outcome, by where the request was.
        slowest: The seconds that the slowest request took, by the same.
        quarantines: For each fault, the most blocks in a healthy engine's quarantine.
        early_writes: How many the producers posted, since each last started.
        problems: What went against the rule, apart from the outcomes.
    """

    outcomes: Counter = field(default_factory=Counter)
    slowest: Counter = field(default_factory=Counter)
    quarantines: Counter = field(default_factory=Counter)
    problems: list = field(default_factory=list)
    early_writes: int = 0

    @property
    def violations(self):
        found = [
            f"{count} {outcome}, {where}"
            for (outcome, where), count in self.outcomes.items()
            if outcome != "right" and (outcome, where) != ("error", "at the fault")
        ]
        found += [
            f"one took {seconds:.1f} s, {where}"
            for where, seconds in self.slowest.items()
            if seconds > TIMEOUT and where != "at the fault"
        ]
        return found + self.problems

    def __str__(self):
        lines = [f"{n:5} {', '.join(key)}" for key, n in sorted(self.outcomes.items())]
        lines += [f"{s:5.1f} s at most, {key}" for key, s in self.slowest.items()]
        lines += [f"{n:5.0f} in quarantine, {k}" for k, n in self.quarantines.items()]
        lines += [f"{self.early_writes:5} early writes"]
        return "\n".join(lines + self.problems)


class Fleet:
    """One run. The seed decides the order of faults, and each request's prompt."""

    def __init__(self, logs, mode, seed=0):
        self._logs, self._mode, self._rng = logs, mode, random.Random(seed)
        self._model = models.generated("llama")
        self._cases = self._model.cases[:-1]
        self._requests, self._sick, self._report = {}, None, Report()
        self._stop, self._running = threading.Event(), threading.Event()
        self._tokens_received = 0

    def run(self, count, faults=FAULTS):
        with contextlib.ExitStack() as stack:
            self._start(stack)
            self._pool = stack.enter_context(ThreadPoolExecutor(512))
            stack.callback(self._running.set)
            stack.callback(self._stop.set)
            self._running.set()
            for _ in range(CLIENTS):
                self._pool.submit(self._client)
            for fault in [*self._rng.sample(faults, len(faults)), None]:
                self._calm(count // (len(faults) + 1) + 1)
                if fault:
                    self._strike(*fault)
            self._settle(self._hosts, "at the end")
            for engine in self._sides["consumer"]:
                self._count_received(engine)
            for engine in self._sides["producer"]:
                self._report.early_writes += int(engine.counter("nixl_early_writes"))
        return self._judge()

    def _start(self, stack):
        self._hosts, self._sides, urls = {}, {}, {}
        extra = {"kv_transfer_timeout": TIMEOUT, "kv_lease_duration": LEASE}
        for side, (layouts, blocks) in _SIDES.items():
            for number, layout in enumerate(layouts):
                host = stack.enter_context(Host(f"{side}{number}"))
                engine = Engine(
                    self._model,
                    layout,
                    self._logs,
                    role=f"kv_{side}",
                    mode=self._mode,
                    host=host,
                    connector={"engine_id": side, "kv_connector_extra_config": extra},
                    args=[
                        f"--num-gpu-blocks-override={blocks}",
                        f"--max-model-len={_LONGEST_PROMPT}",
                        "--enable-prefix-caching",
                        *chunks(self._mode, side),
                    ],
                )
                self._hosts[stack.enter_context(engine)] = host
                self._sides.setdefault(side, []).append(engine)
                tap = proxy.meddler(engine, functools.partial(self._note, engine))
                urls.setdefault(side, []).append(stack.enter_context(tap))
        for engine in self._hosts:
            engine.wait()
        self._front = copy.copy(engine)
        # With round robin, each producer would only ever meet one decoder.
        router = proxy.router(*urls.values(), self._logs, policy="random")
        self._front.url = stack.enter_context(router)

    # Requests

    def _client(self):
        """It does not wait for a request that has met the fault, or all soon would."""
        while self._running.wait() and not self._stop.is_set():
            request = _Request(self._rng.choice(self._cases), self._sick is not None)
            self._requests[salt := uuid.uuid4().hex] = request
            self._pool.submit(self._send, request, salt)
            request.released.wait()
            if request.has_met_fault or request.outcome != "right":
                time.sleep(1)

    def _send(self, request, salt):
        start, outcome = time.monotonic(), "malformed"
        try:
            more = {"timeout": _PATIENCE, "cache_salt": salt}
            reply = self._front.complete(request.case.prompt, **more)
            outcome = "right" if pairs.is_right(reply, request.case) else "wrong"
        except requests.ReadTimeout:
            outcome = "unanswered"
        except requests.RequestException:
            outcome = "error"
        finally:
            request.seconds, request.outcome = time.monotonic() - start, outcome
            request.released.set()

    def _note(self, engine, body):
        request = self._requests[body["cache_salt"]]
        request.engines.add(engine)
        self._check_for_fault(request)

    def _check_for_fault(self, request):
        if self._sick in request.engines:
            request.has_met_fault = True
            request.released.set()

    def _unfinished(self):
        return [each for each in list(self._requests.values()) if not each.outcome]

    def _calm(self, count):
        """Let so many requests pass, and the router use every engine again."""
        first = len(self._requests)

        def is_over():
            recent = list(self._requests.values())[first:]
            right = [each.engines for each in recent if each.outcome == "right"]
            return len(recent) >= count and set().union(*right) == {*self._hosts}

        wait_until(is_over, "all engines to serve", _PATIENCE + count)

    # Faults

    def _strike(self, kind, side):
        """The engine with stages falls sick while KV is on the wire."""
        engine, when = self._sides[side][0], f"{kind}, {side}"
        host, healthy = self._hosts[engine], self._hosts.keys() - {engine}
        children = psutil.Process(engine.process.pid).children(recursive=True)
        workers = [each for each in children if "Worker" in each.name()]
        wire = self._hosts[self._sides["producer"][0]]
        wire.throttle(_SLOW)
        time.sleep(2)
        self._sick = engine
        for request in self._unfinished():
            request.is_in_fault = True
            self._check_for_fault(request)
        with contextlib.ExitStack() as cure:
            if kind == "partition":
                host.connect(False)
                cure.callback(host.connect)
            else:
                for worker in workers:
                    worker.suspend()
            wire.throttle(_FAST)
            if kind == "freeze":
                cure.callback(lambda: [worker.resume() for worker in workers])
            elif kind == "delete":
                if side == "consumer":
                    self._count_received(engine)
                engine.stop()
                time.sleep(1)
                cure.callback(lambda: engine.start() or engine.wait())
                cure.enter_context(host.deleted())
            self._watch(healthy, when)
            if kind == "delete":
                self._settle(healthy, f"while it was gone, after {when}")
        self._settle(self._hosts, f"after {when}")
        self._sick = None
        self._running.set()

    def _watch(self, engines, when):
        end, most = time.monotonic() + FAULT_SECONDS, self._report.quarantines
        while time.monotonic() < end:
            time.sleep(1)
            for engine in engines:
                most[when] = max(most[when], engine.metric("nixl_quarantined_blocks"))

    def _settle(self, engines, when):
        """Hold the clients back until these engines have all their blocks."""
        self._running.clear()

        def are_whole():
            return not any(each.metric("kv_cache_usage_perc") for each in engines)

        wait_until(lambda: not self._unfinished(), "the requests", _PATIENCE + 5)
        try:
            wait_until(are_whole, "the blocks")
        except AssertionError:
            self._report.problems.append(f"blocks leaked {when}")

    def _count_received(self, engine):
        gave_way = engine.counter("nixl_failures", cause="producer_full")
        self._tokens_received += engine.tokens_received + gave_way * _LONGEST_PROMPT

    def _judge(self):
        report, expected = self._report, 0
        for request in self._requests.values():
            where = "beside the fault" if request.is_in_fault else "calm"
            where = "at the fault" if request.has_met_fault else where
            report.outcomes[request.outcome, where] += 1
            report.slowest[where] = max(report.slowest[where], request.seconds)
            if request.outcome == "right" and not request.has_met_fault:
                expected += len(request.case.prompt) - 1
        if self._tokens_received < expected:
            report.problems.append("a decoder computed prompts itself")
        return report
