"""The attribute classifier, which scores the demo's benchmarks.

A small network predicts a frame's pose and labels. The frame is *well formed* if it is close to a
rendering of that prediction.
"""

from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from einops import einsum, rearrange
from safetensors.torch import load_file
from torch import Tensor, nn

from temporal_id.demo.vae import COLOR_MEAN, COLOR_SCALE, ResidualBlock, conv3x3
from temporal_id.demo.world.animation import HEIGHT, STANDING_Y, WIDTH
from temporal_id.demo.world.character import CLASS_COUNTS, compute_label_visibility
from temporal_id.demo.world.renderer import SCENES, render_frames

CLASSIFIER_FILE = Path(__file__).with_name("classifier.safetensors")
# The largest mean color difference from the rendering, over the figure, in a well-formed frame.
# It accepts 99% of true frames after the VAE, and 5% of those with the head's top half shifted.
MAX_RENDER_ERROR = 0.07


def is_in_view(poses: Tensor) -> Tensor:
    """Return whether the head and part of the shirt are inside the frame and above the wall."""
    x, y, _ = poses.unbind(-1)
    return (x > 20) & (x < WIDTH - 20) & (y < STANDING_Y + 12)


class ClassifierOutput(NamedTuple):
    """Each field is [frame, ...]."""

    presence_logits: Tensor
    center: Tensor
    direction: Tensor
    scene_logits: Tensor
    label_logits: list[Tensor]


class Prediction(NamedTuple):
    """Each field is [frame, ...]. `label_visibility` [frame, label] depends on the pose."""

    present: Tensor
    well_formed: Tensor
    poses: Tensor
    labels: Tensor
    label_visibility: Tensor


class AttributeClassifier(nn.Module):
    """Submodule attribute names are the keys of `CLASSIFIER_FILE`."""

    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(3, 32, 6, stride=4, padding=1),
            nn.SiLU(),
            conv3x3(32, 64, stride=2),
            *(ResidualBlock(64, dilation) for dilation in (1, 1, 2, 1)),
            nn.GroupNorm(1, 64),
        )
        self.heat = nn.Conv2d(64, 4, 1)
        self.output_sizes = [1, 2, 2, len(SCENES), *CLASS_COUNTS]
        self.answers = nn.Sequential(
            nn.Linear(4 * 64, 192), nn.SiLU(), nn.Linear(192, sum(self.output_sizes))
        )

    def forward(self, images: Tensor) -> ClassifierOutput:
        features = self.features((images - COLOR_MEAN) * COLOR_SCALE)
        heatmaps = self.heat(features).float().flatten(2).softmax(-1)
        heatmaps = heatmaps.unflatten(2, features.shape[2:])
        pooled = einsum(heatmaps, features.float(), "n h y x, n c y x -> n h c").flatten(1)
        outputs = self.answers(pooled).float().split(self.output_sizes, 1)
        presence_logits, offset, direction, scene_logits, *label_logits = outputs
        # The first heatmap's soft argmax locates the head.
        x = (heatmaps[:, 0].sum(1) * torch.arange(4, WIDTH, 8)).sum(1)
        y = (heatmaps[:, 0].sum(2) * torch.arange(4, HEIGHT, 8)).sum(1)
        center = torch.stack([x, y], dim=1) + offset
        return ClassifierOutput(
            presence_logits[:, 0], center, direction, scene_logits, label_logits
        )

    @torch.no_grad()
    def classify_frames(self, frames: Tensor) -> Prediction:
        """Classify `frames` [frame, y, x, rgb]."""
        images = rearrange(frames, "n y x c -> n c y x")
        output: ClassifierOutput = self(images)
        yaw = torch.atan2(*output.direction.unbind(1))
        poses = torch.cat([output.center, yaw[:, None]], dim=1)
        labels = torch.stack([logits.argmax(1) for logits in output.label_logits], dim=1)

        rendered = render_frames(labels, poses, output.scene_logits.argmax(1))
        # The blur tolerates an outline that is off by one pixel.
        difference = F.avg_pool2d(images - rendered.frames, 3, 1, 1).abs().mean(1, keepdim=True)
        area = rendered.mask.sum((1, 2, 3)).clamp(min=1)
        render_error = (difference * rendered.mask).sum((1, 2, 3)) / area

        present = output.presence_logits > 0
        well_formed = present & (render_error < MAX_RENDER_ERROR)
        visibility = compute_label_visibility(yaw) & present[:, None]
        return Prediction(present, well_formed, poses, labels, visibility)


def load_classifier() -> AttributeClassifier:
    classifier = AttributeClassifier()
    classifier.load_state_dict(load_file(CLASSIFIER_FILE))
    return classifier.eval().requires_grad_(False)
