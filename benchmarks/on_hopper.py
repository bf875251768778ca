"""Importing this gives a process, and its forks, vLLM's CUDA platform with no GPU."""

import importlib

from testbed.families import absent_gpu

absent_gpu.install("Hopper")
importlib.import_module("testbed.families.trial").prepare()
importlib.import_module("benchmarks.rig")
