"""Runs in the guest: the store's client, without vLLM, over RDMA.

Arguments: the folder that holds `store_client`, then the variables as JSON.
"""

import asyncio
import json
import os
import sys
from dataclasses import replace

sys.path.append(sys.argv[1])

from store_client.messages import Group, Part, Request, Setup  # noqa: E402
from store_client.rdma import rdma_device  # noqa: E402
from store_client.session import Session  # noqa: E402
from store_client.settings import read_settings  # noqa: E402
from store_client.tables import in_objects, table_of  # noqa: E402

# Parts of a 70B model, in more than one batch or pack, and one of another size.
SIZES = [128 << 10] * 40 + [5000]
SLOT = sum(SIZES)
PARTS = [
    Part(i.to_bytes(8, "big"), sum(SIZES[: i - 1]), (size,), (1,))
    for i, size in enumerate(SIZES, 1)
]


CONTENTS = b"".join(table_of(pack).data for pack in in_objects(PARTS))


async def ask(session, op, name, slot=0):
    return await session.serve(
        Request(op, [name * 32], 600, slot=slot, contents=CONTENTS)
    )


async def in_format(version, settings, slots):
    def session(device, parts=PARTS):
        groups = [Group({version: parts})]
        return Session(Setup(settings, (version,), device, SLOT, groups), slots)

    # The second GPU, and so the second device of the list.
    rdma, tcp = session(1), session(None)
    a, b, c, d, short, long = (bytes([10 * version + i]) for i in range(6))
    for name, writer, reader in [(a, rdma, rdma), (b, rdma, tcp), (c, tcp, rdma)]:
        slots[SLOT : 2 * SLOT] = bytes(SLOT)
        saved = await ask(writer, "save", name)
        assert (await ask(rdma, "find", name)).done == [False]
        assert (await ask(tcp, "mark", name)).done == [True]
        for reply in saved, await ask(reader, "fetch", name, 1):
            assert not reply.cause and reply.num_bytes > SLOT, reply
        assert slots[SLOT : 2 * SLOT] == slots[:SLOT]
    assert (await ask(rdma, "fetch", d, 2)).cause == "missing"
    assert (await ask(rdma, "save", a)).num_bytes == 0

    # An object that is shorter or longer than it should be.
    first = PARTS[0].id if version == 1 else table_of(next(in_objects(PARTS))).id
    for name, size in (short, 100), (long, 3 << 20):
        await ask(tcp, "save", name)
        other = Part(first, 0, (size,), (1,))
        setup = Setup(settings, (1,), None, SLOT, [Group({1: [other]})])
        await ask(Session(setup, slots), "save", name)
        await ask(tcp, "mark", name)
        reply = await ask(rdma, "fetch", name, 2)
        assert reply.cause == "corrupt", reply


async def main():
    settings, slots = read_settings(json.loads(sys.argv[2])), bytearray(3 * SLOT)
    slots[:SLOT] = os.urandom(SLOT)
    for version in 1, 2:
        await in_format(version, settings, slots)

    chosen = [rdma_device(settings, gpu) for gpu in range(3)]
    assert chosen == [("mlx5_0", 1), ("rxe0", 1), ("mlx5_0", 1)]
    assert rdma_device(replace(settings, devices=[]), 5) == ("rxe0", None)
    print("RDMA works.", flush=True)
    os._exit(0)


asyncio.run(main())
