"""Three engines on one folder at its limit, while files are damaged and writers killed.

Only a store's client processes touch the folder, so killing one at a random moment
leaves the folder as killing its engine would. Whole engines are replaced as well.
"""

import contextlib
import fcntl
import os
import random
import signal
import threading
import time
from collections import Counter
from pathlib import Path
from typing import Any

from testbed.sim import model as toy
from testbed.sim.engine import run_until
from testbed.sim.pair import new_prompt
from testbed.sim.store import CHUNK, StoreEngine
from testbed.store import objects as store

LIMIT = 3 << 20
LAYOUTS = ("2x2", "1x3:1,4,1", "4x1")
MODEL = toy.Model("SSFSSF", window=96)
# Timing decides whether a damaged file is read again. In 40 rounds, none may be.
_MOST_EXTRA_ROUNDS = 400


def size_of(folder: Path) -> int:
    """What its files take on a disk, each counted once.

    The ledger's lock keeps new files from coming while old ones are being counted.
    """
    sizes = {}
    with open(folder / "vllm-ledger", "a") as ledger:
        fcntl.flock(ledger, fcntl.LOCK_EX)
        for parent, _, names in os.walk(folder):
            for name in names if parent != str(folder) else ():
                with contextlib.suppress(FileNotFoundError):
                    stat = os.stat(f"{parent}/{name}")
                    sizes[stat.st_ino] = max(stat.st_size, stat.st_blocks * 512)
    return sum(sizes.values())


def _damage(folder: Path, draw: random.Random) -> None:
    """No file grows, as that would be another writer than the store."""
    files = [f"{parent}/{n}" for parent, _, names in os.walk(folder) for n in names]
    if not files:
        return
    path, how = draw.choice(files), draw.choice(["flip", "flip", "cut", "delete"])
    with contextlib.suppress(FileNotFoundError), open(path, "r+b") as file:
        # A draft is still written to, which would undo a cut.
        if how != "flip" and "drafts" not in path and "vllm-" not in path:
            return os.unlink(path) if how == "delete" else os.truncate(path, 100)
        at = draw.randrange(os.fstat(file.fileno()).st_size or 1)
        if byte := os.pread(file.fileno(), 1, at):
            os.pwrite(file.fileno(), bytes([byte[0] ^ 1 << draw.randrange(8)]), at)


def _kill(engine: StoreEngine, draw: random.Random) -> bool:
    owner = draw.choice([engine.scheduler, *engine.workers])
    # It may have no client just now.
    with contextlib.suppress(AttributeError, ProcessLookupError):
        os.kill(*engine.client_pids([owner]), signal.SIGKILL)
        return True
    return False


def _counts(engine: StoreEngine) -> Counter[Any]:
    causes = "corrupt", "missing", "full", "io", "timeout"
    return Counter(
        {cause: engine.count("errors", cause) for cause in causes},
        written=engine.count("bytes", "write") / LIMIT,
        hits=engine.count("chunk_hits"),
    )


def run(folder: Path, rounds: int, **to_exceed: float) -> Counter[Any]:
    """Fails on a wrong token. Returns counts, with sizes as multiples of the limit.

    It goes on after `rounds` until each count in `to_exceed` is above its value, and
    fails if that does not come about.
    """
    folder.mkdir()
    env = store.on_disk(folder, SHFS_CAPACITY_GB=LIMIT / 2**30)
    engines = [StoreEngine(MODEL, layout, env, blocks=256) for layout in LAYOUTS]
    seen: Counter[Any] = Counter()
    is_over, draw = threading.Event(), random.Random(0)

    def meddle() -> None:
        while not is_over.wait(draw.uniform(0, 0.05)):
            seen["fullest"] = max(seen["fullest"], size_of(folder) / LIMIT)
            seen["samples"] += 1
            if draw.random() < 0.3:
                _damage(folder, draw)
                seen["damaged"] += 1
            if draw.random() < 0.3:
                seen["kills"] += _kill(draw.choice(engines), draw)

    def retire(engine: StoreEngine) -> None:
        seen.update(_counts(engine))
        engine.__exit__()

    def too_low() -> list[str]:
        counts = [seen, *map(_counts, engines)]
        return [k for k, n in to_exceed.items() if sum(c[k] for c in counts) <= n]

    stems = [new_prompt(5 * CHUNK) for _ in range(6)]
    (meddler := threading.Thread(target=meddle)).start()
    try:
        for turn in range(rounds + _MOST_EXTRA_ROUNDS):
            if turn >= rounds and not too_low():
                break
            replies = []
            for engine in engines:
                start = random.choice(stems)[: random.randrange(5 * CHUNK)]
                prompt = new_prompt(len(start) + random.randrange(2 * CHUNK) + 1, start)
                replies.append(engine.submit(prompt, max_tokens=3))
            if turn % 15 == 14:
                index = random.randrange(len(engines))
                for _ in range(random.randrange(10)):
                    engines[index].step()
                    time.sleep(0.002)
                del replies[index]
                new = StoreEngine(MODEL, LAYOUTS[index], env, blocks=256)
                old, engines[index] = engines[index], new
                retire(old)
                seen["restarts"] += 1
            run_until(lambda: not any(e.is_busy() for e in engines), *engines)
            for reply in replies:
                assert reply.tokens == toy.answer(reply.prompt, 3)
            seen["requests"] += len(replies)
            seen["rounds"] += 1
        assert meddler.is_alive()
        assert not too_low(), (
            f"still too low after {seen['rounds']} rounds: {too_low()}"
        )
    finally:
        is_over.set()
        meddler.join()
        for engine in engines:
            retire(engine)
    return seen
