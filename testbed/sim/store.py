"""A simulated engine with the AIBrix connector. Only CUDA's copies are faked."""

import time
from collections import Counter

from stagewise_testbed import fake_copies
from testbed.sim import model as toy
from testbed.sim.engine import SimEngine, run_until
from testbed.sim.pair import new_prompt
from testbed.store import objects as store
from vllm.config import KVTransferConfig

CHUNK = 64
NIXL = {
    "kv_connector": "NixlConnector",
    "kv_role": "kv_both",
    "kv_buffer_device": "cpu",
    "kv_connector_extra_config": {"kv_lease_duration": 3600},
}


class StoreEngine(SimEngine):
    """Its prefix cache is off unless asked for, so that a hit is the connector's."""

    def __init__(
        self, model, layout, env, name=store.CONNECTOR, extra=None, nixl=None, **options
    ):
        """`nixl` is 0 or 1: the place of NIXL beside the store, in a MultiConnector."""
        fake_copies()
        config = {
            "kv_connector": name,
            "kv_role": "kv_both",
            "kv_connector_extra_config": {"staging_bytes": 8 << 20} | (extra or {}),
        }
        if nixl is not None:
            both = [config, NIXL] if nixl else [NIXL, config]
            config = config | {"kv_connector": "MultiConnector"}
            config["kv_connector_extra_config"] = {"connectors": both}
        options.setdefault("enable_prefix_caching", model.has_state)
        super().__init__(
            model,
            layout,
            role=None,
            kv_transfer_config=KVTransferConfig(**config),
            env=store.variables(BLOCK_SIZE=CHUNK) | env,
            **options,
        )
        self.executor.offloads = True
        self._index = 0 if nixl is None else 1 - nixl
        self.manager = self.half(self.scheduler).connector_scheduler.manager
        self._counts, get_stats = Counter(), self.manager.get_stats

        def counted():
            if stats := get_stats():
                for name, series in stats._values.items():
                    name = name.removeprefix("vllm:aibrix_")
                    self._counts.update({(name, *k): n for k, n in series.items()})
            return stats

        self.manager.get_stats = counted

    def half(self, owner):
        """The AIBrix connector of the scheduler or of a worker."""
        connector = owner.connector
        return getattr(connector, "sub_connectors", [connector])[self._index]

    def count(self, name, *labels):
        """A metric so far, summed over the labels that are not given."""
        self.manager.get_stats()
        wanted = (name, *labels)
        return sum(n for k, n in self._counts.items() if k[: len(wanted)] == wanted)

    def client_pids(self, owners):
        """The store client processes of some workers, or of the scheduler."""
        halves = map(self.half, owners)
        links = [
            (
                h.connector_worker.worker if h.connector_worker else self.manager._index
            )._link
            for h in halves
        ]
        return [link._client.pid for link in links]

    def settle(self, seconds=60):
        """Runs until all is answered and stored, and every block is free."""
        run_until(lambda: not self.is_busy(), self, seconds=seconds)
        assert not self.used_blocks
        # A slot is held now only by the entry that the L1 has in it.
        slots = self.manager._slots
        assert +slots._holds == Counter(slots._cached.values())

    def serve_all(self, prompts, max_tokens=4, **fields):
        """Checks the answers. Returns how many tokens of each were not computed."""
        replies = [self.submit(p, max_tokens=max_tokens, **fields) for p in prompts]
        self.settle()
        for reply in replies:
            assert reply.tokens == toy.answer(reply.prompt, max_tokens)
        return [self.executor.first_computed[reply.id] for reply in replies]

    def serve(self, prompt, **fields):
        return self.serve_all([prompt], **fields)[0]

    def assert_recovers(self):
        """Before long it stores again, and loads what it stored."""

        def works():
            self.serve(prompt := new_prompt(7 * CHUNK + 1))
            time.sleep(0.2)
            return self.serve(prompt) == 7 * CHUNK

        run_until(works, seconds=120)
