"""Identity and motion metrics from a classifier's predictions, and their pooling over videos."""

import math
import random
from typing import NamedTuple, Self

import torch
from torch import Tensor

from temporal_id.demo.world.character import Character, compute_label_visibility

from ..demo_model.classifier import Prediction
from ..measurement import print_table

IS_COLOR_LABEL = torch.tensor([name in ("hair", "skin", "shirt") for name in Character._fields])
JEWEL_INDICES = [Character._fields.index(name) for name in ("earring", "flower")]
# Motion is measured over this many frames, so that the classifier's jitter does not dominate.
MOTION_STRIDE = 4
# The far side's expected label is the mode of its first this many observations.
FAR_SIDE_OBSERVATIONS = 4
MOTION_METRICS = ("motion", "turning", "presence", "well formed")


class Metric(NamedTuple):
    """A sum and a sample count, so that videos can be pooled."""

    total: float
    sample_count: int

    @classmethod
    def from_samples(cls, samples: Tensor) -> Self:
        return cls(float(samples.sum()), len(samples))


# One video's metrics by name.
type Metrics = dict[str, Metric]


def compute_motion_metrics(prediction: Prediction) -> Metrics:
    """Return motion in pixels per frame, turning in degrees per frame, and two frame fractions."""
    poses, present = prediction.poses, prediction.present
    deltas = poses[MOTION_STRIDE:] - poses[:-MOTION_STRIDE]
    deltas = deltas[present[MOTION_STRIDE:] & present[:-MOTION_STRIDE]]
    yaw_deltas = (deltas[:, 2] + math.pi).remainder(math.tau) - math.pi
    return {
        "motion": Metric.from_samples(deltas[:, :2].norm(dim=1) / MOTION_STRIDE),
        "turning": Metric.from_samples(yaw_deltas.abs().rad2deg() / MOTION_STRIDE),
        "presence": Metric.from_samples(present),
        "well formed": Metric.from_samples(prediction.well_formed[present]),
    }


def compute_identity_metrics(
    prediction: Prediction, character: Character, reference_yaw: float, span: slice | None = None
) -> Metrics:
    """Return the fraction of visible labels that are wrong in `span` (default: the last third).

    Labels that the reference image shows are compared with it. The jewel on its far side is
    compared with its first appearance in the video.
    """
    in_reference = compute_label_visibility(torch.tensor(reference_yaw))
    in_span = torch.zeros_like(prediction.present)
    in_span[span or slice(len(in_span) * 2 // 3, None)] = True
    is_scored = prediction.label_visibility & in_span[:, None]
    is_wrong = prediction.labels != torch.tensor(character)
    near, far = JEWEL_INDICES if in_reference[JEWEL_INDICES[0]] else reversed(JEWEL_INDICES)

    far_labels = prediction.labels[prediction.label_visibility[:, far] & ~in_span, far]
    is_far_wrong = torch.empty(0)
    if len(far_labels) >= FAR_SIDE_OBSERVATIONS:
        expected = far_labels[:FAR_SIDE_OBSERVATIONS].mode().values
        is_far_wrong = prediction.labels[is_scored[:, far], far] != expected
    return {
        "error": Metric.from_samples(is_wrong[is_scored & in_reference]),
        "colors": Metric.from_samples(is_wrong[is_scored & in_reference & IS_COLOR_LABEL]),
        "marks": Metric.from_samples(is_wrong[is_scored & in_reference & ~IS_COLOR_LABEL]),
        "near side": Metric.from_samples(is_wrong[is_scored[:, near], near]),
        "far side": Metric.from_samples(is_far_wrong),
    }


def pool_metric(videos: list[Metrics], name: str) -> float:
    """Return the mean of the metric `name` over the samples of all `videos`."""
    sample_count = sum(video[name].sample_count for video in videos)
    return sum(video[name].total for video in videos) / sample_count if sample_count else math.nan


def _format_metric(videos: list[Metrics], name: str) -> str:
    """Format the pooled mean, and its standard error from a bootstrap over videos."""
    rng = random.Random(0)
    resampled = [pool_metric(rng.choices(videos, k=len(videos)), name) for _ in range(500)]
    # A resample is NaN if none of its videos has a sample.
    finite = torch.tensor([mean for mean in resampled if math.isfinite(mean)])
    return f"{pool_metric(videos, name):.3f} ± {float(finite.std()):.3f}" if len(finite) else ""


def print_results(results: dict[str, list[Metrics]]) -> None:
    """Print a column for each trial in `results`, and a row for each metric."""
    rows: dict[str, dict[str, str]] = {}
    for trial, videos in results.items():
        for name in videos[0]:
            cells = rows.setdefault(name, dict.fromkeys(results, ""))
            cells[trial] = _format_metric(videos, name)
    print_table("Metric", rows.items())


def print_motion_targets(results: dict[str, list[Metrics]]) -> None:
    """The memory may deviate from the ground truth by 10 percentage points more than chaining."""
    for name in MOTION_METRICS:
        expected = pool_metric(results["ground-truth"], name)
        deviation = abs(pool_metric(results["memory"], name) / expected - 1)
        limit = abs(pool_metric(results["chaining"], name) / expected - 1) + 0.1
        print(f"{name} is {deviation:.1%} from the ground truth; the target is at most {limit:.1%}")
