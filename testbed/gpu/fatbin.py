"""Blanks the device code in a library that the GPU tests never launch.

The library keeps its size, but compresses to a fraction. CUDA loads a kernel at its
first launch, and reports a blanked one as not built for this GPU.

Usage: python fatbin.py LIBRARY PATTERN. Hopper's machine code stays, except in the
modules that have a kernel whose name matches PATTERN.
"""

import re
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

import zstandard

# A fat binary's magic number, version and header size.
_START = struct.pack("<IHH", 0xBA55ED50, 1, 16)
_MACHINE_CODE, _HOPPER, _TURING = 2, 90, 75
_ARCH_OFFSET = 28


def _entries(data: bytearray) -> Iterator[tuple[int, slice]]:
    """Each build of each module: where its header is, and where its code."""
    at = 0
    while (at := data.find(_START, at)) >= 0:
        entry = at + 16
        at = entry + struct.unpack_from("<Q", data, at + len(_START))[0]
        while entry < at:
            header, size = struct.unpack_from("<IQ", data, entry + 4)
            yield entry, slice(entry + header, entry + header + size)
            entry += header + size


def trim(data: bytearray, unused: re.Pattern[bytes]) -> None:
    for entry, code in list(_entries(data)):
        (kind,) = struct.unpack_from("<H", data, entry)
        (arch,) = struct.unpack_from("<I", data, entry + _ARCH_OFFSET)
        if (kind, arch) == (_MACHINE_CODE, _HOPPER):
            module = bytes(data[code])
            if module.startswith(zstandard.FRAME_HEADER):
                module = zstandard.ZstdDecompressor().decompressobj().decompress(module)
            if not any(map(unused.search, re.findall(rb"\.text\.(\w+)", module))):
                continue
        data[code] = bytes(code.stop - code.start)
        # So that Hopper's driver passes it over.
        struct.pack_into("<H", data, entry, _MACHINE_CODE)
        struct.pack_into("<I", data, entry + _ARCH_OFFSET, _TURING)


if __name__ == "__main__":
    library = Path(sys.argv[1])
    content = bytearray(library.read_bytes())
    trim(content, re.compile(sys.argv[2].encode()))
    library.unlink()  # It may be a hard link.
    library.write_bytes(content)
