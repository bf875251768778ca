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
    """All but the ledger and its lock."""
    return sorted(path for path in folder.glob("*_vllm?/**/*") if path.is_file())


def published(folder):
    """For each chunk that a lookup finds: its marker, or in format 2 its folder."""
    markers = [path for path in files(folder) if path.name.endswith("0" * 16)]
    return markers + sorted(folder.glob("*_vllm2/??/*"))


def objects(folder):
    """The files that hold KV."""
    return [path for path in files(folder) if not path.name.endswith("0" * 16)]


# What follows is written from docs/store-formats.md, and not by the connector.


def sealed(name, payload, empty_blocks=0):
    """An object in format 1."""
    from blake3 import blake3

    data = payload + b"vKVc" + struct.pack("<IQ", 1, empty_blocks)
    return data + blake3(name + data).digest(16)


def record(name, payload, empty_tokens=0):
    """A record in format 2."""
    from xxhash import xxh3_128_digest

    facts = b"vKVc" + struct.pack("<IQ", 2, empty_tokens)
    return payload + facts + xxh3_128_digest(name + facts + xxh3_128_digest(payload))


def tables(data, most=-1):
    """Each table at the start of the bytes: its own bytes, and its ids and sizes."""
    while data and (most := most - 1) != -1:
        magic, version, count = struct.unpack_from("<4sII", data)
        assert (magic, version) == (b"vKVp", 2)
        table, data = data[: 12 + 16 * count], data[12 + 16 * count :]
        yield table, [*struct.iter_unpack("<8sQ", table[12:])]


def records(path):
    """A pack's table, and for each record its name, payload and empty tokens."""
    data, root = path.read_bytes(), bytes.fromhex(path.parent.name[:64])
    ((table, rows),), found = tables(data, 1), []
    data = data[len(table) :]
    for part, size in rows:
        empty = int.from_bytes(data[size + 8 : size + 16], "little")
        found.append((root + part, data[:size], empty))
        data = data[size + TRAILER_BYTES :]
    return table, found


def forge(path):
    """Gives a file other KV, and checksums to match."""
    if "_vllm1" in str(path):
        payload = bytes(path.stat().st_size - TRAILER_BYTES)
        return path.write_bytes(sealed(bytes.fromhex(path.name), payload))
    table, found = records(path)
    forged = (record(name, bytes(len(payload))) for name, payload, _ in found)
    path.write_bytes(table + b"".join(forged))
