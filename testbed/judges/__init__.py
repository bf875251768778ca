"""Sends requests to full engines, and judges the answers."""
