"""Measure identity error and motion over a long video, with and without the memory."""

from .runner import build_parser, run_benchmark
from .trials import TRIALS, run_trial

if __name__ == "__main__":
    run_benchmark(build_parser(__doc__, TRIALS).parse_args(), run_trial)
