"""Full engines that share KV through a folder."""

import shutil

import pytest

from stagewise.verify import store_proof
from testbed import monitoring
from testbed.engines.proxy import meddler
from testbed.engines.servers import wait_until
from testbed.judges import pairs, reuse
from testbed.store import objects as store
from tests.engines.verifying import run_verify

OTHERS = ("1x1", "4x1", "1x3:1,4,1")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def env(folder):
    return store.on_disk(folder, BLOCK_SIZE=reuse.CHUNK)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "gemma2", "mla"])
def test_other_layouts_reuse_the_store(launch, folder, env, kind):
    writer, *readers = (
        launch(layout, kind, connector=reuse.AIBRIX, env=env)
        for layout in ("2x2", *OTHERS)
    )
    reuse.assert_fills_the_store(writer, kinds=2 if kind == "gemma2" else 1)
    for reader in readers:
        reuse.assert_reuses_the_store(reader)

    # The control: with other KV under a right checksum, the answer is wrong.
    case, reader = writer.model.cases[-1], readers[-1]
    for file in store.objects(folder):
        store.forge(file)
    assert not pairs.is_right(reader.complete(case.prompt), case)

    # Without that checksum, it is recomputed, and stored again.
    for file in store.objects(folder):
        file.write_bytes(file.read_bytes()[:-16] + bytes(16))
    stored = reader.counter("aibrix_chunks_stored")
    assert pairs.is_right(reader.complete(case.prompt), case)
    assert reader.counter("aibrix_errors", cause="corrupt")
    stored += reuse.whole_chunks(case) // reuse.CHUNK + (kind == "gemma2")
    wait_until(lambda: reader.counter("aibrix_chunks_stored") >= stored, "the store")
    reuse.assert_loads(writer, case)


def test_beside_nixl_with_aibrixs_defaults(launch, folder, stagewise, monkeypatch):
    """The L1 is on and a chunk is 256 tokens. P and D share a cache as well."""
    names = "NixlConnector", "AIBrixOffloadingConnectorV1Type3"
    both = [{"kv_connector": name, "kv_role": "kv_both"} for name in names]
    connector = {
        "kv_connector": "MultiConnector",
        "kv_connector_extra_config": {"connectors": both},
    }
    env = store.variables(L2_CACHE_BACKEND="SHFS", SHFS_ROOT=folder)
    producer, consumer = (
        launch(layout, connector=connector, env=env) for layout in ("1x2", "1x2:1,5")
    )
    pairs.assert_answers(producer.wait().complete, producer.model.cases)
    wait_until(lambda: producer.counter("aibrix_chunks_stored") == 3, "the store")
    pairs.assert_answers(consumer.wait().complete, consumer.model.cases)
    assert consumer.counter("aibrix_chunk_hits", tier="l2") == 3

    pairs.assert_pair_works(producer, consumer)
    assert producer.counter("aibrix_chunk_hits", tier="l1")
    assert not producer.counter("aibrix_errors") + consumer.counter("aibrix_errors")
    # These engines have both connectors, and so all that the alerts and dashboard use.
    assert monitoring.named() - monitoring.exported(consumer.url) == set()

    urls = "--store", producer.url, consumer.url
    assert run_verify(stagewise, *urls)[:2] == (0, "pass pass pass pass")
    monkeypatch.setattr(store_proof, "STORE_SECONDS", 2)
    with meddler(consumer, lambda _: shutil.rmtree(folder, True)) as url:
        said = run_verify(stagewise, "--store", producer.url, url)
    assert said[:2] == (1, "pass fail pass pass") and "one L2" in said.report
