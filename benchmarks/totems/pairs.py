"""The totem world at twice the width, with one or two figures, and the model that draws it."""

import argparse
import logging
import math
import random
from pathlib import Path

import torch
from einops import einsum
from safetensors.torch import load_file, save_file
from torch import Tensor

from temporal_id.cli.diffusers_backend.models import WanModel, build_transformer_model
from temporal_id.demo.config import DEVICE

from ..demo_model.trainer import train_model
from ..demo_model.transformer import compile_for_training, get_muon_layers
from .model import (
    CLIP_COUNT,
    LATENT_FRAMES,
    LosslessVae,
    build_totem_transformer,
    compute_flow_loss,
    to_latents,
)
from .world import BACKGROUND, GRID_SIZE, compute_coverage, sample_colors, sample_totem_poses

PAIR_WIDTH = 2 * GRID_SIZE
# The prompt states only the figure count. Its embedding is its index.
PROMPTS = ("one totem", "two totems")
PAIR_PROBABILITY = 0.7
# Radians per latent frame. The figures exchange sides twice per period.
CROSSING_VELOCITY = 0.1
OUT_OF_FRAME_X = -100.0
BATCH_SIZE = {"cpu": 8, "cuda": 128}
TRAINING_STEPS = 3_000


def sample_pair_poses(frame_count: int, rng: random.Random) -> Tensor:
    """Return [figure, frame, (x, y, yaw)]. Each sways in one half, and at times they cross."""
    poses = torch.stack([sample_totem_poses(frame_count, rng) for _ in range(2)])
    phase = rng.uniform(0, math.tau) + CROSSING_VELOCITY * torch.arange(frame_count)
    side = (3 * phase.cos()).tanh()
    poses[..., 0] += GRID_SIZE / 2 * (1 + torch.stack([side, -side]))
    return poses


def render_pairs(colors: Tensor, poses: Tensor) -> Tensor:
    """Return [clip, frame, rgb, y, x] for `colors` and `poses` [clip, figure, ...].

    A later figure occludes an earlier one. The background colors are the first figure's.
    """
    clips = None
    for figure_colors, figure_poses in zip(colors.unbind(1), poses.unbind(1), strict=True):
        maps = compute_coverage(figure_poses.flatten(0, 1), PAIR_WIDTH)
        coverage, white = (x.unflatten(0, figure_poses.shape[:2]) for x in maps)
        if clips is not None:
            white = white + clips * coverage[:, :, BACKGROUND].sum(2, keepdim=True)
            coverage[:, :, BACKGROUND] = 0
        clips = white + einsum(coverage, figure_colors, "n t part y x, n part c -> n t c y x")
    assert clips is not None
    return clips


def train_pair_model(initial_weights: Path, steps: int, checkpoint: Path) -> dict[str, Tensor]:
    """Continue the one-totem model's `initial_weights` up to `steps`, and return the weights."""
    model, rng = build_totem_transformer(), random.Random("pairs")
    model.load_state_dict(load_file(initial_weights))
    batch_size = BATCH_SIZE[DEVICE]
    poses = torch.stack([sample_pair_poses(LATENT_FRAMES, rng) for _ in range(CLIP_COUNT)])
    poses = poses.to(DEVICE)

    def compute_loss(_: random.Random) -> Tensor:
        with torch.device(DEVICE), torch.autocast(DEVICE, enabled=False):
            colors = sample_colors(2 * batch_size).unflatten(0, (batch_size, 2))
            batch_poses = poses[torch.randint(CLIP_COUNT, (batch_size,))]
            is_pair = torch.rand(batch_size) < PAIR_PROBABILITY
            batch_poses[~is_pair, 1, :, 0] = OUT_OF_FRAME_X
            clean = to_latents(render_pairs(colors, batch_poses))
        return compute_flow_loss(model, clean, is_pair.float().view(-1, 1, 1))

    with compile_for_training(model, DEVICE):
        train_model(model, compute_loss, steps, 2e-3, checkpoint, get_muon_layers(model))
    return model.state_dict()


def load_pair_model(weights_path: Path) -> WanModel:
    transformer = build_totem_transformer()
    transformer.load_state_dict(load_file(weights_path))

    def encode_prompt(prompt: str) -> Tensor:
        return torch.full((1, 1, 1), float(prompt == PROMPTS[1]))

    return build_transformer_model(transformer, LosslessVae(), encode_prompt)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--work", type=Path, default=Path("checkpoints"), help="directory of totems.safetensors"
    )
    parser.add_argument("--training-steps", type=int, default=TRAINING_STEPS)
    args = parser.parse_args()
    logging.basicConfig(level=logging.INFO)
    initial_weights = args.work / "totems.safetensors"
    if not initial_weights.exists():
        parser.error(f"{initial_weights} does not exist. Run `python -m benchmarks.totems` first.")
    weights = train_pair_model(initial_weights, args.training_steps, args.work / "pairs.pt")
    save_file(weights, args.work / "pairs.safetensors")


if __name__ == "__main__":
    main()
