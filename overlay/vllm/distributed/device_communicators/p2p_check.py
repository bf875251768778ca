# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Decides whether the GPUs of one process group can access each other's memory."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

import vllm.distributed.device_communicators.all_reduce_utils as all_reduce_utils
import vllm.envs as envs
from vllm.logger import init_logger
from vllm.platforms import current_platform

logger = init_logger(__name__)

_CACHE_FORMAT = 1


def vote_on_p2p(
    rank: int,
    physical_ids: Sequence[int],
    visible_ids: Sequence[int] | None = None,
) -> bool:
    """This rank's part of the verdict, which is yes only if all ranks say so.

    It involves no other process and never raises, so every rank reaches the vote.

    Args:
        rank: This rank within the group.
        physical_ids: The GPU of each rank, all on this machine.
        visible_ids: The GPUs that this process sees, in order. By default the
            platform is asked.

    """
    try:
        devices = _visible_ordinals(physical_ids, visible_ids)
        peers = (device for device in devices if device != devices[rank])
        if envs.VLLM_SKIP_P2P_CHECK:
            can_access = torch.cuda.can_device_access_peer
            return all(can_access(devices[rank], peer) for peer in peers)
        # The first rank tries all the group's pairs.
        return rank != 0 or _probe_once(physical_ids, devices)
    except Exception as e:
        logger.warning("The P2P check of GPUs %s failed: %s", list(physical_ids), e)
        return False


def _visible_ordinals(
    physical_ids: Sequence[int], visible_ids: Sequence[int] | None
) -> list[int]:
    visible = visible_ids or [
        current_platform.visible_device_id_to_physical_device_id(ordinal)
        for ordinal in range(current_platform.device_count())
    ]
    if not set(physical_ids) <= set(visible):
        raise RuntimeError(f"this process sees only GPUs {visible}")
    return [visible.index(physical_id) for physical_id in physical_ids]


def _probe_once(physical_ids: Sequence[int], devices: Sequence[int]) -> bool:
    """Probe, unless these very GPUs have been probed under this driver."""
    identity = _identify(physical_ids)
    if identity is None:
        return _probe(devices)
    name = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:32]
    path = Path(envs.VLLM_CACHE_ROOT, f"gpu_p2p_access_{name}.json")
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        cached = json.loads(path.read_bytes())
        if cached["identity"] == identity and isinstance(cached["p2p"], bool):
            return cached["p2p"]
    p2p = _probe(devices)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_text(json.dumps({"identity": identity, "p2p": p2p}))
            draft.replace(path)
    except OSError as e:
        logger.warning("Cannot cache the result of the P2P probe: %s", e)
    return p2p


def _identify(physical_ids: Sequence[int]) -> dict[str, object] | None:
    """The cache key: driver and GPU UUIDs, as machines may share a cache folder."""
    import vllm.third_party.pynvml as nvml

    try:
        nvml.nvmlInit()
        try:
            handles = map(nvml.nvmlDeviceGetHandleByIndex, physical_ids)
            return {
                "format": _CACHE_FORMAT,
                "driver": nvml.nvmlSystemGetDriverVersion(),
                "gpus": sorted(map(nvml.nvmlDeviceGetUUID, handles)),
            }
        finally:
            nvml.nvmlShutdown()
    except nvml.NVMLError:
        return None


def _probe(devices: Sequence[int]) -> bool:
    """Really access memory between each ordered pair, in other processes."""
    pairs = list(itertools.permutations(sorted(set(devices)), 2))
    sources, targets = [a for a, _ in pairs], [b for _, b in pairs]
    timeout = envs.VLLM_P2P_CHECK_TIMEOUT_SECONDS
    logger.info("Probing P2P access between visible GPUs %s.", list(devices))
    with (
        tempfile.NamedTemporaryFile() as result,
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            [sys.executable, all_reduce_utils.__file__],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            # It starts two processes of its own, which must end with it.
            start_new_session=True,
        ) as probe,
    ):
        try:
            probe.communicate(pickle.dumps((sources, targets, result.name)), timeout)
        except subprocess.TimeoutExpired:
            raise RuntimeError(
                f"the probe took more than {timeout} s (VLLM_P2P_CHECK_TIMEOUT_SECONDS)"
            ) from None
        finally:
            if probe.returncode is None:
                os.killpg(probe.pid, signal.SIGKILL)
        if probe.returncode:
            log.seek(0)
            output = log.read().decode(errors="replace")[-2000:]
            raise RuntimeError(f"the probe exited with {probe.returncode}:\n{output}")
        return all(pickle.load(result))
