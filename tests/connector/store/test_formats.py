"""What any release stored is a hit, and each format keeps its names and bytes."""

import hashlib
import json
import tarfile
from pathlib import Path

import pytest

from testbed.sim.model import Model
from testbed.sim.pair import new_prompt
from testbed.sim.store import CHUNK
from testbed.store import objects as store
from tests.connector.store.checkpoints import Checkpoint, weights

HERE = Path(__file__).parent
PROMPT = list(range(1, CHUNK + 2))


@pytest.fixture
def models(tmp_path):
    options = {"kv_heads": 2, "dim_first": True, "backend": "CPU_ATTN"}
    return {
        pattern: Checkpoint(weights(tmp_path / pattern), Model(pattern, **options))
        for pattern in ("FS", "LL", "MF")
    }


def digests(folder):
    return {
        str(file.relative_to(folder)): hashlib.sha256(file.read_bytes()).hexdigest()[
            :16
        ]
        for file in store.files(folder)
    }


def pinned(version):
    return json.loads((HERE / f"format-{version}.json").read_text())


def unpack_first_release(folder):
    """Commit 7059675 wrote the archive's files, on vLLM 0.35.0."""
    with tarfile.open(HERE / "format-1.tar.gz") as archive:
        for member in archive:
            (path := folder / member.name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(archive.extractfile(member).read())


def test_what_the_first_release_stored_is_a_hit(start, folder, models):
    unpack_first_release(folder)
    assert digests(folder) == pinned(1)
    for pattern, layout in ("FS", "1x2"), ("LL", "4x1"), ("MF", "2x1"):
        reader = start(layout, models[pattern])
        assert reader.serve(PROMPT) == CHUNK and not reader.count("errors")
    assert digests(folder) == pinned(1)


def test_format_1(start, folder, models):
    for model in models.values():
        start("2x1", model, L2_CACHE_FORMAT=1).serve(PROMPT)
    for file in store.files(folder):
        data = file.read_bytes()
        payload = data[: -store.TRAILER_BYTES]
        assert data == store.sealed(bytes.fromhex(file.name), payload)
    assert digests(folder) == pinned(1)


def test_format_2(start, folder, models):
    for model in models.values():
        start("2x1", model).serve(PROMPT)
    for file in store.files(folder):
        table, found = store.records(file)
        assert file.name == hashlib.sha256(table).hexdigest()[:16]
        assert file.read_bytes() == table + b"".join(store.record(*r) for r in found)
    assert digests(folder) == pinned(2)


def test_a_fleet_is_upgraded_one_engine_at_a_time(start):
    """An engine that is set to format 1 stands for one of an earlier release."""
    old, new = start("2x2", L2_CACHE_FORMAT=1), start("1x3")
    first = new_prompt(2 * CHUNK + 1)
    longer = new_prompt(5 * CHUNK + 1, start=first)
    assert [old.serve(first), new.serve(longer)] == [0, 2 * CHUNK]
    # This load has chunks of both formats.
    assert start("4x1").serve(longer) == 5 * CHUNK
    assert old.serve(longer) == 2 * CHUNK
    assert not old.count("errors") + new.count("errors")
