"""Trains the attribute classifier on rendered frames and on noisy VAE reconstructions of them."""

import random
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from temporal_id.demo.vae import DemoVae
from temporal_id.demo.world.character import CLASS_COUNTS, compute_label_visibility

from .classifier import AttributeClassifier, is_in_view
from .dataset import compiled_render, sample_clips
from .trainer import train_model

BATCH_SIZE = 24


@torch.compile
def _compute_loss(
    classifier: AttributeClassifier, frames: Tensor, labels: Tensor, poses: Tensor, scenes: Tensor
) -> Tensor:
    output, present, yaw = classifier(frames), is_in_view(poses), poses[:, 2]
    direction = torch.stack([yaw.sin(), yaw.cos()], dim=1)
    label_losses = []
    for index, logits in enumerate(output.label_logits):
        label_losses.append(F.cross_entropy(logits, labels[:, index], reduction="none"))
    character_loss = (
        0.3 * F.smooth_l1_loss(output.center, poses[:, :2], reduction="none").sum(1)
        + 2 * F.smooth_l1_loss(output.direction, direction, reduction="none", beta=0.1).sum(1)
        + (torch.stack(label_losses, dim=1) * compute_label_visibility(yaw)).sum(1)
    )
    return (
        F.binary_cross_entropy_with_logits(output.presence_logits, present.float())
        + F.cross_entropy(output.scene_logits, scenes)
        + (character_loss * present).mean()
    )


@torch.compile
@torch.no_grad()
def _degrade_frames(vae: DemoVae, frames: Tensor) -> Tensor:
    """Replace every second frame with its reconstruction from a noised latent."""
    latents = vae.encoder(frames[::2].contiguous(memory_format=torch.channels_last))
    noise = 0.4 * torch.rand(len(latents), 1, 1, 1) * torch.randn_like(latents)
    reconstructions = vae.decoder(latents + noise).clamp(0, 1)
    return torch.stack([reconstructions, frames[1::2]], dim=1).flatten(0, 1)


def train_classifier(
    classifier: AttributeClassifier, vae: DemoVae, steps: int, checkpoint: Path
) -> None:
    def compute_loss(rng: random.Random) -> Tensor:
        _, poses, scenes = sample_clips(BATCH_SIZE, 1, rng).flatten_frames()
        # The classifier scores held-out characters, so it trains on all labels.
        labels = torch.stack([torch.randint(count, (BATCH_SIZE,)) for count in CLASS_COUNTS], dim=1)
        frames = _degrade_frames(vae, compiled_render(labels, poses, scenes).frames)
        return _compute_loss(classifier, frames, labels, poses, scenes)

    train_model(classifier, compute_loss, steps, 2e-3, checkpoint)
