"""Timing, and Markdown tables of results."""

import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

# A row's label, and its cells by column name.
type Row = tuple[str, dict[str, str]]


class Timing(NamedTuple):
    """`cpu_seconds` is summed over threads, and is insensitive to other load on the machine."""

    cpu_seconds: float
    wall_seconds: float


def measure_time(function: Callable[[], object], repeats: int) -> Timing:
    """Return the minimum times of `repeats` calls, including their asynchronous CUDA work."""
    cpu_times, wall_times = [], []
    for _ in range(repeats):
        cpu_start, wall_start = time.process_time(), time.perf_counter()
        function()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        cpu_times.append(time.process_time() - cpu_start)
        wall_times.append(time.perf_counter() - wall_start)
    return Timing(min(cpu_times), min(wall_times))


def print_table(title: str, rows: Iterable[Row]) -> None:
    """Print each row as soon as it is produced. The first row's keys are the column names."""
    for index, (label, cells) in enumerate(rows):
        if index == 0:
            print(f"\n| {title} | {' | '.join(cells)} |")
            print("|---" * (len(cells) + 1) + "|")
        print(f"| {label} | {' | '.join(cells.values())} |", flush=True)
