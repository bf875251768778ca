"""Sends requests through a pair of engines on two hosts while things break.

A fault begins while KV is on the wire. Its window lasts until the fault is undone and
the pair serves again. Each request is judged by whether it met a window.
"""

import contextlib
import functools
import itertools
import random
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import psutil

from testbed import models
from testbed.engines.connections import break_busiest_connection
from testbed.engines.hosts import Host
from testbed.engines.servers import Engine, wait_until
from testbed.faults.chaos_clients import HABITS, MID_STREAM, PATIENCE, Client, cases_for
from testbed.judges import pairs

FAULTS = [
    (kind, side)
    for kind in ("freeze", "partition", "kill", "break", "weights")
    for side in ("producer", "consumer")
]
CLIENTS = 6
TIMEOUT, LEASE, FAULT_SECONDS = 5, 12, 8
# Megabits: slow enough that transfers queue up for a fault to hit, and otherwise.
_SLOW, _FAST = 8, 2000
# More bytes than anything but KV puts on the wire in a tenth of a second.
_IN_FLIGHT = 30_000
# The share of requests that go to a replica, for each leg.
_TO_REPLICA = 0.2


def chunks(mode, side):
    """The arguments that give a push's prompts several chunks to stream."""
    return ["--max-num-batched-tokens=64"] * ((mode, side) == ("push", "producer"))


@dataclass
class Report:
    """What happened.

    Attributes:
        outcomes: The count of each outcome, `calm` or `in a window`.
        habits: The count of each kind of request, and of those sent to a replica.
        hits: For each fault, the bytes of KV that were on their way when it struck.
        problems: What went against the rule, apart from the outcomes.
        gave_way: How often a decoder computed a prompt because a producer was full.
        early_writes: How many the producers posted, since each last started.
        preempted_prefills: The same for their preemptions.
    """

    outcomes: Counter = field(default_factory=Counter)
    habits: Counter = field(default_factory=Counter)
    hits: dict = field(default_factory=dict)
    problems: list = field(default_factory=list)
    requests: int = 0
    preemptions: int = 0
    gave_way: int = 0
    early_writes: int = 0
    preempted_prefills: int = 0

    @property
    def violations(self):
        bad = {
            (outcome, when): count
            for (outcome, when), count in self.outcomes.items()
            if "wrong" in outcome
            or "unanswered" in outcome
            or (outcome in ("error", "error later") and when == "calm")
            or ((outcome, when) == ("recomputed", "calm") and count > self.gave_way)
        }
        return [
            f"{n} {outcome}, {when}" for (outcome, when), n in bad.items()
        ] + self.problems

    def __str__(self):
        lines = [f"{self.requests} requests, {self.preemptions} preemptions"]
        lines += [f"{self.gave_way} gave way to a full producer"] * bool(self.gave_way)
        lines += [f"{self.early_writes} early writes"]
        lines += [f"{self.preempted_prefills} preempted prefills"]
        lines += [", ".join(f"{n} {habit}" for habit, n in self.habits.items())]
        lines += [
            f"{n:5} {what}, {when}" for (what, when), n in sorted(self.outcomes.items())
        ]
        lines += [
            f"{n:8} bytes in flight at {', '.join(f)}" for f, n in self.hits.items()
        ]
        return "\n".join(lines + self.problems)


class Chaos:
    """One run. The seed decides the order of faults and what each request does."""

    def __init__(
        self,
        logs,
        mode,
        layouts=("1x2:2,4", "1x2:4,2"),
        tree=None,
        seed=0,
        runner="cpu",
        extra=None,
    ):
        self._logs, self._mode, self._layouts, self._tree = logs, mode, layouts, tree
        self._seed, self._numbers = seed, itertools.count()
        self._runner, self._extra = runner, extra or {}
        self._model = models.generated("llama")
        # By decoder, as each must answer with its own weights.
        self._cases = defaultdict(cases_for(self._model).copy)
        self._windows, self._records, self._given_up, self._busy = [], [], [], set()
        self._stop, self._running = threading.Event(), threading.Event()
        self._report = Report()
        self.habits = HABITS | (MID_STREAM if mode == "push" else {})

    def run(self, count, faults=FAULTS, replicas=False):
        """With `replicas`, each side has a second engine with the same id."""
        faults = random.Random(self._seed).sample(faults, len(faults))
        with contextlib.ExitStack() as stack:
            self._start(stack, replicas)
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
            for engine in self._sides["producer"]:
                self._report.early_writes += int(engine.counter("nixl_early_writes"))
                count = engine.counter("num_preemptions")
                self._report.preempted_prefills += int(count)
            self._stop.set()
            self._running.set()
            for client in clients:
                client.result()
        for outcome, start, end in self._records:
            met = any(start <= last and first <= end for first, last in self._windows)
            self._report.outcomes[outcome, "in a window" if met else "calm"] += 1
        return self._report

    def _start(self, stack, replicas):
        self._hosts, self._sides = {}, {}
        extra = {"kv_transfer_timeout": TIMEOUT, "kv_lease_duration": LEASE}
        extra |= self._extra
        sides = zip(("producer", "consumer"), self._layouts, (56, 14))
        for side, layout, blocks in sides:
            self._hosts[side] = host = stack.enter_context(Host(side))
            start = functools.partial(
                Engine,
                self._model,
                logs=self._logs,
                role=f"kv_{side}",
                mode=self._mode,
                tree=self._tree,
                runner=self._runner,
                host=host,
                env={"VLLM_SERVER_DEV_MODE": "1"},
                connector={"engine_id": side, "kv_connector_extra_config": extra},
                args=[
                    f"--num-gpu-blocks-override={blocks}",
                    "--max-model-len=320",
                    "--enable-prefix-caching",
                    "--enable-prompt-tokens-details",
                    *chunks(self._mode, side),
                ],
            )
            layouts = [layout, "1x1"][: 1 + replicas]
            self._sides[side] = [stack.enter_context(start(each)) for each in layouts]
        self._engines = {side: each[0] for side, each in self._sides.items()}
        self._all = [engine.wait() for each in self._sides.values() for engine in each]
        self._producer, self._consumer = self._engines.values()
        self._addresses = {}
        for producer in self._sides["producer"] * (self._mode == "push"):
            params = pairs.prefill(producer, [5, 6], with_id=True)
            self._consumer.complete([5, 6], params)
            self._addresses[producer] = pairs.address(params)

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
            if any(each in ("error", "error later") for each in outcomes):
                time.sleep(0.5)

    def _request(self, rng):
        """Returns the outcomes."""
        (habit,) = rng.choices(*zip(*self.habits.items()))
        route = [side[-(rng.random() < _TO_REPLICA)] for side in self._sides.values()]
        self._report.habits[habit] += 1
        if route != [self._producer, self._consumer]:
            self._report.habits["to a replica"] += 1
        return getattr(self._client_of(route, rng), habit)()

    def _client_of(self, route, rng):
        address = self._addresses.get(route[0])
        return Client(route, address, self._cases[route[1]], rng, self._given_up)

    def _all_routes_serve(self, rng):
        """Each has its own connections, and finds by itself that one has broken."""
        routes = itertools.product(*self._sides.values())
        ways = [False, False, bool(self._addresses)]
        for route, at_once in itertools.product(routes, ways):
            client = self._client_of(route, rng)
            client.at_once = at_once
            if client.plain() != ["right"]:
                return False
        return True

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
        if fault[0] == "weights":
            return self._change_weights(fault[1])
        for _ in range(4):
            self._report.hits[fault] = self._strike(*fault)
            if self._report.hits[fault] > _IN_FLIGHT:
                return
        self._report.problems.append(f"no transfer was hit: {', '.join(fault)}")

    def _change_weights(self, side):
        """One engine has other weights for a while. Nobody resets its prefix cache."""
        engine, opened = self._engines[side], time.monotonic()
        for model in models.fine_tuned(self._model), self._model:
            if side == "consumer":
                # An answer that spans the change would be of neither model.
                self._hold_clients()
                self._cases[engine] = cases_for(model)
            path = {"weights_path": str(model.path)}
            engine.develop("collective_rpc", method="reload_weights", kwargs=path)
            self._running.set()
            time.sleep(FAULT_SECONDS)
        if not self._consumer.counter("nixl_failures", cause="model_mismatch"):
            self._report.problems.append(f"no other model was met: weights, {side}")
        self._settle(f"after weights, {side}")
        self._windows.append((opened, time.monotonic()))
        self._running.set()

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
        elif kind == "break":
            (other,) = (each for each in self._hosts.values() if each is not host)
            break_busiest_connection(workers, other.ip)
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
                and kind != "break"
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
        self._hold_clients()
        for side, engine in self._engines.items():
            if not engine.is_healthy():
                self._report.problems.append(f"the {side} died {when}")
                engine.stop()
                engine.start()
                engine.wait()
        rng = random.Random(when)
        for what, holds in [
            ("blocks leaked", self._pools_are_whole),
            ("no service", lambda: self._all_routes_serve(rng)),
            ("blocks leaked", self._pools_are_whole),
        ]:
            try:
                wait_until(holds, what, PATIENCE)
            except AssertionError:
                self._report.problems.append(f"{what} {when}")
                break

    def _hold_clients(self):
        self._running.clear()
        wait_until(lambda: not self._busy, "the clients", 4 * PATIENCE)

    def _pools_are_whole(self):
        return not any(e.metric("kv_cache_usage_perc") for e in self._all)

    def _count_preemptions(self, side):
        if side == "consumer":
            self._report.preemptions += int(
                self._consumer.metric("num_preemptions_total")
            )
            for engine in self._sides[side]:
                count = engine.counter("nixl_failures", cause="producer_full")
                self._report.gave_way += int(count)
