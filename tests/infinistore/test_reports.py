"""The deployments of AIBrix's bug reports, over TCP."""

import contextlib
import hashlib

import numpy
import pytest

from testbed.engines.hosts import Host
from testbed.engines.ray_cluster import ray_cluster, ray_node
from testbed.judges import pairs, reuse
from testbed.store import infinistore
from testbed.store import objects as store

pytestmark = pytest.mark.timeout(1800)

AS_REPORTED = {
    "INFINISTORE_IB_PORT": 1,
    "INFINISTORE_LINK_TYPE": "IB",
    "INFINISTORE_VISIBLE_DEV_LIST": "mlx5_0,mlx5_1,mlx5_2,mlx5_3",
    "BLOCK_SIZE": reuse.CHUNK,
    # The servers are emulated, on cores that the engine needs too.
    "L2_CACHE_PER_TOKEN_TIMEOUT_MS": 500,
}


def forge(connection, root):
    """If the server has the chunk, gives its packs other KV and checksums to match."""

    def key(name):
        return f"{(root + name).hex()}aibrix_vllm1"

    def read(name):
        return bytes(connection.tcp_read_cache(key(name)))[: -store.TRAILER_BYTES]

    if connection.check_exist(key(bytes(8))):
        for table, rows in store.tables(read(read(bytes(8))[:8])):
            pack = b"".join(store.record(root + id, bytes(size)) for id, size in rows)
            data = numpy.frombuffer(pack, numpy.uint8)
            name = hashlib.sha256(table).digest()[:8]
            assert connection.check_exist(key(name))
            connection.tcp_write_cache(key(name), data.ctypes.data, data.size)


def test_tp4(launch, servers, tmp_path):
    """aibrix#1240, and then three other layouts."""
    with infinistore.Redis().start() as redis:
        redis.publish(servers)
        options = {"connector": reuse.AIBRIX, "env": redis.variables(**AS_REPORTED)}
        args = ["--no-enable-chunked-prefill", "--max-num-batched-tokens=1024"]
        writer = launch("4x1", args=args, **options)
        readers = [launch(each, **options) for each in ("1x1", "2x2", "1x3:1,4,1")]
        # Chunks have the same roots in any store, and a folder can list them.
        env = store.on_disk(tmp_path, BLOCK_SIZE=reuse.CHUNK)
        reuse.assert_fills_the_store(launch("1x1", connector=reuse.AIBRIX, env=env))
        for reader in readers:
            reader.wait()

        reuse.assert_fills_the_store(writer)
        assert all(server.num_objects for server in servers)
        for reader in readers:
            reuse.assert_reuses_the_store(reader)

        # The control: with other KV under a right checksum, the answer is wrong.
        for server in servers:
            with server.connect() as connection:
                for chunk in store.published(tmp_path):
                    forge(connection, bytes.fromhex(chunk.name))
        case = writer.model.cases[-1]
        assert not pairs.is_right(readers[-1].complete(case.prompt), case)


def test_mla_at_2x8_on_two_ray_nodes(launch, servers, tmp_path):
    """aibrix#1493. The store's variables are set on the head only."""
    with contextlib.ExitStack() as stack:
        head, second = (stack.enter_context(Host(name)) for name in ("head", "second"))
        redis = stack.enter_context(infinistore.Redis(head.router).start())
        redis.publish(servers)
        env = redis.variables(**AS_REPORTED)
        fake = {k: v for k, v in env.items() if not k.startswith(store.PREFIX)}
        cluster = stack.enter_context(ray_cluster(8, tmp_path, host=head))
        stack.enter_context(ray_node(cluster, 8, tmp_path, host=second, env=fake))
        connector = {"kv_connector": "AIBrixOffloadingConnectorV1Type1"}
        args = ["--distributed-executor-backend=ray", "--kv-cache-memory-bytes=16M"]
        with launch(
            "2x8", "mla-8", connector=connector, args=args, env=cluster | env, host=head
        ) as engine:
            reuse.assert_fills_the_store(engine)
        reuse.assert_reuses_the_store(
            launch("1x3:2,5,1", "mla-8", connector=connector, env=env)
        )
