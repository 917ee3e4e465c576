"""A recognition model for the cartoon world, which replaces ArcFace in an adapter's face loss.

It shares no weights with the attribute classifier, which scores the result.
"""

import random
import warnings
from itertools import pairwise
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from temporal_id.core.identity.alignment import CROP_SIZE, TEMPLATE, crop_aligned_faces
from temporal_id.demo.world.character import CLASS_COUNTS, compute_label_visibility
from temporal_id.demo.world.renderer import render_frames

from .classifier import is_in_view
from .dataset import sample_clips
from .trainer import train_model

INPUT_SIZE, STAGE_CHANNELS = 48, (24, 48, 96)
FRAMES_PER_BATCH, CROPS_PER_FRAME = 12, 4
# Marks are small and seldom visible, so they need a larger loss weight than the colors.
LABEL_WEIGHTS = torch.tensor(
    [{"mole": 6.0, "earring": 3.0, "flower": 3.0}.get(name, 1.0) for name in CLASS_COUNTS._fields]
)


def _build_model() -> nn.Sequential:
    layers: list[nn.Module] = []
    for previous_channels, channels in pairwise((3, *STAGE_CHANNELS)):
        for in_channels, stride in ((previous_channels, 2), (channels, 1)):
            conv = nn.Conv2d(in_channels, channels, 3, stride, padding=1, bias=False)
            layers += conv, nn.BatchNorm2d(channels), nn.ReLU()
    # Average pooling would dilute the small marks.
    head = nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(STAGE_CHANNELS[-1], sum(CLASS_COUNTS))
    return nn.Sequential(*layers, *head)


def _compute_target_embedding(labels: Tensor, yaw: Tensor) -> Tensor:
    """Concatenate each label's centered one-hot vector, or zeros where the pose hides the label."""
    visibility, parts = compute_label_visibility(yaw), []
    for index, class_count in enumerate(CLASS_COUNTS):
        centered = F.one_hot(labels[:, index], class_count) - 1 / class_count
        parts.append(centered * visibility[:, index, None])
    return torch.cat(parts, dim=1)


def _sample_crops(frames: Tensor, poses: Tensor) -> Tensor:
    """Return jittered crops of the figure, blurred and noised like partly denoised frames."""
    count = len(frames)
    sizes = 52 + 28 * torch.rand(count, 1, 1)
    centers = poses[:, :2] + torch.tensor([0, 8]) + 5 * torch.randn(count, 2)
    landmarks = centers[:, None] + sizes * (TEMPLATE / CROP_SIZE - 0.5)
    crops = crop_aligned_faces(frames.permute(0, 2, 3, 1), landmarks, INPUT_SIZE).permute(
        0, 3, 1, 2
    )
    blur_fraction, noise_fraction = torch.rand(2, count, 1, 1, 1)
    blurred = F.avg_pool2d(crops, 3, 1, 1, count_include_pad=False)
    return crops.lerp(blurred, blur_fraction) + 0.08 * noise_fraction * torch.randn_like(crops)


def train_recognizer(steps: int, path: Path) -> None:
    """Train the model, and export it in insightface's format: ONNX, with RGB input in -1..1."""
    torch.manual_seed(0)
    model = _build_model().to(memory_format=torch.channels_last)

    def compute_loss(rng: random.Random) -> Tensor:
        labels, poses, scenes = sample_clips(FRAMES_PER_BATCH, 1, rng).flatten_frames()
        batch = render_frames(labels, poses, scenes).frames, labels, poses
        frames, labels, poses = (x.repeat_interleave(CROPS_PER_FRAME, dim=0) for x in batch)
        target = _compute_target_embedding(labels, poses[:, 2]) * is_in_view(poses)[:, None]
        crops = _sample_crops(frames, poses).contiguous(memory_format=torch.channels_last)
        errors = (model(2 * crops - 1).float() - target).square().mean(0)
        return (errors * LABEL_WEIGHTS.repeat_interleave(torch.tensor(CLASS_COUNTS))).sum()

    train_model(model, compute_loss, steps, 4e-3, path.with_suffix(".pt"))
    with warnings.catch_warnings():
        # The dynamo exporter would need onnxscript.
        warnings.simplefilter("ignore", DeprecationWarning)
        torch.onnx.export(model, (torch.zeros(1, 3, INPUT_SIZE, INPUT_SIZE),), path, dynamo=False)
