"""Estimates a totem's pose and colors by least squares, since a frame is linear in its colors."""

import math
from functools import cache

import torch
from torch import Tensor

from ..demo_model.classifier import Prediction
from .world import FOREGROUND, GRID_SIZE, HALF_WIDTH, HEAD_Y, compute_coverage

# The fraction of the variance left by the background that the best template must explain.
PRESENCE_THRESHOLD, WELL_FORMED_THRESHOLD = 0.75, 0.9
# A part is visible where it covers this many cells.
MIN_VISIBLE_CELLS = 22


@cache
def _build_templates() -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the poses that are fully in frame, their coverage, and its inverse Gram matrices."""
    poses = torch.cartesian_prod(
        torch.arange(HALF_WIDTH, GRID_SIZE - HALF_WIDTH + 0.1, 0.5),
        HEAD_Y + torch.arange(-2, 2.1, 0.5),
        torch.arange(-12, 12) * math.tau / 24,
    )
    coverage, white = (x.flatten(2) for x in compute_coverage(poses))
    return poses, coverage, white, torch.linalg.pinv(coverage @ coverage.mT, atol=1e-3)


def estimate_attributes(frames: Tensor) -> Prediction:
    """Fit `frames` [frame, rgb, y, x] at one pixel per cell. The labels are [frame, part, rgb]."""
    poses, coverage, white, inverse_grams = _build_templates()
    cells = frames.flatten(2)
    projections = torch.einsum("pkn,fcn->fpkc", coverage, cells) - coverage @ white.mT
    colors = torch.einsum("pjk,fpkc->fpjc", inverse_grams, projections)
    residuals = white.square().sum((1, 2)) * 3 - 2 * cells.sum(1) @ white[:, 0].T
    residuals += cells.square().sum((1, 2))[:, None] - (colors * projections).sum((2, 3))
    residual, best = residuals.min(1)
    # The background is constant along each row.
    background_residual = (frames - frames.mean(3, keepdim=True)).square().sum((1, 2, 3))
    explained = 1 - residual / background_residual.clamp(min=0.5)
    present = (explained > PRESENCE_THRESHOLD) & (background_residual > 1)
    return Prediction(
        present=present,
        well_formed=explained > WELL_FORMED_THRESHOLD,
        poses=poses[best],
        labels=colors[torch.arange(len(frames)), best, FOREGROUND],
        label_visibility=(coverage[best, FOREGROUND].sum(2) >= MIN_VISIBLE_CELLS)
        & present[:, None],
    )
