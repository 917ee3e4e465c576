"""What the demo's and the totems' identity benchmarks share: options, generation and workers."""

import argparse
import json
import multiprocessing
from collections.abc import Callable, Collection
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from temporal_id.cli.diffusers_backend.backend import DiffusersBackend, Job
from temporal_id.cli.diffusers_backend.models import WanModel
from temporal_id.core.memory.bank import Subject
from temporal_id.core.memory.cast import create_cast
from temporal_id.core.memory.settings import MemorySettings
from temporal_id.core.pipeline import GenerationOptions, generate_video
from temporal_id.core.video.schedule import WindowSchedule, build_schedule
from temporal_id.demo.config import STEPS, WINDOW_FRAMES

from .metrics import Metrics, pool_metric, print_motion_targets, print_results


@dataclass(frozen=True)
class TrialConfig:
    schedule: WindowSchedule
    steps: int = STEPS
    strength: float = 1.0
    settings: MemorySettings = field(default_factory=MemorySettings)


def build_trial_schedule(window_count: int, window_length: int = WINDOW_FRAMES) -> WindowSchedule:
    """Return a schedule of exactly `window_count` windows, with the default overlap."""
    single = build_schedule(1, 1, window_length)
    frame_count = single.overlap + window_count * single.stride
    return WindowSchedule(frame_count, single.window_length, single.overlap)


def generate_frames(
    model: WanModel, job: Job, schedule: WindowSchedule, subject: Subject | None
) -> Tensor:
    """Without a `subject` this is the chaining baseline, which has no color correction either."""
    options = GenerationOptions(color_correction=float(subject is not None))
    chunks = generate_video(DiffusersBackend(model, job), schedule, create_cast(subject), options)
    return torch.cat([chunk.frames for chunk in chunks])


def build_parser(description: str | None, trials: Collection[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--characters", type=int, default=32, help="videos per trial")
    parser.add_argument("--windows", type=int, default=12, help="windows per video")
    parser.add_argument("--window", type=int, default=WINDOW_FRAMES, help="frames per window")
    parser.add_argument("--steps", type=int, default=STEPS, help="sampling steps")
    parser.add_argument("--strength", type=float, default=1.0, help="memory strength")
    parser.add_argument("--settings", type=json.loads, default={}, help="MemorySettings, as JSON")
    parser.add_argument("--trials", nargs="+", choices=trials, default=list(trials))
    parser.add_argument("--workers", type=int, default=2, help="single-threaded processes")
    return parser


def create_worker_pool(worker_count: int) -> ProcessPoolExecutor:
    """Return a pool of single-threaded processes."""
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(worker_count, context, torch.set_num_threads, (1,))


def run_benchmark(
    args: argparse.Namespace, run_trial: Callable[[str, TrialConfig, int], Metrics]
) -> None:
    """Call `run_trial(name, config, seed)` for each trial and character, and print the results."""
    schedule = build_trial_schedule(args.windows, args.window)
    config = TrialConfig(schedule, args.steps, args.strength, MemorySettings(**args.settings))
    results, seeds = {}, range(args.characters)
    with create_worker_pool(args.workers) as pool:
        for name in args.trials:
            results[name] = list(pool.map(partial(run_trial, name, config), seeds))
    print_results(results)
    if {"ground-truth", "chaining", "memory"} <= results.keys():
        ratio = pool_metric(results["memory"], "error") / pool_metric(results["chaining"], "error")
        print(f"\nerror is {ratio:.2f} of chaining's; the target is at most 0.25")
        print_motion_targets(results)
