"""What one layout stored is a hit, with the right bytes, for any other."""

import random
from dataclasses import replace

import pytest

from testbed.sim.engine import SimEngine
from testbed.sim.model import Model
from testbed.sim.pair import Pair, new_prompt
from testbed.sim.store import CHUNK
from testbed.store import objects as store
from vllm.distributed.kv_transfer.kv_connector.v1.offloading import canonical_mapping

LENGTH, WHOLE = 5 * CHUNK + 9, 5 * CHUNK
MODELS = {
    "dense": Model("F" * 6),
    "replicated": Model("F" * 6, kv_heads=2),
    "window": Model("SSFSSF"),
    "wide-window": Model("SFSFSF", window=96),
    "chunked": Model("CCFCCF"),
    "mla": Model("L" * 6),
    "stage-without-kv": Model("-FFFFF"),
    "draft": Model("F" * 6, draft="F"),
}


def test_each_stage_has_canonical_mappings():
    with SimEngine(Model("FFFF"), "2x2", role=None) as engine:
        for worker in engine.workers:
            mappings = canonical_mapping.derive_canonical_mappings(
                worker.vllm_config,
                worker.kv_cache_config,
                worker.caches,
                per_stage=True,
            )
            assert mappings.keys() == worker.layers.keys()
            for mapping in mappings.values():
                assert mapping.parallelism_agnostic
                assert mapping.head_shard == worker.rank


@pytest.mark.parametrize(
    "name", [store.CONNECTOR + end for end in ("", "V1Type1", "V1Type2", "V1Type3")]
)
def test_each_name_that_users_type(start, name):
    engine, prompt = start("1x1", name=name), new_prompt(LENGTH)
    assert [engine.serve(prompt), engine.serve(prompt)] == [0, WHOLE]
    assert engine.count("chunk_hits", "l2") == engine.count("chunk_misses") == 5
    assert engine.count("chunks_stored") == 5
    assert engine.count("bytes", "read") == engine.count("bytes", "write") > 0
    assert not engine.count("errors")


@pytest.mark.parametrize("kind", MODELS)
def test_other_layouts_hit(start, kind):
    prompt = new_prompt(LENGTH)
    assert start("2x2", MODELS[kind]).serve(prompt) == 0
    for layout in ("1x1", "4x1", "1x3:1,4,1"):
        assert start(layout, MODELS[kind]).serve(prompt) == WHOLE, layout


@pytest.mark.parametrize("beyond", [0, 1, 2])
def test_a_window_near_the_end_of_a_chunk(start, beyond):
    """One token of a window is the new one, which no chunk holds."""
    model = Model("SFSF", window=2 * CHUNK + beyond)
    writer, reader = start("1x1", model), start("2x2", model)
    for length in (LENGTH, WHOLE + 1, WHOLE):
        assert writer.serve(prompt := new_prompt(length)) == 0
        loaded = reader.serve(prompt)
        assert loaded == min(WHOLE, length - 1), "a stored window was missed"


@pytest.mark.parametrize(("kind", "heads"), [("replicated", 2), ("mla", 1)])
def test_what_ranks_share_is_written_once(start, folder, kind, heads):
    engine = start("4x2", MODELS[kind])
    engine.serve(new_prompt(LENGTH))
    found = [each for pack in store.objects(folder) for each in store.records(pack)[1]]
    assert len(found) == len({name for name, *_ in found}) == 5 * 6 * heads
    size = sum(len(payload) + store.TRAILER_BYTES for _, payload, _ in found)
    assert engine.count("bytes", "write") == size


@pytest.mark.parametrize(("pattern", "kinds"), [("F" * 12, 1), ("SSSSSF" * 2, 2)])
def test_a_chunk_has_one_file_from_each_rank(start, folder, pattern, kinds):
    """Even if its layers are in several KV cache groups."""
    start("2x2", Model(pattern), blocks=128).serve(new_prompt(CHUNK + 1))
    assert [len([*chunk.iterdir()]) for chunk in store.published(folder)] == [4] * kinds
    assert len(store.files(folder)) == 4 * kinds


@pytest.mark.parametrize(("writer", "reader"), [("1x1", "4x3"), ("4x2", "1x3:1,4,1")])
def test_each_rank_reads_only_its_own_layers_and_heads(start, writer, reader):
    writer, reader, prompt = start(writer), start(reader), new_prompt(LENGTH)
    assert [writer.serve(prompt), reader.serve(prompt)] == [0, WHOLE]
    assert reader.count("bytes", "read") == writer.count("bytes", "write")


@pytest.mark.parametrize(
    "field",
    [
        {"swa_num_key_value_heads": 4},
        {"other_layers": {"num_attention_groups": 4}},
        {"blocks": [{"attention": {"n_heads_in_group": 6}}]},
    ],
    ids=lambda field: next(iter(field)),
)
def test_a_layer_with_more_heads_than_the_model_is_not_taken_for_replicas(start, field):
    """The layers have four heads, and so does a field that vLLM does not count."""
    heads = {"num_key_value_heads": 2} | field
    engine, prompt = start("4x1", hf_overrides=heads), new_prompt(LENGTH)
    assert [engine.serve(prompt), engine.serve(prompt)] == [0, WHOLE]


@pytest.mark.parametrize(("pattern", "kinds"), [("F" * 24, 1), ("SSSSSF" * 4, 2)])
def test_a_lookup_asks_once_per_chunk_and_kind(start, pattern, kinds):
    prompt = new_prompt(LENGTH)
    start("1x1", Model(pattern), blocks=128).serve(prompt)
    reader, requests = start("4x2", Model(pattern), blocks=128), []
    link, call = reader.manager._index._link, reader.manager._index._link.call
    link.call = lambda request: requests.append(request) or call(request)
    assert reader.serve(prompt) == WHOLE
    assert [(r.op, len(r.roots)) for r in requests] == [("find", 5 * kinds)]


def test_other_groups_hit(start):
    model, prompt = Model("SSSSSF" * 2), new_prompt(LENGTH)
    one, other = (
        start("1x2:5,7", model, memory=1 << 21, regroup=regroup)
        for regroup in (False, True)
    )
    assert one.groups != other.groups
    assert [one.serve(prompt), other.serve(prompt)] == [0, WHOLE]


def in_order(start, layout, order, **options):
    engine = start(layout, env={"VLLM_KV_CACHE_LAYOUT": order}, **options)
    assert engine.config.cache_config.kv_cache_layout == order
    return engine


def test_other_memory_orders_hit(start):
    prompt = new_prompt(LENGTH)
    assert in_order(start, "2x1", "LBNHC").serve(prompt) == 0
    for layout, order in [("1x2", "LBHNC"), ("1x1", "BLNHC"), ("4x1", "BLHNC")]:
        assert in_order(start, layout, order).serve(prompt) == WHOLE, order


def test_heads_outside_the_blocks_are_never_misread(start):
    prompt = new_prompt(LENGTH)
    assert in_order(start, "1x1", "LHBNC").serve(prompt) == 0
    assert in_order(start, "1x2", "LHBNC").serve(prompt) == WHOLE
    assert in_order(start, "2x1", "LHBNC").serve(prompt) == 0
    assert in_order(start, "1x1", "LBNHC").serve(prompt) == 0


@pytest.mark.parametrize(
    "model",
    [Model("MMFMMF"), Model("GFGGFG", kernel_block=16)],
    ids=["mamba", "gdn-with-split-blocks"],
)
def test_state_is_shared_across_stages_but_not_tp_sizes(start, model):
    prompt = new_prompt(LENGTH)
    assert start("2x1", model).serve(prompt) == 0
    assert start("2x3:2,1,3", model).serve(prompt) == WHOLE
    assert start("1x1", model).serve(prompt) == 0


@pytest.mark.parametrize("nixl", [0, 1], ids=["nixl-first", "store-first"])
def test_beside_nixl(start, nixl):
    pair = Pair(start("2x2", nixl=nixl), start("1x3", nixl=nixl))
    prompt = new_prompt(LENGTH)
    assert start("1x1").serve(prompt) == 0

    prefilled = pair.prefill(prompt)
    assert pair.producer.executor.first_computed[prefilled.id] == WHOLE
    pair.assert_right(reply := pair.decode(prefilled))
    # The first connector that has anything is the one that loads.
    assert pair.consumer.executor.first_computed[reply.id] == [LENGTH - 1, WHOLE][nixl]
    pair.assert_drained()

    # What the pair prefills, others find.
    prompt = new_prompt(LENGTH)
    pair.assert_right(pair.decode(pair.prefill(prompt)))
    pair.assert_drained()
    pair.producer.settle()
    assert start("4x1").serve(prompt) == WHOLE


@pytest.mark.parametrize("nixl", [0, 1], ids=["nixl-first", "store-first"])
def test_beside_nixl_another_prompts_kv_is_not_stored(start, nixl):
    pair = Pair(start("1x1", nixl=nixl), start("1x2", nixl=nixl))
    prefilled = pair.prefill(new_prompt(LENGTH))
    prefilled.prompt = new_prompt(LENGTH)
    pair.assert_computed(pair.decode(prefilled))
    pair.assert_drained()
    pair.consumer.settle()
    assert start("2x1").serve(prefilled.prompt) == WHOLE


def test_beside_nixl_a_window_that_a_load_would_fill_in_part(start, vllm_log):
    """The store would take its first block for a whole one."""
    sides = (start("1x1", Model("SF"), nixl=0, block_size=size) for size in (16, 32))
    pair = Pair(*sides)
    pair.assert_failed(pair.decode(pair.prefill(new_prompt(LENGTH))))
    assert "Use NIXL without MultiConnector here" in vllm_log.text


def test_beside_nixl_each_keeps_its_failure_policy(start, folder):
    pair = Pair(start("1x2", nixl=0), start("1x2:1,5", nixl=0))
    prompt = new_prompt(LENGTH)
    pair.producer.serve(prompt)
    store.objects(folder)[0].unlink()
    prefilled = pair.prefill(prompt)
    assert pair.producer.count("errors", "missing")
    pair.assert_failed(pair.decode(prefilled, remote_block_ids=[[10**6] * 11]))
    pair.assert_transferred(pair.decode(pair.prefill(prompt)))


@pytest.mark.matrix
@pytest.mark.parametrize(
    "seed",
    [pytest.param(i, marks=pytest.mark.slow if i >= 4 else ()) for i in range(80)],
)
def test_random_traffic(start, seed):
    """Prompts that share prefixes, in pools small enough to preempt and to evict."""
    letters = random.choice(["F", "SF", "SSF", "CF", "L", "S"])
    # vLLM's own prefix cache needs attention chunks of whole blocks.
    window = random.choice([32 if "C" in letters else 40, 64, 96, 160])
    model = Model(letters * (6 // len(letters)), random.choice([2, 4]), window=window)
    if "SF" in letters and seed % 2:
        # The two kinds of layer then have unequal blocks.
        model = replace(model, window_heads=6 - model.kv_heads)
    slot = 2 * 6 * 4 * CHUNK * 32
    engines = [
        start(
            f"{random.choice([1, 2, 4])}x{random.choice([1, 2, 3])}",
            model,
            blocks=random.choice([52, 100]),
            enable_prefix_caching=random.random() < 0.5,
            async_scheduling=random.random() < 0.5,
            max_num_batched_tokens=random.choice([48, 100, 256]),
            hf_overrides={"swa_num_key_value_heads": model.window_heads},
            extra={"staging_bytes": random.choice([4, 100]) * slot},
            L1_CACHE_ENABLED=random.choice([0, 1]),
            L1_CACHE_CAPACITY_GB=6 * slot / 2**30,
        )
        for _ in range(2)
    ]
    stems = [new_prompt(400) for _ in range(3)]
    for engine in engines * 3:
        ends = random.choices([CHUNK, 2 * CHUNK, 130, 3 * CHUNK + 1, 300, 400], k=6)
        starts = [random.choice(stems)[:end] for end in ends]
        prompts = [new_prompt(len(s) + random.choice([0, 1, 70]), s) for s in starts]
        engine.serve_all(prompts, max_tokens=random.choice([1, 30]))
    assert sum(engine.count("chunk_hits") for engine in engines)
    for engine in engines:
        assert engine.count("errors") == engine.count("errors", "missing")
