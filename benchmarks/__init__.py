"""Measurements. Each module runs in the testbed: see `make bench`."""
