"""Runs in which things break."""
