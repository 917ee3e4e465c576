"""`temporal-id benchmark`: identity and motion on any Wan checkpoint, beside plain chaining."""

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean, stdev

import torch
from torch import Tensor

from ...core.evaluation.report import LABELS, Report
from ...core.identity.verdict import compute_mean
from ...core.image_ops import quantize_image
from ...core.pipeline import GenerationOptions
from .generate import GenerationRun, prepare_generation


def _generate_frames(generation: GenerationRun) -> Iterator[tuple[float, Tensor]]:
    """Yield each frame's timestamp and 8-bit pixels."""
    with generation.generate_chunks() as chunks:
        for index, frame in enumerate(frame for chunk in chunks for frame in chunk.frames):
            yield index / generation.schedule.fps, quantize_image(frame)


def _compute_scores(generation: GenerationRun, seed: int) -> dict[str, float | None]:
    generation = replace(generation, job=replace(generation.job, seed=seed))
    subject, frames = generation.subject, _generate_frames(generation)
    report = Report.from_frames(subject.identity, frames, written=subject.bank.gallery.written)
    similarities, label = report.get_values(report.identity_key), LABELS[report.identity_key]
    third = max(1, len(similarities) // 3)
    return {
        f"{label}, first third": compute_mean(similarities[:third]),
        f"{label}, last third": compute_mean(similarities[-third:]),
        "Detection rate": report.get_coverage(report.identity_key),
        "Motion": compute_mean(report.get_values("motion")),
    }


def _format_cell(scores: list[dict[str, float | None]], name: str) -> str:
    """Format the mean and standard error of one metric over the videos that have it."""
    values = [value for video in scores if (value := video[name]) is not None]
    if len(values) < 2:
        return f"{values[0]:.3f}" if values else "absent"
    return f"{fmean(values):.3f} +/- {stdev(values) / len(values) ** 0.5:.3f}"


@torch.inference_mode()
def run(args: Namespace) -> str:
    if args.videos < 1:
        raise ValueError(f"--videos is {args.videos}, but must be at least 1.")
    generation = prepare_generation(args, start_from_reference=True)
    baseline = replace(
        generation,
        job=replace(generation.job, strength=0.0),
        options=GenerationOptions(color_correction=0.0),
        adapters=(),
    )
    seeds = range(args.seed, args.seed + args.videos)
    baseline_scores = [_compute_scores(baseline, seed) for seed in seeds]
    scores = [_compute_scores(generation, seed) for seed in seeds]
    rows = ["| | plain chaining | Temporal-ID |", "|---|---|---|"]
    for name in scores[0]:
        cells = name, _format_cell(baseline_scores, name), _format_cell(scores, name)
        rows.append(f"| {' | '.join(cells)} |")
    return "\n".join(rows)
