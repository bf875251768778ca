# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Sizes the cache from the settings, and makes its manager and workers."""

import math
import os
from collections.abc import Mapping
from typing import Any

from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.utils.math_utils import cdiv
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.kv_offload.base import OffloadingMetricMetadata, OffloadingSpec
from vllm.v1.kv_offload.config import OffloadingConfig

from . import metrics
from .common import Geometry
from .manager import AIBrixManager
from .pages import Pages
from .store_client.settings import PREFIX, read_settings
from .worker import AIBrixWorker

logger = init_logger(__name__)

DEFAULT_STAGING_BYTES = 2 << 30
DEFAULT_TIMEOUT_SECONDS = 45


def _positive(extra_config: Mapping[str, Any], name: str, default: float) -> float:
    value = extra_config.get(name, default)
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise ValueError(
            f"{name} in kv_connector_extra_config is {value!r}. Set it to a number "
            "above 0."
        )
    return float(value)


def spec_config(
    vllm_config: VllmConfig, kv_cache_config: KVCacheConfig
) -> dict[str, Any]:
    """The user's extra config, plus what the spec needs to know about the engine."""
    extra = dict(vllm_config.kv_transfer_config.kv_connector_extra_config)
    if vllm_config.model_config.is_encoder_decoder:
        raise ValueError(
            "The AIBrix connector does not support encoder-decoder models."
        )
    if extra.get("sync_load_budget_bytes"):
        raise ValueError(
            "The AIBrix connector cannot load within a step, as a load may fail. "
            "Remove sync_load_budget_bytes from kv_connector_extra_config."
        )
    if kv_cache_config.has_mamba_layers:
        if not vllm_config.cache_config.enable_prefix_caching:
            raise ValueError(
                "The AIBrix connector needs --enable-prefix-caching to store the "
                "state of Mamba layers."
            )
        # A state belongs to the end of one block.
        extra.pop("block_size", None)
        extra["blocks_per_chunk"] = 1
    elif not extra.keys() & {"block_size", "blocks_per_chunk"}:
        sizes = [group.block_size for group in kv_cache_config.kv_cache_groups]
        tokens = read_settings(os.environ).chunk_tokens
        extra["blocks_per_chunk"] = cdiv(tokens, max(sizes, default=1))
    stages = kv_cache_config.pipeline_stages
    extra["bytes_per_block"] = max(stage.bytes_per_block for stage in stages)
    return extra | {"spec_name": AIBrixOffloadingSpec.__name__}


class AIBrixOffloadingSpec(OffloadingSpec):
    """For the AIBrix connector only, which configures it with `spec_config`."""

    @classmethod
    def build_metric_definitions(
        cls, extra_config: dict[str, Any]
    ) -> dict[str, OffloadingMetricMetadata]:
        return dict(metrics.DEFINITIONS)

    def __init__(self, config: OffloadingConfig) -> None:
        super().__init__(config)
        if "bytes_per_block" not in self.extra_config:
            raise ValueError("Set kv_connector to AIBrixOffloadingConnector instead.")
        self.settings = settings = read_settings(os.environ)
        if settings.ignored:
            logger.warning_once(
                "The AIBrix connector does not honour %s.", ", ".join(settings.ignored)
            )
        self.chunk_tokens = max(self.tokens_per_block) * self.blocks_per_chunk
        self._max_seconds = _positive(
            self.extra_config, "kv_transfer_timeout", DEFAULT_TIMEOUT_SECONDS
        )
        # Half is for loads. Half is for stores, which the L1 holds if there is one.
        half = _positive(self.extra_config, "staging_bytes", DEFAULT_STAGING_BYTES) / 2
        slot_bytes = self.extra_config["bytes_per_block"] * self.blocks_per_chunk
        self.geometry = Geometry(
            self.blocks_per_chunk,
            num_slots=int((settings.l1_bytes or half) // slot_bytes),
            num_spare_slots=int(half // slot_bytes) if settings.backend else 0,
            backend=settings.backend,
            namespace=settings.namespace,
        )
        if settings.backend and not self.geometry.num_spare_slots:
            raise ValueError(
                f"A chunk takes {slot_bytes} bytes on a worker. Set staging_bytes in "
                "kv_connector_extra_config to at least twice that."
            )
        if not self.geometry.num_slots:
            raise ValueError(
                f"A chunk takes {slot_bytes} bytes on a worker, which is more than "
                f"{PREFIX}L1_CACHE_CAPACITY_GB allows. Raise that."
            )

    def get_manager(self) -> AIBrixManager:
        logger.info(
            "AIBrix cache: chunks of %d tokens, %s.", self.chunk_tokens, self.geometry
        )
        return AIBrixManager(self.settings, self.geometry, self.chunk_tokens)

    def get_worker(self, kv_caches: Pages) -> AIBrixWorker:
        return AIBrixWorker(
            self.settings,
            self.geometry,
            kv_caches,
            self.chunk_tokens,
            self._max_seconds,
        )
