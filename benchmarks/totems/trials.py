"""The totem benchmark's trials: each generates and scores one video of one totem."""

import math
import random
from functools import cache
from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor

from temporal_id.cli.diffusers_backend.backend import Job
from temporal_id.cli.diffusers_backend.models import SamplingConfig, WanModel
from temporal_id.cli.encoders import load_encoder
from temporal_id.core.identity.encoder import Identity, IdentityEncoder
from temporal_id.core.memory.bank import DEFAULT_THRESHOLD, MAX_THRESHOLD, Subject
from temporal_id.demo.vae import TIME_STRIDE

from ..demo_model.classifier import Prediction
from ..identity.metrics import Metric, Metrics, compute_motion_metrics
from ..identity.runner import TrialConfig, generate_frames
from .estimator import estimate_attributes
from .model import IMAGE_SIZE, LATENT_FRAMES, load_totem_model, to_cells, to_frames
from .world import (
    FOREGROUND,
    GRID_SIZE,
    HEAD_Y,
    PARTS,
    render_clips,
    sample_colors,
    sample_totem_poses,
)

TRIALS = ("ground-truth", "chaining", "memory", "frozen")


class Totem(NamedTuple):
    """The reference `image` is a profile: it shows the part `near_index`, and not `far_index`."""

    seed: int
    colors: Tensor
    near_index: int
    far_index: int
    image: Tensor

    @classmethod
    def from_seed(cls, seed: int) -> Self:
        colors = sample_colors(1, torch.Generator().manual_seed(seed))
        sign = (-1) ** seed
        near_index, far_index = map(PARTS.index, ("left", "right")[::sign])
        x = GRID_SIZE * random.Random(seed).uniform(0.3, 0.7)
        pose = torch.tensor([[[x, HEAD_Y, sign * math.pi / 2]]])
        image = to_frames(render_clips(colors, pose)[0])[0]
        return cls(seed, colors[0], near_index, far_index, image)


@cache
def load_models(weights_path: Path) -> tuple[WanModel, IdentityEncoder]:
    return load_totem_model(weights_path), load_encoder()


def generate_cells(weights_path: Path, name: str, config: TrialConfig, totem: Totem) -> Tensor:
    """Return each latent's cells. Chaining gets the image as its first frame, and has no bank."""
    model, encoder = load_models(weights_path)
    subject = None
    if name != "chaining":
        threshold = DEFAULT_THRESHOLD if name == "memory" else MAX_THRESHOLD
        subject = Subject.from_identity(Identity.from_images(encoder, [totem.image]), threshold)
    window_length = config.schedule.window_length
    job = Job(
        "",
        SamplingConfig(IMAGE_SIZE, IMAGE_SIZE, window_length, config.steps, cfg=1.0),
        seed=totem.seed,
        strength=config.strength,
        settings=config.settings,
        start_image=totem.image if subject is None else None,
    )
    return to_cells(generate_frames(model, job, config.schedule, subject)[::TIME_STRIDE])


def score_cells(cells: Tensor, totem: Totem) -> Metrics:
    """Return RGB distances in the last third. The far side's target is its first color."""
    prediction, near, far = estimate_attributes(cells), totem.near_index, totem.far_index
    in_last_third = torch.arange(len(cells)) >= len(cells) * 2 // 3
    is_scored = prediction.label_visibility & in_last_third[:, None]
    expected = totem.colors[FOREGROUND].clone()
    far_colors = prediction.labels[prediction.label_visibility[:, far] & ~in_last_third, far]
    if len(far_colors):
        expected[far] = far_colors[0]
    else:
        is_scored[:, far] = False
    errors = (prediction.labels - expected).norm(dim=2)
    in_reference = torch.arange(len(expected)) != far
    # Within 60° of the reference's yaw, as a third of the world's frames are.
    faces_reference = (-1) ** totem.seed * prediction.poses[:, 2].sin() > 0.5
    per_frame = Prediction(*(field.repeat_interleave(TIME_STRIDE, dim=0) for field in prediction))
    return {
        "error": Metric.from_samples(errors[is_scored & in_reference]),
        "near side": Metric.from_samples(errors[is_scored[:, near], near]),
        "far side": Metric.from_samples(errors[is_scored[:, far], far]),
        "reference side in view": Metric.from_samples(faces_reference[prediction.present]),
        "background drift": Metric.from_samples(compute_background_drift(cells)[in_last_third]),
    } | compute_motion_metrics(per_frame)


def compute_background_drift(cells: Tensor) -> Tensor:
    """Return each frame's RGB distance from the first window, on the top and bottom rows."""
    colors = cells[:, :, [0, -1]].median(3).values
    return (colors - colors[:LATENT_FRAMES].mean(0)).norm(dim=1).mean(1)


@torch.inference_mode()
def run_trial(weights_path: Path, name: str, config: TrialConfig, seed: int) -> Metrics:
    totem = Totem.from_seed(seed)
    if name == "ground-truth":
        poses = sample_totem_poses(config.schedule.frame_count, random.Random(seed))
        cells = render_clips(totem.colors[None], poses[None])[0]
    else:
        cells = generate_cells(weights_path, name, config, totem)
    return score_cells(cells, totem)
