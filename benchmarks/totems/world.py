"""The totem world: pixel-art figures of four flat colors, which sway sideways while they spin."""

import math
import random

import torch
from einops import einsum
from torch import Tensor

GRID_SIZE = 24
HEAD_Y = 5.0
HALF_WIDTH = 6.0
# Each band's top and bottom, in cells below the head's center.
HEAD, COLLAR, BODY, BASE = (-2.5, 2.5), (2.5, 5.5), (5.5, 12.5), (12.5, 16.5)
# The rows of a `colors` tensor. Each side is half of the body, and a profile shows only one.
PARTS = ("head", "base", "left", "right", "sky", "ground")
FOREGROUND, BACKGROUND = slice(0, 4), slice(4, 6)


def sample_colors(count: int, generator: torch.Generator | None = None) -> Tensor:
    """Return [count, part, rgb]: uniform colors for the figure, and grayish background colors."""
    colors = torch.rand(count, len(PARTS), 3, generator=generator)
    colors[:, BACKGROUND] = 0.35 + 0.3 * colors[:, BACKGROUND]
    return colors


def _sample_angles(frame_count: int, rng: random.Random) -> Tensor:
    phase = rng.uniform(0, math.tau)
    velocity = rng.choice((-1, 1)) * rng.uniform(0.2, 0.5)
    return phase + velocity * torch.arange(frame_count)


def sample_totem_poses(frame_count: int, rng: random.Random) -> Tensor:
    """Return [frame, (x, y, yaw)], with the head's center in cells."""
    x = GRID_SIZE / 2 + (GRID_SIZE / 2 - HALF_WIDTH) * _sample_angles(frame_count, rng).sin()
    return torch.stack([x, torch.full_like(x, HEAD_Y), _sample_angles(frame_count, rng)], dim=1)


def compute_coverage(poses: Tensor, width: int = GRID_SIZE) -> tuple[Tensor, Tensor]:
    """Return the coverage [frame, part, y, x] of each part, and that of the white collar.

    The collar is white on the left side and black on the right, which identifies the sides.
    """
    x, y, yaw = poses.T[..., None, None]
    cell_centers = torch.arange(GRID_SIZE) + 0.5
    dx, dy = torch.arange(width) + 0.5 - x, cell_centers[:, None] - y

    def to_alpha(margin: Tensor) -> Tensor:
        return (margin + 0.5).clamp(0, 1)

    def render_band(rows: tuple[float, float], half_width: float) -> Tensor:
        return to_alpha(dy - rows[0]) * to_alpha(rows[1] - dy) * to_alpha(half_width - dx.abs())

    head, base = render_band(HEAD, HALF_WIDTH - 2), render_band(BASE, HALF_WIDTH - 1)
    collar, body = render_band(COLLAR, HALF_WIDTH), render_band(BODY, HALF_WIDTH)
    left = to_alpha((HALF_WIDTH + 0.5) * yaw.sin() - dx * yaw.cos().sign())
    background = 1 - head - collar - body - base
    gradient = cell_centers[:, None] / GRID_SIZE
    sky, ground = background * (1 - gradient), background * gradient
    parts = [head, base, body * left, body * (1 - left), sky, ground]
    return torch.stack(parts, dim=1), (collar * left)[:, None]


def render_clips(colors: Tensor, poses: Tensor) -> Tensor:
    """Return [clip, frame, rgb, y, x] at one pixel per cell, for `poses` [clip, frame, 3]."""
    coverage, white = compute_coverage(poses.flatten(0, 1))
    coverage, white = coverage.unflatten(0, poses.shape[:2]), white.unflatten(0, poses.shape[:2])
    return white + einsum(coverage, colors, "n t part y x, n part c -> n t c y x")
