"""Runs the official vLLM wheel on a CPU, with real NIXL and Ray."""
