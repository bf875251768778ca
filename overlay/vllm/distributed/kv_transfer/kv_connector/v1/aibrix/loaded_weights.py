# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Tells whether the weights in a worker's memory have been replaced."""

import hashlib
from collections.abc import Callable
from typing import Any

import torch

from vllm.logger import init_logger

logger = init_logger(__name__)

_SAMPLES = 1 << 16


def sample_weights(worker: Any) -> str | None:
    """A digest of bytes from all over each parameter. None if they cannot be read."""
    hasher = hashlib.sha256()
    try:
        get_draft = getattr(worker, "get_draft_model", lambda: None)
        for model in worker.get_model(), get_draft():
            for weight in () if model is None else model.parameters():
                data = torch.empty(0, dtype=torch.uint8, device=weight.device)
                data.set_(weight.untyped_storage())
                # An odd step meets every byte of a number in turn.
                hasher.update(
                    data[:: len(data) // _SAMPLES | 1].cpu().numpy().tobytes()
                )
    except Exception as error:
        logger.warning_once("Cannot sample the model's weights: %r", str(error))
        return None
    return hasher.hexdigest()


class WeightWatch:
    """Whether an engine may share KV with those that started from the same files.

    A reset of the cache may come before or after a change of weights, and they may
    be unmapped in between. So they are compared only once the model is to run.
    """

    def __init__(self, collective_rpc: Callable[..., list[str | None]]) -> None:
        self._rpc = collective_rpc
        self._first = collective_rpc(sample_weights)
        self._is_due = self._has_changed = False

    def note_reset(self) -> None:
        self._is_due = True

    def note_rpc(self) -> None:
        """Weights that cannot be read are trusted until a reset."""
        self._is_due |= all(self._first)

    def check(self) -> bool | None:
        """Whether they have never changed, or None if there is nothing new.

        Even if the first weights come back, the device may hold the others' KV.
        """
        is_due, self._is_due = self._is_due, False
        if not is_due or self._has_changed:
            return None
        if not all(self._first) or self._rpc(sample_weights) != self._first:
            self._has_changed = True
            logger.warning(
                "The weights are not known to be those that this engine started with. "
                "Until it restarts, it shares no KV with others through the store."
            )
        return not self._has_changed
