"""Edits, exports and rebases a series."""
