"""Reads manifests and scripts into the engines that they would start."""
