"""Measure discontinuities at window boundaries, and color drift, in the demo model's videos."""

import argparse
from collections import defaultdict
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor

from temporal_id.cli.diffusers_backend.backend import DiffusersBackend, Job
from temporal_id.cli.diffusers_backend.models import DEMO_SAMPLING_CONFIG
from temporal_id.core.identity.encoder import Identity
from temporal_id.core.memory.bank import Subject
from temporal_id.core.memory.cast import create_cast
from temporal_id.core.pipeline import (
    Backend,
    GenerationOptions,
    VideoChunk,
    WindowRequest,
    generate_video,
)
from temporal_id.core.video import boundary
from temporal_id.core.video.latents import Latents
from temporal_id.core.video.schedule import WindowSchedule
from temporal_id.core.wan import TIME_STRIDE

from .identity.metrics import (
    Metric,
    Metrics,
    compute_identity_metrics,
    compute_motion_metrics,
    pool_metric,
    print_results,
)
from .identity.runner import build_trial_schedule
from .identity.trials import Case, load_models

CONTRAST_DRIFT, COLOR_DRIFT = 0.02, torch.tensor([1.0, 0, -1.0]) / 255


class DriftingBackend:
    """Replays a video with simulated color drift, which the demo model's backgrounds never have.

    Each window continues in the colors of its overlap frames, and adds contrast and a color cast.
    """

    def __init__(self, backend: Backend, chunks: list[VideoChunk]) -> None:
        self._latents = [chunk.latents for chunk in chunks if chunk.latents]
        self._windows = [backend.decode(latents.video) for latents in self._latents]

    def denoise(self, request: WindowRequest) -> Latents:
        self._request = request
        return self._latents[request.window.index]

    def decode(self, latents: Tensor) -> Tensor:
        index, overlap_frames = self._request.window.index, self._request.overlap_frames
        frames = self._windows[index].clone()
        if overlap_frames is None:
            return frames
        # Fit the affine color transform from the original overlap to the delivered one.
        original = self._windows[index - 1][-1].flatten(0, 1)
        inputs = F.pad(original, (0, 1), value=1).double()
        targets = (overlap_frames[-1].flatten(0, 1) - original).double()
        gram = inputs.T @ inputs + 1e-3 * torch.eye(4)
        transform = torch.linalg.solve(gram, inputs.T @ targets).float()
        frames += frames @ transform[:3] + transform[3]
        progress = torch.linspace(0, 1, len(frames)).view(-1, 1, 1, 1)
        return (frames + progress * (CONTRAST_DRIFT * (frames - 0.5) + COLOR_DRIFT)).clamp(0, 1)


def compute_frame_differences(frames: Tensor, schedule: WindowSchedule) -> Metrics:
    """In 8-bit levels. A boundary is the first latent frame after a window's overlap."""
    differences = 255 * frames.diff(dim=0).abs().mean((1, 2, 3))
    indices = torch.arange(len(differences))
    offsets = indices % schedule.stride + 1 - schedule.overlap
    has_overlap = indices >= schedule.stride
    at_boundary = has_overlap & (offsets >= 0) & (offsets < TIME_STRIDE)
    in_overlap = has_overlap & (offsets < 0)
    return {
        "difference at boundaries": Metric.from_samples(differences[at_boundary]),
        "difference in overlaps": Metric.from_samples(differences[in_overlap]),
        "difference elsewhere": Metric.from_samples(differences[~(at_boundary | in_overlap)]),
    }


def compute_drift(frames: Tensor, schedule: WindowSchedule) -> Metrics:
    """From the first window to the last third, in 8-bit levels. Medians exclude the subject."""
    early, late = 255 * frames[: schedule.window_length], 255 * frames[len(frames) * 2 // 3 :]
    background = (late.median(0).values - early.median(0).values).norm(dim=-1).median()
    mean_color = (late.mean((0, 1, 2)) - early.mean((0, 1, 2))).norm()
    return {
        "background drift": Metric(float(background), 1),
        "mean color drift": Metric(float(mean_color), 1),
    }


def generate_variants(
    case: Case, schedule: WindowSchedule, steps: int
) -> dict[str, list[VideoChunk]]:
    models, image = load_models(), case.render_image(case.scene)
    sampling_config = DEMO_SAMPLING_CONFIG._replace(steps=steps)
    job = Job(case.prompt, sampling_config, seed=case.seed, start_image=image)
    backend = DiffusersBackend(models.generator, job)
    subject = Subject.from_identity(Identity.from_images(models.encoder, [image]))
    uncorrected = GenerationOptions(color_correction=0)
    with patch.object(boundary, "CORRELATION", 0.0):
        videos = {"chaining": list(generate_video(backend, schedule, (), uncorrected))}
    videos["no memory"] = list(generate_video(backend, schedule))
    videos["defaults"] = list(generate_video(backend, schedule, create_cast(subject)))
    drifting = DriftingBackend(backend, videos["defaults"])
    videos["drifting"] = list(generate_video(drifting, schedule, (), uncorrected))
    videos["drifting, corrected"] = list(generate_video(drifting, schedule))
    return videos


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--characters", type=int, default=8)
    parser.add_argument("--windows", type=int, default=24)
    parser.add_argument("--steps", type=int, default=DEMO_SAMPLING_CONFIG.steps)
    args = parser.parse_args()

    schedule = build_trial_schedule(args.windows)
    results: dict[str, list[Metrics]] = defaultdict(list)
    for case in map(Case.from_seed, range(args.characters)):
        for name, chunks in generate_variants(case, schedule, args.steps).items():
            frames = torch.cat([chunk.frames for chunk in chunks])
            prediction = load_models().classifier.classify_frames(frames)
            errors = compute_identity_metrics(prediction, case.character, case.yaw)
            metrics = compute_frame_differences(frames, schedule) | compute_drift(frames, schedule)
            metrics["character color error"] = errors["colors"]
            results[name].append(metrics | compute_motion_metrics(prediction))

    print_results(results)
    print("\nDifference at boundaries / elsewhere:")
    for name, videos in results.items():
        at_boundaries = pool_metric(videos, "difference at boundaries")
        print(f"{name}: {at_boundaries / pool_metric(videos, 'difference elsewhere'):.2f}")


if __name__ == "__main__":
    main()
