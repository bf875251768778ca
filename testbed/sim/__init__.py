"""Engines without a model, for large matrices.

The engine core, scheduler, KV planner, allocator, connector and NIXL are real. All
workers share one process, and a checksum stands in for the model: it writes KV that
depends on the layer, the head and the tokens so far, and checks every byte that a
real model would read.
"""
