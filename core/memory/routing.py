"""Routing: which character's anchors each of a window's tokens reads.

Some blocks record each query's affinity to each character's anchors. Between steps, the tokens of
high affinity are grouped into connected regions, and `linear_sum_assignment` gives each region one
character and each character one region. In the next step, a region reads only its character.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from ..attention.layout import TokenLayout
from ..image_ops import resize

type Floats = NDArray[np.floating]
type Booleans = NDArray[np.bool_]

# Queries vote on a grid whose shorter side is at most this, and regions have its resolution.
MAX_VOTING_SIDE = 16
# Standard deviations of the affinities' blur: in frames, and in the frame's shorter side. Figures
# are upright, and stand beside each other.
TEMPORAL_BLUR, VERTICAL_BLUR, HORIZONTAL_BLUR = 0.75, 0.2, 0.05
THRESHOLD_ITERATIONS = 10
# A region below this fraction of the weight of its frame's largest is noise, or part of another.
MIN_REGION_RATIO = 0.1
# A region is divided if each side has this fraction of the other's weight, and of its margin.
MIN_DIVISION_RATIO = 0.25
# A mask marks the tokens that it covers by this fraction of its highest coverage.
MIN_SEED_COVERAGE = 0.5
# A mask has the score of all the window's votes.
SEED_SCORE = 1.0


class Route(NamedTuple):
    """One model call's routing, with its tensors on the model's device.

    `biases` [character, video token] is 0 where a token reads the character, and otherwise -inf.
    The caller adds to `affinities` [character, frame, y, x], at every `stride`th row and column.
    """

    biases: Tensor
    affinities: Tensor
    stride: int
    frames: Sequence[int]


class Router:
    """One window's routing, which its experts and devices share. Callers serialize `open_route`.

    `masks` [y, x] locate the characters in the first frame; any of them may be None. `grid` is the
    window's (frames, rows, columns) in tokens.
    """

    def __init__(self, masks: Sequence[Tensor | None], grid: tuple[int, int, int]) -> None:
        self._grid, self._stride = grid, math.ceil(min(grid[1:]) / MAX_VOTING_SIDE)
        rows, columns = (math.ceil(side / self._stride) for side in grid[1:])
        self._seeds = np.stack([_find_seed_tokens(mask, rows, columns) for mask in masks])
        self._is_readable = np.ones((len(masks), grid[0], rows, columns), dtype=bool)
        self._step_sigma = -math.inf
        self._routes: list[Route] = []
        self._biases: dict[torch.device, Tensor] = {}

    def open_route(
        self, step_sigma: float, layout: TokenLayout, frames: Sequence[int], device: torch.device
    ) -> Route | None:
        """Return the route of a model call on `frames`, in the step that starts at `step_sigma`.

        A call on a crop of the frame, as for a prompt with an area, is not routed.
        """
        if (layout.rows, len(layout.columns)) != self._grid[1:]:
            return None
        if step_sigma != self._step_sigma:
            self._start_step(step_sigma)
        if device not in self._biases:
            is_readable = self._is_readable.repeat(self._stride, 2).repeat(self._stride, 3)
            is_readable = is_readable[:, :, : self._grid[1], : self._grid[2]]
            self._biases[device] = torch.tensor(is_readable).flatten(2).float().log().to(device)
        # Indexing with a list would copy the list to the device, which synchronizes.
        biases = torch.cat([self._biases[device][:, frame] for frame in frames], dim=1)
        affinities = biases.new_zeros(len(biases), len(frames), *self._seeds.shape[1:])
        self._routes.append(Route(biases, affinities, self._stride, frames))
        return self._routes[-1]

    def _start_step(self, step_sigma: float) -> None:
        if step_sigma > self._step_sigma:
            # A new pass from noise, such as a retake.
            self._is_readable[:] = _extend_regions(self._seeds)[:, None]
        else:
            affinities = self._collect_affinities()
            # A cache may have skipped the step, and reference and guide frames never vote.
            has_votes = affinities.any(axis=(0, 2, 3)) & np.isfinite(affinities).all()
            if has_votes.any():
                routed = route_tokens(affinities[:, has_votes], self._seeds)
                self._is_readable[:, has_votes] = routed
        self._step_sigma, self._routes, self._biases = step_sigma, [], {}

    def _collect_affinities(self) -> Floats:
        """Return the last step's affinities [character, frame, y, x], averaged over its calls."""
        totals, call_counts = np.zeros(self._is_readable.shape), np.zeros((self._grid[0], 1, 1))
        # One copy from each device, in an order that does not depend on their threads.
        for device in sorted({route.biases.device for route in self._routes}, key=str):
            routes = [route for route in self._routes if route.biases.device == device]
            affinities = torch.cat([route.affinities for route in routes], dim=1).cpu().numpy()
            for index, frame in enumerate(frame for route in routes for frame in route.frames):
                totals[:, frame] += affinities[:, index]
                call_counts[frame] += 1
        return totals / call_counts.clip(min=1)


def _find_seed_tokens(mask: Tensor | None, rows: int, columns: int) -> Booleans:
    if mask is None or not mask.any():
        return np.zeros((rows, columns), dtype=bool)
    coverage = resize(mask.float().cpu(), rows, columns)
    return (coverage >= MIN_SEED_COVERAGE * coverage.max()).numpy()


def route_tokens(affinities: Floats, seeds: Booleans) -> Booleans:
    """Return which tokens read each character, for `affinities` [character, frame, y, x]."""
    side = min(affinities.shape[2:])
    blur = 0, TEMPORAL_BLUR, VERTICAL_BLUR * side, HORIZONTAL_BLUR * side
    # A character or a figure of high contrast would put the others below the threshold.
    affinities = affinities / (affinities.std(axis=(1, 2, 3), keepdims=True) + 1e-12)
    affinities = ndimage.gaussian_filter(np.sign(affinities) * np.abs(affinities) ** 0.5, blur)
    saliency = affinities.max(axis=0)
    weights = (saliency - _compute_threshold(saliency)).clip(min=0)
    if not weights.any():
        return np.broadcast_to(_extend_regions(seeds)[:, None], affinities.shape)
    regions = [_find_regions(frame) for frame in weights]

    # Scores are [region, character]. The window's best votes sum to 1.
    affinities /= np.abs(saliency[weights > 0]).sum() + 1e-12
    scores = [_sum_products(masks, affinities[:, frame]) for frame, masks in enumerate(regions)]
    overlaps = _sum_products(regions[0], seeds * weights[0])
    scores[0] += SEED_SCORE * overlaps / (overlaps.sum(axis=0) + 1e-12)
    earlier = _propagate_scores(regions, scores)
    later = _propagate_scores(regions[::-1], scores[::-1])[::-1]

    frames = []
    for frame, masks in enumerate(regions):
        totals = earlier[frame] + scores[frame] + later[frame]
        indices, characters = linear_sum_assignment(totals, maximize=True)
        is_owned = np.zeros_like(seeds)
        is_owned[characters] = masks[indices]
        is_owned = _divide_regions(is_owned, affinities[:, frame], weights[frame])
        frames.append(_extend_regions(is_owned))
    return np.stack(frames, axis=1)


def _compute_threshold(values: Floats) -> float:
    """Return the midpoint of the means of the values above it and below it (Ridler and Calvard)."""
    threshold = float(values.mean())
    for _ in range(THRESHOLD_ITERATIONS):
        is_high = values > threshold
        if is_high.all() or not is_high.any():
            break
        threshold = float(values[is_high].mean() + values[~is_high].mean()) / 2
    return threshold


def _find_regions(weights: Floats) -> Booleans:
    """Return the connected components [region, y, x] of a frame's positive `weights`."""
    labels, _ = ndimage.label(weights)
    totals = np.bincount(labels.ravel(), weights.ravel())
    return labels == np.flatnonzero(totals > MIN_REGION_RATIO * totals.max())[:, None, None]


def _sum_products(regions: Booleans, maps: Floats) -> Floats:
    """Return [region, map]: the sum of each of `maps` [map, y, x] within each region."""
    return np.einsum("ryx,myx->rm", regions, maps)


def _propagate_scores(regions: Sequence[Booleans], scores: Sequence[Floats]) -> list[Floats]:
    """Return the scores that each frame's regions inherit from all earlier frames, by overlap.

    Regions that merge and part again inherit equal scores, so their own votes tell them apart.
    """
    inherited = [np.zeros_like(scores[0])]
    for (previous, current), previous_scores in zip(pairwise(regions), scores, strict=False):
        overlaps = _sum_products(current, previous.astype(float))
        totals = np.maximum(overlaps.sum(0, keepdims=True), overlaps.sum(1, keepdims=True))
        inherited.append(overlaps / totals.clip(min=1) @ (inherited[-1] + previous_scores))
    return inherited


def _divide_regions(is_owned: Booleans, affinities: Floats, weights: Floats) -> Booleans:
    """Figures that touch are one region. A character without one gets the side that it wins."""
    is_owned = is_owned.copy()
    for character in np.flatnonzero(~is_owned.any(axis=(1, 2))):
        for owner in np.flatnonzero(is_owned.any(axis=(1, 2))):
            region_weights = weights * is_owned[owner]
            margins = (region_weights * (affinities[character] - affinities[owner])).sum(axis=0)
            if (is_won := _find_won_side(margins, region_weights.sum(axis=0))).any():
                is_owned[character] = is_owned[owner] & is_won
                is_owned[owner] &= ~is_won
                break
    return is_owned


def _find_won_side(margins: Floats, weights: Floats) -> Booleans:
    """Return the columns on the side of one cut where `margins` are positive, if they divide so."""
    is_left = np.tri(len(margins), dtype=bool)
    sides = np.concatenate([is_left, ~is_left])
    side = sides[(sides @ margins).argmax()]
    for won, lost in ((margins @ side, -margins @ ~side), (weights @ side, weights @ ~side)):
        if min(won, lost) <= MIN_DIVISION_RATIO * max(won, lost, 0):
            return np.zeros_like(side)
    return side


def _extend_regions(is_owned: Booleans) -> Booleans:
    """Let each token outside the regions [character, y, x] read the nearest region's character.

    It reads every character without a region too, so that one can still enter.
    """
    is_free = ~is_owned.any(axis=0)
    if is_free.all():
        return np.ones_like(is_owned)
    rows, columns = ndimage.distance_transform_edt(
        is_free, return_distances=False, return_indices=True
    )
    is_readable = is_owned[:, rows, columns]
    is_readable[~is_owned.any(axis=(1, 2))] = is_free
    return is_readable
