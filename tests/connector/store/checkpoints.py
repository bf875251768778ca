"""Folders of weights, by which the store tells models and adapters apart."""

import shutil

import torch
from safetensors.torch import save_file

from testbed.sim.model import Model

MODEL = Model("FF", kv_heads=2)


def weights(folder, changed=None):
    """A folder with the model's configuration and 300 tensors, of which one differs."""
    shutil.copytree(MODEL.folder, folder, dirs_exist_ok=True)
    tensors = {str(i): torch.full((50, 50), i + (i == changed) / 8) for i in range(300)}
    save_file(tensors, folder / "model.safetensors")
    return folder


class Checkpoint:
    """A model in a folder of the test's."""

    def __init__(self, folder, model=MODEL):
        self.folder, self._model = folder, model

    def __getattr__(self, name):
        return getattr(self._model, name)
