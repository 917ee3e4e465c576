"""The embeddings of a masked crop. No pixel outside the mask affects them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..image_ops import Box, quantize_image, resize
from .detection import Appearance, Detection
from .dino import Dinov2, PatchFeatures
from .faces import Face

# A crop is encoded as this many patches a side, which are pooled to `LAYOUT_GRID_SIZE` a side.
CROP_GRID_SIZE, LAYOUT_GRID_SIZE = 10, 5
# Fourier features, in which colors a third of the range apart are uncorrelated.
COLOR_FREQUENCIES = torch.pi * torch.arange(1, 4)
COLOR_WEIGHT = 0.85


def crop_foreground(image: Tensor, mask: Tensor) -> Tensor:
    """Return the mask's bounding box from `image`, with gray outside the mask."""
    box = Box.from_mask(mask)
    return torch.where(box.crop(mask)[..., None], box.crop(image), 0.5)


def embed_subject(
    model: Dinov2, image: Tensor, mask: Tensor, face: Face | None = None
) -> Detection:
    """Return the detection of the subject under `mask` [y, x] in `image` [y, x, rgb]."""
    # Quantized first, so that a saved bank gives the same embeddings when it is loaded.
    pixels = quantize_image(image)
    crop, crop_mask = crop_foreground(pixels / 255, mask), Box.from_mask(mask).crop(mask)
    grid = CROP_GRID_SIZE, CROP_GRID_SIZE
    features, coverage = model.extract_features(crop, *grid), resize(crop_mask, *grid)

    is_foreground = coverage > 0.5 * coverage.max()
    tokens = F.normalize(features.tokens, dim=-1)
    colors = resize(crop * crop_mask[..., None], *grid) / coverage[..., None]
    appearance = Appearance(
        tokens[0].clone(), tokens[1:][is_foreground.flatten()], colors[is_foreground]
    )
    embedding = _pool_layout(features, resize(crop, *grid), coverage)
    return Detection(pixels, mask, embedding, appearance, face)


def _pool_layout(features: PatchFeatures, colors: Tensor, coverage: Tensor) -> Tensor:
    """DINOv2 is almost invariant to color and, unless pooled on a grid, to mirroring."""
    angles = (colors[..., None] * COLOR_FREQUENCIES).flatten(2)
    color_features = COLOR_WEIGHT * F.normalize(torch.cat([angles.cos(), angles.sin()], -1), dim=-1)
    stacked = torch.cat([features.shallow, features.semantic, color_features], dim=-1)
    pooled = F.adaptive_avg_pool2d(stacked.permute(2, 0, 1) * coverage, LAYOUT_GRID_SIZE)
    return F.normalize(pooled.flatten(), dim=0)
