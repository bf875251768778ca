"""Builds vLLM's custom all-reduce on real gloo ranks, with CUDA and NVML faked."""

import datetime
import json
import logging
import multiprocessing
import os
import traceback
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import torch
import torch.distributed as dist

from testbed.engines.servers import kill_tree, wait_until
from testbed.setup.cache import ON_0_10
from vllm.distributed import parallel_state
from vllm.distributed.device_communicators import all_reduce_utils
from vllm.distributed.device_communicators import custom_all_reduce as car
from vllm.platforms import current_platform
from vllm.third_party import pynvml as nvml

# Stands in for the script that copies CUDA memory between each pair of GPUs.
_PROBE = """
import json, os, pickle, subprocess, sys
sources, targets, result = pickle.loads(sys.stdin.buffer.read())
node, visible, broken, behaviour, log = json.loads(os.environ["FAKE_GPUS"])
pairs = [[node, visible[a], visible[b]] for a, b in zip(sources, targets)]
child = subprocess.Popen(["sleep", "600" if behaviour == "hangs" else "0"])
with open(log, "a") as file:
    print(json.dumps({"pairs": pairs, "child": child.pid}), file=file)
child.wait()
with open(result, "wb") as file:
    pickle.dump([pair not in broken for pair in pairs], file)
"""


@dataclass
class Cluster:
    """Ranks fill the nodes in order, and each `tp` of them form a group.

    Attributes:
        nodes: For each node, its GPUs in the order of `CUDA_VISIBLE_DEVICES`.
        broken: The links that fail, as (node, from GPU, to GPU).
        probe: None to trust the driver, else `works`, `hangs` or `real`.
        lost_node: A node whose probe never ends, and which is then shut down.
    """

    folder: Path
    nodes: list
    tp: int
    broken: list = field(default_factory=list)
    probe: str | None = None
    shared_cache: bool = False
    driver: str = "580.1"
    lost_node: int | None = None

    def start(self):
        """For each group, its live ranks' outcomes. Sets `warnings` and `probes`."""
        (self.folder / "probe.py").write_text(_PROBE)
        (self.folder / "store").unlink(missing_ok=True)
        log = self.folder / "probes.log"
        log.write_text("")
        context = multiprocessing.get_context("fork")
        results, size = context.Queue(), sum(map(len, self.nodes))
        ranks = [
            context.Process(target=self._rank, args=(r, results)) for r in range(size)
        ]
        try:
            for rank in ranks:
                rank.start()
            lost = [r for r, n in zip(ranks, self._node_of) if n == self.lost_node]
            if lost:
                begun = f'"pairs": [[{self.lost_node},'
                wait_until(lambda: begun in log.read_text(), "the probe to start")
            for rank in lost:
                kill_tree(rank.pid)
            _, outcomes, warnings = zip(
                *sorted(results.get(timeout=120) for _ in range(size - len(lost)))
            )
        finally:
            for rank in ranks:
                rank.kill()
                rank.join()
        self.warnings = "\n".join(warnings)
        self.probes = [json.loads(line) for line in log.read_text().splitlines()]
        groups = (outcomes[i : i + self.tp] for i in range(0, len(outcomes), self.tp))
        return ["/".join(sorted(set(group))) for group in groups]

    @property
    def _node_of(self):
        return [node for node, gpus in enumerate(self.nodes) for _ in gpus]

    def _rank(self, rank, results):
        node_of = self._node_of
        node, size = node_of[rank], len(node_of)
        ordinal, first = rank - node_of.index(node), rank - rank % self.tp
        store = f"file://{self.folder}/store"
        dist.init_process_group("gloo", store, rank=rank, world_size=size)
        patience = datetime.timedelta(seconds=30)
        group, _ = dist.new_subgroups(self.tp, timeout=patience)
        world = dist.new_group(timeout=patience)
        dist.barrier(world)
        parallel_state._WORLD = SimpleNamespace(
            local_rank=ordinal, barrier=lambda: dist.barrier(world)
        )
        self._fake_cuda(node, len(set(node_of[first : first + self.tp])) == 1)
        warnings = []
        handler = logging.Handler(logging.WARNING)
        handler.emit = lambda record: warnings.append(record.getMessage())
        logging.getLogger("vllm").handlers = [handler]
        try:
            outcome = "off" if car.CustomAllreduce(group, ordinal).disabled else "on"
        except Exception as error:
            calls = [frame.name for frame in traceback.extract_tb(error.__traceback__)]
            outcome = f"in {' > '.join(calls)}: {error!r}"
        if node != self.lost_node:
            results.put((rank, outcome, "\n".join(warnings)))
        multiprocessing.Event().wait()  # Leaving would break the others' groups.

    def _fake_cuda(self, node, on_one_node):
        gpus = [*self.nodes[node]]
        cache = self.folder / f"cache{'' if self.shared_cache else node}"
        probe = "hangs" if node == self.lost_node else self.probe
        facts = [node, gpus, self.broken, probe, f"{self.folder}/probes.log"]
        os.environ.update(
            CUDA_VISIBLE_DEVICES=",".join(map(str, gpus)),
            FAKE_GPUS=json.dumps(facts),
            VLLM_CACHE_ROOT=str(cache),
            VLLM_P2P_CHECK_TIMEOUT_SECONDS="3" if self.probe == "hangs" else "100",
            VLLM_SKIP_P2P_CHECK=str(int(not self.probe)),
        )
        platform = type(current_platform)
        platform.device_control_env_var = "CUDA_VISIBLE_DEVICES"
        platform.device_count = staticmethod(lambda: len(gpus))
        platform.is_cuda_alike = platform.is_fully_connected = Mock(return_value=True)
        torch.cuda.can_device_access_peer = lambda a, b: (
            (node, gpus[a], gpus[b]) not in self.broken
        )
        empty = torch.empty
        torch.empty = lambda *args, **options: empty(
            *args, **options | {"device": "cpu"}
        )
        car.custom_ar = True
        car.ops = Mock(
            meta_size=int, allocate_shared_buffer_and_handle=lambda _: (1, b"")
        )
        if ON_0_10:
            platform.get_device_capability = Mock()
            all_reduce_utils.cuda_device_count_stateless = platform.device_count
            car.in_the_same_node_as = lambda *_, **__: [on_one_node]
        else:
            kinds = car.SymmetricMemoryTopology
            car.get_symmetric_memory_topology = lambda _: (
                kinds.INTRA_NODE if on_one_node else kinds.UNSUPPORTED
            )
        nvml.nvmlInit = nvml.nvmlShutdown = Mock()
        nvml.nvmlSystemGetDriverVersion = lambda: self.driver
        nvml.nvmlDeviceGetHandleByIndex = int
        nvml.nvmlDeviceGetUUID = lambda gpu: f"GPU-{node}-{gpu}"
        if self.probe != "real":
            all_reduce_utils.__file__ = str(self.folder / "probe.py")
