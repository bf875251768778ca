"""One long prompt's KV of DeepSeek V4 and of Qwen3.5, between unequal TP sizes."""

from collections.abc import Iterator

from benchmarks import remote, shapes
from benchmarks.race import Course, run_courses
from benchmarks.results import Effort, Result


def run(effort: Effort) -> Iterator[Result]:
    remote.preload("benchmarks.on_hopper")
    models = [(shapes.DEEPSEEK_V4, shapes.LONG), (shapes.QWEN_35, shapes.LONG // 4)]
    courses = [
        Course(
            shape,
            shape.layers,
            effort.pick(tokens, 3000),
            ("4x2", "2x2"),
            shape.family,
            options=shapes.OPTIONS,
        )
        for shape, tokens in effort.pick(models, models[1:])
    ]
    return run_courses(courses, effort, rounds=5)
