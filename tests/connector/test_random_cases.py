"""Seeded random pairs of engines are byte-exact."""

import itertools
import random
from dataclasses import dataclass

import pytest

from testbed.sim.model import BLOCK_SIZE, Model
from testbed.sim.pair import new_prompt

CASES, IN_MAKE_TEST = 600, 40
# The letters from which each kind of model draws its layers.
KINDS = {
    "dense": "F",
    "window": "SSSF",
    "chunked": "CCCF",
    "mla": "L",
    "mla-window": "WL",
    "mamba": "MMMF",
    "gdn": "GGGF",
    "mamba-mla": "MML",
    "mamba-mlp": "MM--F",
    "mamba-window": "MSF",
}
MOST_WORKERS = 12


@dataclass
class Case:
    kind: str
    mode: str
    hit: str
    model: Model
    layouts: list
    options: list


def random_layout(rng, layers):
    pp = rng.choice([1, 2, 2, 3, 3, 4, 5, 6, 7, 8])
    tp = rng.choice([n for n in (1, 1, 2, 4, 8) if n * pp <= MOST_WORKERS])
    cuts = [0, *sorted(rng.sample(range(1, layers), pp - 1)), layers]
    partition = ",".join(str(b - a) for a, b in itertools.pairwise(cuts))
    return f"{tp}x{pp}:{partition}"


def random_case(seed):
    rng = random.Random(seed)
    kind, letters = rng.choice(list(KINDS.items()))
    layers = [*sorted(set(letters)), *rng.choices(letters, k=rng.randint(7, 13))]
    rng.shuffle(layers)
    model = Model(
        "".join(layers),
        kv_heads=rng.choice([1, 2, 4]),
        draft=rng.choice(["", "", "", letters[-1], letters[-1] * 2]),
        kernel_block=rng.choice([None, None, 16]),
        dim_first=seed % 3 == 0,
    )
    prefill, decode = (random_layout(rng, len(layers)) for _ in "pd")
    mode, hit = rng.choice(["pull", "push"]), rng.choice(["none", "partial", "full"])
    caching = hit != "none" or rng.random() < 0.5
    p, d = (
        {
            "mode": mode,
            "async_scheduling": rng.random() < 0.5,
            "enable_prefix_caching": caching,
            "memory": [rng.randint(6, 24) << 20 for _ in layout.split(",")],
            "regroup": rng.random() < 0.7,
        }
        for layout in (prefill, decode)
    )
    has_state = bool(set(letters) & set("MG"))
    feature = rng.choice(["larger blocks", "host buffer", None, None])
    if feature == "larger blocks":
        d["block_size"] = 2 * BLOCK_SIZE
    elif feature == "host buffer" and not has_state:
        rng.choice([p, d])["host_buffer"] = True
    return Case(kind, mode, hit, model, [prefill, decode], [p, d])


def case_parameter(seed):
    case = random_case(seed)
    name = "-".join([str(seed), case.kind, case.mode, case.hit])
    return pytest.param(
        case, id=name, marks=[pytest.mark.slow] * (seed >= IN_MAKE_TEST)
    )


@pytest.mark.matrix
@pytest.mark.parametrize("case", [case_parameter(seed) for seed in range(CASES)])
def test_case(pair, case):
    print(case)
    engines = pair(*case.layouts, *case.options, model=case.model)
    length = random.randint(2, 300) if case.hit == "none" else random.choice([128, 192])
    prompt = new_prompt(length)
    engines.assert_serves(prompt)
    if case.hit == "partial":
        engines.assert_serves(new_prompt(length + random.randint(2, 200), start=prompt))
    elif case.hit == "full":
        engines.assert_serves_from_cache(prompt)
