# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""All that KV depends on besides what vLLM's block hashes cover.

Those cover the tokens, the cache salt, multimodal inputs, and a LoRA's name and path.
"""

import json
import os
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from cachetools import LRUCache

from vllm.config import ModelConfig, VllmConfig
from vllm.logger import init_logger
from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform
from vllm.v1.request import Request

from .fingerprint import fingerprint, modification_times
from .store_client.objects import digest

logger = init_logger(__name__)

_MULTIMODAL_FIELDS = (
    "media_io_kwargs",
    "mm_processor_kwargs",
    "video_pruning_method",
    "video_pruning_rate",
)


def _plain(value: Any) -> Any:
    """A configuration as JSON values, less what says where it was loaded."""
    if hasattr(value, "to_dict"):
        value = value.to_dict()
    if isinstance(value, dict):
        return {
            str(key): _plain(item)
            for key, item in value.items()
            if key not in ("_name_or_path", "name_or_path", "transformers_version")
        }
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if isinstance(value, str | int | float | None) else str(value)


def _model_facts(model: ModelConfig) -> dict[str, Any]:
    revision = getattr(model.revision, "resolved", model.revision)
    config = _plain(model.hf_config)
    multimodal = model.multimodal_config
    weights = model.model_weights or fingerprint(model.model) or model.model
    if isinstance(weights, str) and not hasattr(model.revision, "resolved"):
        logger.warning_once(
            "Stored KV is tied only to the name %s. If the weights under that name "
            "change, change AIBRIX_KV_CACHE_OL_L2_CACHE_NAMESPACE too.",
            weights,
        )
    return {
        "weights": weights,
        "revision": revision,
        "code_revision": model.code_revision,
        "config": config,
        "dtype": str(model.dtype),
        "quantization": model.quantization,
        "quantization_config": _plain(getattr(model, "quantization_config", None)),
        "no_window": model.disable_sliding_window,
        # Only this kind of RoPE changes with the longest length served.
        "length": model.max_model_len if "longrope" in json.dumps(config) else None,
        "multimodal": multimodal
        and _plain([getattr(multimodal, name) for name in _MULTIMODAL_FIELDS]),
    }


def engine_facts(vllm_config: VllmConfig) -> dict[str, Any]:
    """The same for all engines that compute the same KV, whatever their layout."""
    speculative = vllm_config.speculative_config
    draft = speculative.draft_model_config if speculative else None
    if draft is vllm_config.model_config:
        draft = None
    return {
        "model": _model_facts(vllm_config.model_config),
        "draft": speculative and draft and [speculative.method, _model_facts(draft)],
        # An engine whose weights can be replaced shares nothing.
        "private": vllm_config.weight_transfer_config and os.urandom(16).hex(),
        "dummy_weights": vllm_config.load_config.load_format == "dummy",
        "cache_dtype": vllm_config.cache_config.cache_dtype,
        "device": current_platform.device_type,
    }


class RequestSalts:
    """What sets a request's KV apart from that of others with its block hashes.

    An adapter's files may be on a slow disk, so a thread of our own reads them.
    """

    def __init__(self, vllm_config: VllmConfig) -> None:
        multimodal = vllm_config.model_config.multimodal_config
        # The renderer then numbers the inputs, and so do all other engines.
        self._numbers_inputs = bool(
            multimodal
            and not multimodal.mm_processor_cache_gb
            and not vllm_config.cache_config.enable_prefix_caching
        )
        self._adapters: LRUCache[int, tuple[dict[str, int], bytes | None]] = LRUCache(
            4096
        )
        self._tasks: queue.SimpleQueue[
            tuple[Callable[[], bytes | None], Future[bytes | None]]
        ] = queue.SimpleQueue()
        self._reader: threading.Thread | None = None

    def note_adapter(self, lora: LoRARequest) -> None:
        """Records the files that the workers have just loaded."""
        now = time.time_ns()
        self._later(lambda: self._read_adapter(lora, now))

    def of(self, request: Request) -> Future[bytes | None]:
        """Its result is None if the request's KV cannot be told apart."""
        is_numbered = request.mm_features and self._numbers_inputs
        if (lora := request.lora_request) is not None and not is_numbered:
            now = time.time_ns()
            return self._later(lambda: self._of_adapter(lora, now))
        salt: Future[bytes | None] = Future()
        salt.set_result(None if is_numbered else digest())
        return salt

    def _later(self, work: Callable[[], bytes | None]) -> Future[bytes | None]:
        if self._reader is None:
            # Unlike an executor's, this thread does not hold up the process's exit.
            self._reader = threading.Thread(target=self._work, daemon=True)
            self._reader.start()
        future: Future[bytes | None] = Future()
        self._tasks.put((work, future))
        return future

    def _work(self) -> None:
        while True:
            work, future = self._tasks.get()
            try:
                future.set_result(work())
            except Exception:
                future.set_result(None)

    def _read_adapter(self, lora: LoRARequest, asked: int) -> None:
        self._adapters[lora.lora_int_id] = {}, None
        times, files = modification_times(lora.lora_path), fingerprint(lora.lora_path)
        # If they have changed since we were asked, the workers may have older ones.
        if files and max(times.values(), default=0) <= asked:
            self._adapters[lora.lora_int_id] = times, digest(files)

    def _of_adapter(self, lora: LoRARequest, asked: int) -> bytes | None:
        if lora.lora_int_id not in self._adapters or lora.load_inplace:
            self._read_adapter(lora, asked)
        times, salt = self._adapters[lora.lora_int_id]
        # Once the files change, a worker may have either version.
        return salt if times == modification_times(lora.lora_path) else None
