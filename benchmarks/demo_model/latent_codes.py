"""The targets of the demo VAE's learned channels, and the posterior over labels given noised ones.

Each latent cell of a head encodes the head's pose and its visible marks; a hidden mark's channels
are 0. This stands in for the alignment of large models' latents with a vision model's features.
"""

import math
from functools import cache
from itertools import product
from typing import NamedTuple

import torch
import torch.nn.functional as F
from einops import einsum
from torch import Tensor

from temporal_id.demo.vae import (
    COLOR_SCALE,
    LATENT_CHANNELS,
    LATENT_SCALE,
    SPATIAL_STRIDE,
    compute_mean_colors,
)
from temporal_id.demo.world import character
from temporal_id.demo.world.animation import HEIGHT, WIDTH
from temporal_id.demo.world.character import CLASS_COUNTS, Character
from temporal_id.demo.world.renderer import HEAD_RADIUS, WALL_TOP, parse_palette

from .dataset import compiled_render

_Y = torch.arange(SPATIAL_STRIDE / 2, HEIGHT, SPATIAL_STRIDE).view(-1, 1)
_X = torch.arange(SPATIAL_STRIDE / 2, WIDTH, SPATIAL_STRIDE)
_BINARY_CODEBOOK = torch.tensor([[-1.0], [1.0]])
# The vertices of a tetrahedron, so that a jewel's four values are equidistant.
_JEWEL_CODEBOOK = torch.tensor([[-1.0, -1, -1], [1, 1, -1], [1, -1, 1], [-1, 1, 1]])
# Each mark's codebook, its position, and the cosine to the camera at which it becomes visible.
_MARKS = (
    (_BINARY_CODEBOOK, (0.0, 0.0), -0.4),
    (_BINARY_CODEBOOK, character.MOLE_POSITION, 0.0),
    (_JEWEL_CODEBOOK, character.EARRING_POSITION, -0.15),
    (_JEWEL_CODEBOOK, character.FLOWER_POSITION, -0.15),
)
_MARK_CODEBOOKS = [codebook for codebook, _, _ in _MARKS]
_PALETTES = [
    parse_palette(*colors)[..., 0, 0]
    for colors in (character.HAIR_COLORS, character.SKIN_COLORS, character.SHIRT_COLORS)
]
# Two (hair, skin, shirt) choices whose three color differences are linearly independent.
_BASIS_LABELS = torch.tensor([[3, 0, 3], [4, 3, 6]])
_BASIS_DIFFERENCES = torch.stack(
    [palette[a] - palette[b] for palette, (a, b) in zip(_PALETTES, _BASIS_LABELS.T, strict=True)]
)


def _compute_visibility(poses: Tensor, position: tuple[float, float], min_cosine: float) -> Tensor:
    """Return 0..1 for each frame: 0 where the mark is behind the head or wall, or out of frame."""
    (x, y, yaw), (longitude, dy) = poses.unbind(1), position
    x = x + HEAD_RADIUS * math.sqrt(1 - dy**2) * (yaw + longitude).sin()
    margin = torch.stack([x, WIDTH - x, WALL_TOP - y - HEAD_RADIUS * dy]).amin(0)
    facing = 2 * ((yaw + longitude).cos() - min_cosine)
    return facing.clamp(0, 1) * (0.5 + margin / 8).clamp(0, 1)


def encode_labels(labels: Tensor, poses: Tensor) -> Tensor:
    """Return codes [frame, channel, y, x]: head mask, center offset (2), yaw (2), marks (8)."""
    x, y, yaw = poses.view(-1, 3, 1, 1).unbind(1)
    dx, dy = torch.broadcast_tensors((_X - x) / HEAD_RADIUS, (_Y - y) / HEAD_RADIUS)
    mask = (8 * (1 - torch.hypot(dx, dy))).sigmoid() * (_Y < WALL_TOP)
    frame_codes = [yaw.sin()[:, 0], yaw.cos()[:, 0]]
    for label, (codebook, position, min_cosine) in zip(labels[:, 3:].T, _MARKS, strict=True):
        visibility = _compute_visibility(poses, position, min_cosine)
        frame_codes.append(codebook[label] * visibility[:, None])
    spatial_codes = torch.stack([mask, mask * dx, mask * dy], dim=1)
    masked_codes = mask[:, None] * torch.cat(frame_codes, dim=1)[..., None, None]
    return torch.cat([spatial_codes, masked_codes], dim=1)


def decode_labels(codes: Tensor, labels: Tensor, poses: Tensor) -> tuple[Tensor, Tensor]:
    """Return the labels and poses nearest to noisy `codes`. Color labels are kept from `labels`."""
    mask, dx, dy = codes[:, :3].unbind(1)
    mask = mask * (mask > 0.2)
    # Least squares, regularized towards `poses` for a head that is out of view.
    sum_x = (mask * (_X * mask - HEAD_RADIUS * dx)).sum((1, 2))
    sum_y = (mask * (_Y * mask - HEAD_RADIUS * dy)).sum((1, 2))
    area = mask.square().sum((1, 2))[:, None]
    center = (torch.stack([sum_x, sum_y], dim=1) + 0.1 * poses[:, :2]) / (area + 0.1)

    pooled = (mask[:, None] * codes[:, 3:]).sum((2, 3))
    sizes = [codebook.shape[1] for codebook in _MARK_CODEBOOKS]
    direction, *mark_codes = pooled.split([2, *sizes], dim=1)
    columns = [labels[:, :3]]
    for code, codebook in zip(mark_codes, _MARK_CODEBOOKS, strict=True):
        columns.append((code @ codebook.T).argmax(1))
    return torch.column_stack(columns), torch.column_stack([center, torch.atan2(*direction.T)])


def compute_part_coverage(labels: Tensor, poses: Tensor, scenes: Tensor) -> Tensor:
    """Return the fraction of each cell that hair, skin and shirt cover, as [frame, part, y, x]."""
    mean_colors = []
    for colors in _BASIS_LABELS.to(labels.device):
        recolored = torch.cat([colors.expand(len(labels), -1), labels[:, 3:]], 1)
        mean_colors.append(compute_mean_colors(compiled_render(recolored, poses, scenes).frames))
    difference = (mean_colors[0] - mean_colors[1]) / COLOR_SCALE
    inverse = _BASIS_DIFFERENCES.inverse().to(difference)
    return einsum(difference, inverse, "f c y x, c part -> f part y x")


@cache
def _build_tables(device: torch.device) -> tuple[list[Tensor], Tensor]:
    """Return each label's codebook [value, channel], and the held-out mask [hair, skin, shirt]."""
    codebooks = []
    for palette in _PALETTES:
        padded = F.pad(COLOR_SCALE * palette, (0, LATENT_CHANNELS - 3))
        codebooks.append(padded * LATENT_SCALE.flatten())
    marks = torch.block_diag(*_MARK_CODEBOOKS)
    marks = F.pad(marks, (LATENT_CHANNELS - marks.shape[1], 0))
    codebooks += marks.split([len(codebook) for codebook in _MARK_CODEBOOKS])

    held_out = torch.zeros(CLASS_COUNTS[:3], dtype=torch.bool)
    for hair, skin, shirt in product(*map(range, CLASS_COUNTS[:3])):
        held_out[hair, skin, shirt] = Character(hair, skin, shirt, 0, 0, 0, 0).is_held_out
    return [codebook.to(device) for codebook in codebooks], held_out.to(device)


class LabelPosterior(NamedTuple):
    """The latents with each label's expected code, and each label's probabilities [clip, value]."""

    mean_latents: Tensor
    probabilities: list[Tensor]


def compute_label_posterior(
    clean: Tensor, noise: Tensor, sigma: Tensor, labels: Tensor, coverage: Tensor
) -> LabelPosterior:
    """Return the posterior for latents [clip, channel, time, y, x] under `noise` at `sigma` [clip].

    Each label adds its value's code through a spatial map that the poses fix, so given the other
    labels the posterior mean is exact. As a denoising target it has the same optimum as `clean`,
    and lower variance. `coverage` [clip, part, time, y, x] is from `compute_part_coverage`.
    """
    codebooks, held_out = _build_tables(clean.device)
    spatial_maps = list(coverage.unbind(1))
    for codebook, label in zip(codebooks[3:], labels.T[3:], strict=True):
        # All codes of one mark have the same norm.
        projection = codebook[label] / codebook[label][0].square().sum()
        spatial_maps.append(einsum(clean, projection, "n c t y x, n c -> n t y x"))

    mean_latents, probabilities = clean.clone(), []
    snr = ((1 - sigma) / sigma).view(-1, 1, 1)
    for index, (codebook, spatial_map) in enumerate(zip(codebooks, spatial_maps, strict=True)):
        deltas = codebook - codebook[labels[:, index], None]
        projected_noise = einsum(noise, spatial_map, "n c t y x, n t y x -> n c")[:, None]
        energy = spatial_map.square().sum((1, 2, 3)).view(-1, 1, 1)
        logits = (snr * deltas * (projected_noise - snr * deltas * energy / 2)).sum(2)
        candidates = list(labels.T[..., None])
        candidates[index] = torch.arange(len(codebook), device=clean.device)
        probability = logits.masked_fill(held_out[tuple(candidates[:3])], -torch.inf).softmax(1)
        probabilities.append(probability)
        mean_latents += einsum(probability, deltas, spatial_map, "n v, n v c, n t y x -> n c t y x")
    return LabelPosterior(mean_latents, probabilities)
