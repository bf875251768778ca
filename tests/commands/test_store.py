"""`stagewise store`. tests/connector/store runs it on what engines wrote."""

import hashlib
import os
import shutil
import struct
import time

import pytest

from testbed.store import objects as store

DAY = 86400
# A chunk here has one file of a page, and in format 1 a marker as well.
PACK = 2 * 4096


def aged(path, days):
    os.utime(path, (time.time() - days * DAY,) * 2)


def chunk(folder, number, days=0, draft=""):
    root, part = bytes([number]) * 32, b"12345678"
    table = b"vKVp" + struct.pack("<II8sQ", 2, 1, part, 100)
    name = f"drafts/{root.hex()}.{draft}" if draft else f"{number:02x}/{root.hex()}"
    (path := folder / "team%20a_vllm2" / name).mkdir(parents=True)
    pack = path / hashlib.sha256(table).hexdigest()[:16]
    pack.write_bytes(table + store.record(root + part, os.urandom(100)))
    aged(path, days)
    return pack


def old_chunk(folder, number, days=0):
    (leaf := folder / f"aibrix_vllm1/{number:02x}/{number:02x}").mkdir(parents=True)
    for part, payload in (bytes(8), b""), (b"12345678", os.urandom(100)):
        name = bytes([number]) * 32 + part
        (path := leaf / name.hex()).write_bytes(store.sealed(name, payload))
        aged(path, days)
    return path


def test_show(stagewise, tmp_path):
    assert (
        "holds 0.0 MiB. It has no limit yet."
        in stagewise("store", "show", tmp_path, text=True)[1]
    )
    chunk(tmp_path, 1), chunk(tmp_path, 2, draft="ab"), old_chunk(tmp_path, 3)
    status, report = stagewise("store", "show", tmp_path)
    assert (status, report["bytes"], report["limit"]) == (0, 4 * PACK, None)
    rows = [[*row.values()][:6] for row in report["namespaces"]]
    assert rows == [["aibrix", 1, 1, 0, 2, 2 * PACK], ["team a", 2, 1, 1, 2, 2 * PACK]]
    assert "team a" in stagewise("store", "show", tmp_path, text=True)[1]


@pytest.mark.parametrize("make", [chunk, old_chunk])
@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: data[:-1],
        lambda data: b"",
        lambda data: data[:8] + b"\xff" * 4 + data[12:],
        lambda data: data[:40] + bytes([data[40] ^ 1]) + data[41:],
    ],
)
def test_verify(stagewise, tmp_path, make, spoil):
    good, bad = make(tmp_path, 1), make(tmp_path, 2)
    assert stagewise("store", "verify", tmp_path)[0] == 0
    bad.write_bytes(spoil(bad.read_bytes()))
    status, report = stagewise("store", "verify", tmp_path)
    assert status == 1 and [each["file"] for each in report["damaged"]] == [str(bad)]
    assert bad.exists()
    assert stagewise("store", "verify", tmp_path, "--remove")[0] == 0
    assert {file.parent for file in store.files(tmp_path)} == {good.parent}


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ([], "abcd"),
        (["--unused-days=5"], "abd"),
        ([f"--keep-gb={2.5 * PACK / 2**30}"], "ad"),
        (["--keep-gb=0"], ""),
        (["--keep-gb=0", "--dry-run"], "abcde"),
    ],
)
def test_prune(stagewise, tmp_path, options, kept):
    files = {
        "a": chunk(tmp_path, 1, days=1),
        "b": old_chunk(tmp_path, 2, days=2),
        "c": chunk(tmp_path, 3, days=9),
        "d": chunk(tmp_path, 4, draft="ab"),
        "e": chunk(tmp_path, 5, days=0.5, draft="ab"),
    }
    others = [tmp_path / "notes", tmp_path / "team%20a_vllm2/01/notes"]
    for file in others:
        file.touch()
    status, report = stagewise("store", "prune", tmp_path, *options)
    assert "".join(name for name, file in files.items() if file.exists()) == kept
    assert status == 0 and report["removed"] == (5 - len(kept) or 5)
    assert all(file.exists() for file in others)


def test_a_folder_that_is_no_stores(stagewise, tmp_path):
    namespace = chunk(tmp_path, 1).parents[2]
    for folder, says in (tmp_path / "none", "not a folder"), (namespace, "above it"):
        status, report = stagewise("store", "prune", folder)
        assert status == 1 and says in report["error"]["message"]


@pytest.mark.parametrize(
    "args", [["show", "--keep-gb=1"], ["prune", "--remove"], ["prune", "--keep-gb=-1"]]
)
def test_wrong_usage(stagewise, tmp_path, args):
    with pytest.raises(SystemExit, match="2"):
        stagewise("store", args[0], tmp_path, args[1])


@pytest.mark.parametrize("plant", [os.mkfifo, os.mkdir])
@pytest.mark.parametrize("place", ["in a chunk", "a chunk", "an object"])
def test_what_is_no_file_is_damage(stagewise, tmp_path, plant, place):
    pack, old = chunk(tmp_path, 1), old_chunk(tmp_path, 3)
    kept = chunk(tmp_path, 2)
    path = {"in a chunk": pack, "a chunk": pack.parent, "an object": old}[place]
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    plant(path)
    if path.is_dir() and place == "a chunk":
        plant(path := path / "more")
    os.mkfifo(tmp_path / "vllm-ledger")
    assert stagewise("store", "show", tmp_path)[1]["limit"] is None
    status, report = stagewise("store", "verify", tmp_path)
    assert (status, [each["file"] for each in report["damaged"]]) == (1, [str(path)])
    assert stagewise("store", "verify", tmp_path, "--remove")[0] == 0
    assert not os.path.lexists(path) and kept.exists()
