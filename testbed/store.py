"""The store's settings, and its objects on a shared file system."""

import struct

PREFIX = "AIBRIX_KV_CACHE_OL_"
CONNECTOR = "AIBrixOffloadingConnector"
TRAILER_BYTES = 32


def variables(**values):
    """The environment of an engine that offloads. Names are given without prefix."""
    env = {PREFIX + name: str(value) for name, value in values.items()}
    return env | {"STAGEWISE_TESTBED_COPY_ENGINE": "1"}


def on_disk(folder, **values):
    """Only the file system, so that every hit has come through it."""
    usual = {"L1_CACHE_ENABLED": 0, "L2_CACHE_BACKEND": "shfs", "SHFS_ROOT": folder}
    return variables(**usual | values)


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def markers(folder):
    return [path for path in files(folder) if path.name.endswith("0" * 16)]


def objects(folder):
    return [path for path in files(folder) if not path.name.endswith("0" * 16)]


def sealed(name, payload, empty_blocks=0):
    """An object in format 1, written from docs/store.md and not by the connector."""
    from blake3 import blake3

    data = payload + b"vKVc" + struct.pack("<IQ", 1, empty_blocks)
    return data + blake3(name + data).digest(16)


def forge(path):
    """Gives an object other KV, and a checksum to match."""
    payload = bytes(path.stat().st_size - TRAILER_BYTES)
    path.write_bytes(sealed(bytes.fromhex(path.name), payload))
