"""The search for group counts, against trying them all."""

import itertools

from hypothesis import given
from hypothesis import strategies as st


@st.composite
def problems(draw):
    stages = draw(st.integers(2, 5))
    held = st.lists(st.integers(0, 8), min_size=stages, max_size=stages).filter(any)
    kinds = []
    for layers in draw(st.lists(held, min_size=2, max_size=3)):
        decode = draw(st.integers(1, 200))
        kinds.append((layers, decode, decode + draw(st.integers(0, 200))))
    pages = [draw(st.integers(500, 5000)) for _ in range(stages)]
    default = [draw(st.integers(1, max(layers))) for layers, *_ in kinds]
    return (
        kinds,
        pages,
        default,
        draw(st.sampled_from([0, 512])),
        draw(st.integers(2, 16)),
    )


def judge(kinds, pages, counts):
    """Deal the layers out one by one. Returns the pool, and both capacities."""
    fullest = [0] * len(pages)
    for (layers, *_), count in zip(kinds, counts):
        groups = itertools.cycle(range(count))
        for stage, held in enumerate(layers):
            dealt = [next(groups) for _ in range(held)]
            fullest[stage] = max(fullest[stage], *map(dealt.count, range(count)))
    blocks = min(room // most for room, most in zip(pages, fullest) if most)
    needs = (sum(k[i] * n for k, n in zip(kinds, counts)) for i in (1, 2))
    return blocks, *(blocks / need for need in needs)


@given(problems())
def test_never_below_the_default_and_near_the_best(load, problem):
    kinds, pages, default, min_blocks, cap = problem
    search = load("v1/core/pp_group_search.py")
    layer_kinds = [search.LayerKind(*kind) for kind in kinds]
    chosen = search.choose_group_counts(layer_kinds, pages, default, min_blocks, cap)
    blocks, *floor = judge(kinds, pages, default)

    def is_allowed(counts):
        least = [min(blocks, min_blocks), *floor]
        enough = all(a >= b for a, b in zip(judge(kinds, pages, counts), least))
        return enough and (sum(counts) <= cap or list(counts) == default)

    assert is_allowed(chosen)
    everything = itertools.product(*(range(1, max(k[0]) + 1) for k in kinds))
    best = max(judge(kinds, pages, c)[1] for c in filter(is_allowed, everything))
    assert judge(kinds, pages, chosen)[1] >= 0.98 * best - 1e-9
