"""One long prompt's KV of Llama 70B's shape, between aged pools."""

from collections.abc import Iterator

from benchmarks.race import Course, run_courses
from benchmarks.results import Effort, Result
from benchmarks.rig import LLAMA_70B, TINY

# With unequal TP sizes a page is cut by head, so there are no runs to merge.
PAIRS = [("1x2", "1x2"), ("4x2", "4x2"), ("2x2", "1x4")]


def run(effort: Effort) -> Iterator[Result]:
    model, tokens = effort.pick((LLAMA_70B, 8192), (TINY, 512))
    courses = [
        Course(model, len(model.pattern), tokens, layouts, aging=effort.aging)
        for layouts in effort.pick(PAIRS, PAIRS[-1:])
    ]
    return run_courses(courses, effort, rounds=7)
