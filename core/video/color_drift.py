"""Corrects drift of color and contrast within a shot, and preserves changes of lighting.

A color transform is an affine map [(r, g, b, 1), rgb] from a color to the offset to add to it.
"""

import math
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from ..image_ops import resize
from .color_plane import evaluate_plane, fit_background_plane, shift_background

# A model's colors shift within this many frames after the overlap.
BOUNDARY_FRAMES = 4
KEYFRAME_STRIDE = 16
# Limits on one window's drift, as fractions of its brightness: in total, and in its mean color
# after the boundary. A larger change is a change of lighting.
MAX_DRIFT, MAX_MEAN_DRIFT = 0.15, 0.04
MIN_BRIGHTNESS = 0.1

THUMBNAIL_PIXELS = 64 * 96
PATCH_SIZE = 8
# A patch with less RMS texture, such as a flat area or a gradient, would match anywhere.
MIN_TEXTURE = 0.006
MIN_PATCH_SIMILARITY = 0.9
# With fewer inliers, as after a zoom of a third, a transform is wrong by several levels in 255.
MIN_INLIERS, MIN_INLIER_FRACTION = 8, 0.3
# A patch with a larger color residual is a mismatch, or is lit differently.
OUTLIER_THRESHOLD = 0.02
# Keeps the gains that the visible colors do not determine at 0.
RIDGE_LAMBDA = 2e-5


def correct_color_drift(
    frames: Tensor, overlap_frames: Tensor | None, reference: Tensor | None, strength: float = 1.0
) -> Tensor:
    """Correct a window's `frames` [frame, y, x, rgb] in place, and return the next `reference`.

    The frames begin with `overlap_frames`, already crossfaded. `reference` is a thumbnail with the
    shot's colors, or None in the shot's first window, where only the overlap is corrected.
    """
    if overlap_frames is None or not strength:
        return create_color_thumbnail(frames[-1])
    overlap, end = len(overlap_frames), len(frames) - 1
    previous = create_color_thumbnail(overlap_frames[-1])
    keyframes = [overlap - 1]
    if reference is not None and end >= overlap:
        keyframes += [*range(overlap - 1 + BOUNDARY_FRAMES, end - 1, KEYFRAME_STRIDE), end]
        planes = _fit_background_planes(frames, [overlap, *keyframes[1:]], reference)
        if planes is not None:
            is_corrected = _correct_background(frames, overlap, *planes, strength)
            return (
                reference if is_corrected and strength == 1 else create_color_thumbnail(frames[-1])
            )

    transforms = [torch.zeros(4, 3)]
    for index in keyframes:
        thumbnail, transform = create_color_thumbnail(frames[index]), None
        if reference is not None and index >= overlap:
            transform = estimate_color_transform(thumbnail, reference)
        if transform is None:
            transform = estimate_color_transform(thumbnail, previous)
        transforms.append(transforms[-1] if transform is None else transform)
        previous = apply_color_transform(thumbnail, transforms[-1])

    stacked = torch.stack(transforms[1:])
    if _is_lighting_change(previous.flatten(0, 1) @ stacked[:, :3] + stacked[:, 3:], previous):
        keyframes, transforms, reference = keyframes[:1], transforms[:2], None
    # Transforms are interpolated between keyframes, so that no frame flashes.
    knots = zip(
        [-1, *keyframes, end], strength * torch.stack([*transforms, transforms[-1]]), strict=True
    )
    for (start, first), (stop, last) in pairwise(knots):
        for index in range(start + 1, stop + 1):
            transform = first.lerp(last, (index - start) / (stop - start))
            frames[index] = apply_color_transform(frames[index], transform)
    # Drift that a `strength` below 1 leaves must not be removed at the next boundary.
    return create_color_thumbnail(frames[-1]) if reference is None or strength < 1 else reference


def _fit_background_planes(
    frames: Tensor, keyframes: list[int], reference: Tensor
) -> tuple[dict[int, Tensor], Tensor] | None:
    """Return the keyframes' planes and the reference's, if no texture relates the two."""
    if (target := fit_background_plane(reference)) is None:
        return None
    thumbnails = {index: create_color_thumbnail(frames[index]) for index in keyframes}
    if estimate_color_transform(thumbnails[keyframes[-1]], reference) is not None:
        return None
    planes = {}
    for index, thumbnail in thumbnails.items():
        if (plane := fit_background_plane(thumbnail)) is None:
            return None
        planes[index] = plane
    return planes, target


def _correct_background(
    frames: Tensor, overlap: int, planes: dict[int, Tensor], target: Tensor, strength: float
) -> bool:
    """Move an untextured background to `target`, in place. Return False for a lighting change."""
    size = PATCH_SIZE, PATCH_SIZE
    later_planes = [plane for index, plane in planes.items() if index > overlap] or [
        planes[overlap]
    ]
    offsets = [evaluate_plane(target - plane, *size) for plane in [target, *later_planes]]
    if _is_lighting_change(torch.stack(offsets).flatten(1, 2), evaluate_plane(target, *size)):
        return False
    knots = [*planes.items(), (len(frames), later_planes[-1])]
    for (start, first), (stop, last) in pairwise(knots):
        for index in range(start, stop):
            plane = first.lerp(last, (index - start) / (stop - start))
            frames[index] = shift_background(frames[index], plane, strength * (target - plane))
    return True


def _is_lighting_change(offsets: Tensor, thumbnail: Tensor) -> bool:
    """`offsets` [keyframe, pixel, rgb] are for the overlap, the boundary, and later keyframes."""
    offsets = offsets / max(MIN_BRIGHTNESS, float(thumbnail.mean()))
    drift = (offsets - offsets[0]).square().mean((1, 2)).sqrt()
    mean_drift = (offsets[1:] - offsets[1:2]).mean(1).abs()
    return bool((drift > MAX_DRIFT).any() or (mean_drift > MAX_MEAN_DRIFT).any())


def create_color_thumbnail(frame: Tensor) -> Tensor:
    return _scale_image(
        frame, math.sqrt(THUMBNAIL_PIXELS / (frame.shape[0] * frame.shape[1]))
    ).cpu()


def _scale_image(image: Tensor, scale: float) -> Tensor:
    return resize(image, *(max(PATCH_SIZE, round(side * scale)) for side in image.shape[:2]))


def apply_color_transform(image: Tensor, transform: Tensor) -> Tensor:
    matrix = torch.eye(3).add(transform[:3]).to(image)
    return F.linear(image, matrix.T, transform[3].to(image)).clamp_(0, 1)


class _Patches(NamedTuple):
    """Each is [patch, ...]: normalized pixels less their gradient, mean color, and top left."""

    textures: Tensor
    colors: Tensor
    positions: Tensor


def estimate_color_transform(thumbnail: Tensor, target: Tensor) -> Tensor | None:
    """Fit the transform to `target` on matching patches. Return None if too few match."""
    patches = _extract_patches(thumbnail, PATCH_SIZE // 2)
    sources, targets = _match_patches(patches, _extract_patches(target, 1))
    if len(sources.positions) < MIN_INLIERS:
        return None
    fits = [_fit_transform(sources.colors, targets.colors)]
    # Zooming in raises the contrast between patches, which is not drift. But a moving subject can
    # resemble a zoom, so both hypotheses are fitted.
    zoom = (
        (torch.pdist(sources.positions) / torch.pdist(targets.positions)).nanmedian().clamp(0.5, 2)
    )
    if abs(zoom - 1) > 0.005:
        zoomed = _scale_image(target, float(zoom))
        sources, targets = _match_patches(patches, _extract_patches(zoomed, 1))
        if len(sources.colors):
            fits.append(_fit_transform(sources.colors, targets.colors))
    transform, residuals = max(
        fits, key=lambda fit: float(_compute_robust_weights(fit[1], OUTLIER_THRESHOLD / 4).sum())
    )
    min_inliers = max(MIN_INLIERS, MIN_INLIER_FRACTION * len(patches.textures))
    return transform if (residuals < OUTLIER_THRESHOLD).sum() >= min_inliers else None


def _extract_patches(image: Tensor, stride: int) -> _Patches:
    pixels = image.unfold(0, PATCH_SIZE, stride).unfold(1, PATCH_SIZE, stride)
    positions = stride * torch.cartesian_prod(*map(torch.arange, pixels.shape[:2])).float()
    pixels = rearrange(pixels, "y x c i j -> (y x) c (i j)")
    ramp = torch.linspace(-1, 1, PATCH_SIZE)
    gradients = F.normalize(F.pad(torch.cartesian_prod(ramp, ramp), (0, 1), value=1), dim=0)
    textures = (pixels - pixels @ gradients @ gradients.T).flatten(1)
    keep = textures.square().mean(1) > MIN_TEXTURE**2
    return _Patches(F.normalize(textures[keep]), pixels.mean(2)[keep], positions[keep])


def _match_patches(sources: _Patches, targets: _Patches) -> tuple[_Patches, _Patches]:
    """Return the sources that have a match, and their matches."""
    if not len(targets.textures):
        return targets, targets
    # Patches along an edge are equally similar, so distance breaks the tie.
    distances = torch.cdist(sources.positions, targets.positions)
    best = distances.addmm_(sources.textures, targets.textures.T, beta=-1e-3).argmax(1)
    keep = torch.linalg.vecdot(sources.textures, targets.textures[best]) > MIN_PATCH_SIMILARITY
    return _Patches(*(x[keep] for x in sources)), _Patches(*(x[best[keep]] for x in targets))


def _fit_transform(colors: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Fit per-channel offset and gain, and saturation, by IRLS. Also return the residuals."""
    # Both sides are noisy. Regressing on either one would lower the contrast; midpoints do not.
    offsets, midpoints = targets - colors, (targets + colors) / 2
    gains = torch.cat([torch.diag_embed(torch.eye(3)), (torch.eye(3) - 1 / 3)[None]])
    centered_gains = torch.cat([gains, -(midpoints.mean(0) @ gains)[:, None]], dim=1)
    basis = torch.cat([F.pad(torch.eye(3)[:, None], (0, 0, 3, 0)), centered_gains])
    design = torch.einsum("ni,bic->ncb", F.pad(midpoints, (0, 1), value=1), basis)
    ridge = torch.diag(torch.tensor([1e-9] * 3 + [RIDGE_LAMBDA] * len(gains)))

    residuals = (offsets - offsets.median(0).values).norm(dim=1)
    for scale in OUTLIER_THRESHOLD * torch.logspace(2, -2, 9, base=2):
        weights = _compute_robust_weights(residuals, float(scale))
        weighted = design * (weights / weights.sum()).view(-1, 1, 1)
        normal = torch.einsum("ncb,nca->ba", weighted, design) + ridge
        coefficients = torch.linalg.solve(normal, torch.einsum("ncb,nc->b", weighted, offsets))
        residuals = (design @ coefficients - offsets).norm(dim=1)
    transform = torch.einsum("b,bic->ic", coefficients, basis)
    return transform @ (torch.eye(3) - transform[:3] / 2).inverse(), residuals


def _compute_robust_weights(residuals: Tensor, scale: float) -> Tensor:
    """Geman-McClure weights."""
    return (1 + (residuals / scale) ** 2) ** -2
