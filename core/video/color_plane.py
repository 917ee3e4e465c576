"""The colors of an untextured background, such as a wall or a sky, which no patch can match.

A plane [(1, y, x), rgb] gives a color for each position, with y and x from -1 to 1.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

# A pixel within this RGB distance of the plane is an inlier.
INLIER_THRESHOLD = 0.08
MIN_INLIER_FRACTION = 0.4
# A pixel at this RGB distance from the plane gets half of the background's offset.
FALLOFF_DISTANCE = 0.15


def _build_coordinates(height: int, width: int) -> Tensor:
    positions = torch.cartesian_prod(torch.linspace(-1, 1, height), torch.linspace(-1, 1, width))
    return F.pad(positions, (1, 0), value=1)


def evaluate_plane(plane: Tensor, height: int, width: int) -> Tensor:
    """Return the image [y, x, rgb] of `plane`."""
    y, x = (torch.linspace(-1, 1, size, device=plane.device) for size in (height, width))
    return plane[0] + y[:, None, None] * plane[1] + x[:, None] * plane[2]


def fit_background_plane(thumbnail: Tensor) -> Tensor | None:
    """Fit a plane by IRLS. Return None if less than MIN_INLIER_FRACTION of the pixels lie on it."""
    coordinates, colors = _build_coordinates(*thumbnail.shape[:2]), thumbnail.flatten(0, 1)
    residuals = (colors - colors.median(0).values).norm(dim=1)
    for scale in INLIER_THRESHOLD * torch.logspace(2, -1, 10, base=2):
        weighted = coordinates.T * (1 + (residuals / scale) ** 2) ** -2
        plane = torch.linalg.lstsq(weighted @ coordinates, weighted @ colors).solution
        residuals = (coordinates @ plane - colors).norm(dim=1)
    return plane if (residuals < INLIER_THRESHOLD).float().mean() >= MIN_INLIER_FRACTION else None


def shift_background(image: Tensor, plane: Tensor, offset_plane: Tensor) -> Tensor:
    """Add `offset_plane` to the pixels whose color is near `plane`. The subject keeps its own."""
    colors, offsets = (evaluate_plane(x.to(image), *image.shape[:2]) for x in (plane, offset_plane))
    distances = (image - colors).norm(dim=-1, keepdim=True) / FALLOFF_DISTANCE
    return (image + offsets / (1 + distances**4)).clamp_(0, 1)
