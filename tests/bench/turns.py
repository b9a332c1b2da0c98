"""Timing that a machine's drift reaches on all sides alike."""

import statistics
from typing import Callable

from bench.runner import Bench


def in_turns(bench: Bench, runs: int, *works: Callable[[], object]) -> list[float]:
    """The median time of each work, after one untimed round."""
    count = max(1, runs // 3) if bench.quick else runs
    rounds = [[bench.time(work, 1) for work in works] for _ in range(1 + count)]
    return [statistics.median(times) for times in zip(*rounds[1:])]
