"""What the manual says of vLLM's `--pp-microbatch-min-tokens`."""

from testbed.sim.pair import new_prompt


def steps(engine, count):
    for _ in range(count):
        engine.submit(new_prompt(256), max_tokens=1)
    sizes, run = [], engine.executor._run_model
    engine.executor._run_model = lambda step: (
        sizes.append(step.total_num_scheduled_tokens) or run(step)
    )
    while engine.is_busy():
        engine.step()
    return [size for size in sizes if size]


def test_only_a_light_load_gets_smaller_chunks(start):
    def engine(floor):
        return start("1x2", role=None, blocks=128, pp_microbatch_min_tokens=floor)

    assert (steps(engine(0), 1), steps(engine(64), 1)) == ([256], [128, 64, 64])
    assert steps(engine(0), 8)[:7] == steps(engine(64), 8)[:7] == [256] * 7
