"""Differentiable face alignment: five landmarks are mapped to ArcFace's template."""

import torch
import torch.nn.functional as F
from torch import Tensor

CROP_SIZE = 112
# The eyes, the nose and the corners of the mouth, at their positions in the aligned crop.
TEMPLATE = torch.tensor(
    [[38.2946, 73.5318, 56.0252, 41.5493, 70.7299], [51.6963, 51.5014, 71.7366, 92.3655, 92.2041]]
).T


def _fit_similarity_transform(source: Tensor, target: Tensor) -> Tensor:
    """Least squares. In the complex plane, a rotation and a scale are one factor."""
    p, q = (torch.complex(*points.float().unbind(-1)) for points in (source, target))
    centered = p - p.mean(-1, keepdim=True)
    factor = (centered.conj() * q).sum(-1) / centered.abs().square().sum(-1)
    columns = torch.stack([factor, 1j * factor, q.mean(-1) - factor * p.mean(-1)], dim=-1)
    return torch.stack([columns.real, columns.imag], dim=-2)


def compute_alignment(landmarks: Tensor, size: int = CROP_SIZE) -> Tensor:
    """Return image-to-crop affine matrices [face, 2, 3] for `landmarks` [face, 5, (x, y)]."""
    return _fit_similarity_transform(landmarks, TEMPLATE.to(landmarks.device) * size / CROP_SIZE)


def crop_aligned_faces(images: Tensor, landmarks: Tensor, size: int = CROP_SIZE) -> Tensor:
    """Crop one face from each of `images` [face, y, x, rgb], as [face, size, size, rgb]."""
    linear, shift = compute_alignment(landmarks, size).to(images.device).split([2, 1], dim=-1)
    steps = torch.arange(size).to(shift)
    crop = torch.stack(torch.meshgrid(steps, steps, indexing="xy")).flatten(1)
    source = torch.linalg.solve(linear, crop - shift).mT.unflatten(1, (size, size))
    grid = 2 * (source + 0.5) / source.new_tensor(images.shape[2:0:-1]) - 1
    crops = F.grid_sample(images.permute(0, 3, 1, 2).float(), grid, align_corners=False)
    return crops.permute(0, 2, 3, 1)
