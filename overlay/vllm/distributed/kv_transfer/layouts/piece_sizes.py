# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Which block size moves KV well between unequal TP sizes."""

# Each piece has a fixed cost, which matters little from this size up.
_LARGE_PIECE = 128 << 10
# Larger blocks would cost too many prefix cache hits.
_LARGEST_BLOCK = 128


def block_size_advice(block_size: int, piece_bytes: int) -> str | None:
    """What to change if a block moves in pieces of so many bytes, if anything."""
    size = block_size
    while 2 * size <= _LARGEST_BLOCK and piece_bytes * size < _LARGE_PIECE * block_size:
        size *= 2
    if size == block_size:
        return None
    return (
        f"Between these TP sizes, blocks of {block_size} tokens move in pieces of "
        f"{piece_bytes / 1024:g} KiB, which is slow for long prompts. Pass "
        f"--block-size={size} to both engines, if their attention backend takes it."
    )
