"""Runs in the guest: the store's client, without vLLM, over RDMA.

Arguments: the folder that holds `store_client`, then the variables as JSON.
"""

import asyncio
import json
import os
import sys
from dataclasses import replace

sys.path.append(sys.argv[1])

from store_client.backends import rdma_device  # noqa: E402
from store_client.messages import Part, Request, Setup  # noqa: E402
from store_client.session import Session  # noqa: E402
from store_client.settings import read_settings  # noqa: E402

# Objects of a 70B model, in more than one batch, and one of another size.
SIZES = [128 << 10] * 40 + [5000]
SLOT = sum(SIZES)
PARTS = [
    Part(i.to_bytes(8, "big"), sum(SIZES[: i - 1]), (size,), (1,))
    for i, size in enumerate(SIZES, 1)
]


async def main():
    settings, slots = read_settings(json.loads(sys.argv[2])), bytearray(3 * SLOT)
    slots[:SLOT] = os.urandom(SLOT)
    # The second GPU, and so the second device of the list.
    rdma = Session(Setup(settings, 1, SLOT, [PARTS]), slots)
    tcp = Session(Setup(settings, None, SLOT, [PARTS]), slots)

    async def ask(session, op, name, slot=0):
        return await session.serve(Request(op, [name * 32], 600, slot=slot))

    for name, writer, reader in [
        (b"a", rdma, rdma),
        (b"b", rdma, tcp),
        (b"c", tcp, rdma),
    ]:
        slots[SLOT : 2 * SLOT] = bytes(SLOT)
        for reply in (
            await ask(writer, "save", name),
            await ask(reader, "fetch", name, 1),
        ):
            assert not reply.cause and reply.num_bytes > SLOT, reply
        assert slots[SLOT : 2 * SLOT] == slots[:SLOT]
    assert (await ask(rdma, "fetch", b"d", 2)).cause == "missing"

    assert (await ask(rdma, "find", b"a")).done == [False]
    assert (await ask(tcp, "mark", b"a")).done == [True]
    assert (await ask(rdma, "save", b"a")).num_bytes == 0

    for size in (100, 200 << 10):
        other = Part(PARTS[0].id, 0, (size,), (1,))
        name = size.to_bytes(3, "big")[2:]
        await ask(tcp, "save", name)
        await ask(Session(Setup(settings, None, SLOT, [[other]]), slots), "save", name)
        reply = await ask(rdma, "fetch", name, 2)
        assert reply.cause == "corrupt", reply

    chosen = [rdma_device(settings, gpu) for gpu in range(3)]
    assert chosen == [("mlx5_0", 1), ("rxe0", 1), ("mlx5_0", 1)]
    assert rdma_device(replace(settings, devices=[]), 5) == ("rxe0", None)
    print("RDMA works.", flush=True)
    os._exit(0)


asyncio.run(main())
