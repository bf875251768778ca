# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Reads the AIBRIX_KV_CACHE_OL_* variables, with AIBrix's defaults."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

PREFIX = "AIBRIX_KV_CACHE_OL_"
# One head of one layer of a 70B Llama is then a part of 128 KiB.
DEFAULT_CHUNK_TOKENS = 256
MAX_NAMESPACE_BYTES = 64
_MIN_TIMEOUT_SECONDS = 0.5
# Variables that are honoured only at the value that describes what we do anyway.
_FIXED = {
    "DEVICE": "CPU",
    "INFINISTORE_USE_GDR": "0",
    "L1_CACHE_EVICTION_POLICY": "LRU",
    "L2_CACHE_INGESTION_TYPE": "ALL",
}


@dataclass(frozen=True)
class Settings:
    """The cache's settings. `backend` is empty if there is only the L1."""

    l1_bytes: int
    chunk_tokens: int
    max_tokens: int | None
    backend: str
    namespace: str
    batch_size: int
    num_threads: int
    token_timeout: float
    shfs_root: str
    shfs_bytes: int
    format: int
    host: str
    port: int
    rdma: bool
    ib_port: int
    link_type: str
    devices: list[str]
    meta_url: str
    meta_key: str
    refresh_seconds: int
    placement: str
    ignored: list[str]

    def timeout(self, num_tokens: int) -> float:
        """The seconds that the store may take for so many tokens."""
        return max(_MIN_TIMEOUT_SECONDS, self.token_timeout * num_tokens)


class _Reader:
    def __init__(self, environ: Mapping[str, str]) -> None:
        self.unread = {
            name.removeprefix(PREFIX): value.strip()
            for name, value in environ.items()
            if name.startswith(PREFIX) and value.strip()
        }

    def text(self, name: str, default: str = "") -> str:
        return self.unread.pop(name, default)

    def choice(self, name: str, default: str, *choices: str) -> str:
        value = self.text(name, default)
        for choice in (default, *choices):
            if choice.upper() == value.upper():
                return choice
        allowed = ", ".join(filter(None, (default, *choices)))
        raise ValueError(f"{PREFIX}{name} is {value!r}. Set it to one of: {allowed}.")

    def number(self, name: str, default: float, most: float) -> float:
        value = self.text(name, str(default))
        try:
            number = float(value)
        except ValueError:
            number = math.nan
        whole = isinstance(default, int)
        # -1 is AIBrix's way to say "not set".
        if number == default or (0 < number <= most and not (whole and number % 1)):
            return number
        kind = "whole number" if whole else "number"
        raise ValueError(
            f"{PREFIX}{name} is {value!r}. Set it to a {kind} above 0, up to {most}."
        )

    def count(self, name: str, default: int, most: int = 1 << 30) -> int:
        return int(self.number(name, default, most))


def read_settings(environ: Mapping[str, str]) -> Settings:
    """Raises ValueError, naming the variable, if a value cannot be used."""
    read = _Reader(environ)
    l1 = read.choice("L1_CACHE_ENABLED", "1", "true", "0", "false") in ("1", "true")
    l1_gb = read.number("L1_CACHE_CAPACITY_GB", 10.0, 4096)
    backend = read.choice("L2_CACHE_BACKEND", "", "INFINISTORE", "SHFS")
    if not l1 and not backend:
        raise ValueError(
            f"There is no cache to use. Set {PREFIX}L2_CACHE_BACKEND to INFINISTORE "
            f"or SHFS, or {PREFIX}L1_CACHE_ENABLED to 1."
        )
    namespace = read.text("L2_CACHE_NAMESPACE", "aibrix").lower()
    if len(namespace.encode(errors="replace")) > MAX_NAMESPACE_BYTES:
        raise ValueError(
            f"{PREFIX}L2_CACHE_NAMESPACE is too long. "
            f"Use at most {MAX_NAMESPACE_BYTES} bytes."
        )

    meta_url = meta_key = ""
    if backend == "INFINISTORE" and read.choice("META_SERVICE_BACKEND", "", "REDIS"):
        meta_url = read.text("META_SERVICE_URL")
        meta_key = read.text("META_SERVICE_CLUSTER_META_KEY")
        if not meta_key or not re.match("(rediss?|unix)://", meta_url):
            raise ValueError(
                f"With Redis, set {PREFIX}META_SERVICE_URL to redis://HOST:PORT and "
                f"{PREFIX}META_SERVICE_CLUSTER_META_KEY to the key that lists the "
                "servers, such as kvcache_nodes."
            )
    devices = read.text("INFINISTORE_VISIBLE_DEV_LIST").replace(",", " ").split()
    if not all(re.fullmatch(r"[^:]+(:[0-9]{1,3})?", device) for device in devices):
        raise ValueError(
            f"{PREFIX}INFINISTORE_VISIBLE_DEV_LIST must list RDMA devices, each with "
            "or without a GID index, such as mlx5_0,mlx5_1 or ibp0:1,ibp1:1."
        )

    for name, value in _FIXED.items():
        if read.unread.get(name, "").upper() == value:
            read.text(name)
    version = int(read.choice("L2_CACHE_FORMAT", "2", "1"))
    shfs_gb = read.number("SHFS_CAPACITY_GB", 0.0, 1 << 30) if backend == "SHFS" else 0
    if shfs_gb and version == 1:
        raise ValueError(
            f"Format 1 keeps to no limit. Remove {PREFIX}L2_CACHE_FORMAT or "
            f"{PREFIX}SHFS_CAPACITY_GB."
        )
    chunk_tokens = read.count("BLOCK_SIZE", -1, 1 << 16)
    max_tokens = read.count("MAX_SEQ_LEN", -1)
    return Settings(
        l1_bytes=math.ceil(l1_gb * 2**30) if l1 else 0,
        chunk_tokens=chunk_tokens if chunk_tokens > 0 else DEFAULT_CHUNK_TOKENS,
        max_tokens=max_tokens if max_tokens > 0 else None,
        backend=backend,
        namespace=namespace,
        batch_size=read.count("L2_CACHE_OP_BATCH", 32, 4096),
        # InfiniStore takes 128 requests at a time.
        num_threads=read.count("L2_CACHE_NUM_ASYNC_WORKERS", 8, 128),
        token_timeout=read.count("L2_CACHE_PER_TOKEN_TIMEOUT_MS", 20, 60_000) / 1000,
        shfs_root=os.path.expanduser(read.text("SHFS_ROOT", "~/.kv_cache_ol/shfs")),
        shfs_bytes=math.ceil(shfs_gb * 2**30),
        format=version,
        host=read.text("INFINISTORE_HOST_ADDR", "127.0.0.1"),
        port=read.count("INFINISTORE_SERVICE_PORT", 12345, 65535),
        rdma=read.choice("INFINISTORE_CONNECTION_TYPE", "RDMA", "TCP") == "RDMA",
        ib_port=read.count("INFINISTORE_IB_PORT", 1, 255),
        link_type=read.choice("INFINISTORE_LINK_TYPE", "Ethernet", "IB"),
        devices=devices,
        meta_url=meta_url,
        meta_key=meta_key,
        refresh_seconds=read.count("META_SERVICE_REFRESH_INTERVAL_S", 30),
        placement=read.choice("L2_CACHE_PLACEMENT_POLICY", "SIMPLE"),
        # Last, so that it holds what nothing above has read.
        ignored=sorted(PREFIX + name for name in read.unread),
    )
