"""Finds the figures in frames of the two-totem world, and scores them against a cast."""

import math
import random
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, Self

import torch
from scipy import ndimage
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from temporal_id.demo.vae import TIME_STRIDE

from ..identity.metrics import Metric, Metrics
from .estimator import estimate_attributes
from .model import to_frames
from .pairs import PAIR_WIDTH, render_pairs
from .world import (
    BACKGROUND,
    FOREGROUND,
    GRID_SIZE,
    HALF_WIDTH,
    HEAD_Y,
    PARTS,
    compute_coverage,
    sample_colors,
)

# The collar's rows, which are black or white on a grayish background.
COLLAR_ROWS = slice(8, 10)
MIN_COLLAR_CONTRAST = 0.25
# In cells. A wider run of columns holds figures that touch or overlap.
FIGURE_WIDTHS = range(9, 16)
# The RGB distance beyond which a figure is not a character. An unrelated totem is at 0.66.
MAX_MATCH_ERROR = 0.25


class PairCharacter(NamedTuple):
    """The reference `image`, with its `mask`, is a profile that hides the part `far_index`."""

    colors: Tensor
    far_index: int
    image: Tensor
    mask: Tensor

    @classmethod
    def from_seed(cls, seed: int) -> Self:
        colors, rng = sample_colors(1, torch.Generator().manual_seed(seed)), random.Random(seed)
        sign = rng.choice((-1, 1))
        pose = torch.tensor([[PAIR_WIDTH * rng.uniform(0.2, 0.8), HEAD_Y, sign * math.pi / 2]])
        image = to_frames(render_pairs(colors[None], pose[None, None])[0])[0]
        far_index = PARTS.index("right" if sign > 0 else "left")
        return cls(colors[0], far_index, image, render_mask(pose[0]))


class Figure(NamedTuple):
    """`errors` are its RGB distances from each character, on the parts that its reference shows."""

    pose: Tensor
    errors: Tensor
    is_well_formed: bool


def render_mask(pose: Tensor) -> Tensor:
    """Return the pixels [y, x] of a figure at `pose`."""
    coverage, _ = compute_coverage(pose[None], PAIR_WIDTH)
    return to_frames(coverage[:, BACKGROUND].sum(1, keepdim=True))[0, :, :, 0] < 0.5


def find_figures(cells: Tensor, cast: Sequence[PairCharacter]) -> list[Figure]:
    """Return the figures in the frame `cells` [rgb, y, x] that touch no other, left to right."""
    top, bottom = cells[:, [0, -1]].median(2, keepdim=True).values.split(1, dim=1)
    background = top.lerp(bottom, torch.linspace(0, 1, GRID_SIZE)[:, None])
    contrast = (cells - background)[:, COLLAR_ROWS].abs().mean((0, 1))
    # The collar is gray in the one or two columns where its sides meet.
    is_figure = ndimage.grey_closing(contrast.numpy(), 3) > MIN_COLLAR_CONTRAST
    figures = []
    for (columns,) in ndimage.find_objects(ndimage.label(is_figure)[0]):
        if columns.stop - columns.start not in FIGURE_WIDTHS:
            continue
        start, stop = max(columns.start - 1, 0), min(columns.stop + 1, PAIR_WIDTH)
        crop, offset = background.repeat(1, 1, GRID_SIZE), int(HALF_WIDTH) - 1
        crop[:, :, offset : offset + stop - start] = cells[:, :, start:stop]
        prediction = estimate_attributes(crop[None])
        pose, errors = prediction.poses[0] + torch.tensor([start - offset, 0, 0]), []
        for character in cast:
            is_scored = prediction.label_visibility[0].clone()
            is_scored[character.far_index] = False
            distances = (prediction.labels[0] - character.colors[FOREGROUND]).norm(dim=1)
            errors.append(distances[is_scored].mean())
        if prediction.present[0]:
            figures.append(Figure(pose, torch.stack(errors), bool(prediction.well_formed[0])))
    return figures


def match_figures(figures: Sequence[Figure]) -> dict[int, Figure]:
    """Return the one-to-one assignment of the least error, by character index."""
    if not figures:
        return {}
    rows, characters = linear_sum_assignment(torch.stack([x.errors for x in figures]))
    return {int(index): figures[row] for row, index in zip(rows, characters, strict=True)}


def score_cast(cells: Tensor, cast: Sequence[PairCharacter]) -> Metrics:
    """Score the frames [frame, rgb, y, x] that have one separate figure for each character.

    A hybrid is a figure that matches no character. Twins are two figures nearest to one character.
    """
    samples: dict[str, list[float]] = {
        name: []
        for name in ("error", "hybrids", "twins", "scored", "well formed", "motion", "turning")
    }
    frames = [find_figures(frame, cast) for frame in cells]
    for figures in frames:
        samples["scored"].append(len(figures) == len(cast))
        if len(figures) == len(cast):
            samples["twins"].append(len({int(x.errors.argmin()) for x in figures}) < len(cast))
            for index, figure in match_figures(figures).items():
                samples["error"].append(float(figure.errors[index]))
                samples["hybrids"].append(bool(figure.errors.min() > MAX_MATCH_ERROR))
                samples["well formed"].append(figure.is_well_formed)
    for before, after in pairwise(frames):
        if len(before) == len(after) == len(cast):
            for first, second in zip(before, after, strict=True):
                x, _, yaw = (second.pose - first.pose).tolist()
                samples["motion"].append(abs(x) / TIME_STRIDE)
                turn = math.remainder(yaw, math.tau)
                samples["turning"].append(abs(math.degrees(turn)) / TIME_STRIDE)
    return {name: Metric(sum(values), len(values)) for name, values in samples.items()}
