"""Frame sampling for the tracker, with cut detection on every frame."""

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..image_ops import resize

THUMBNAIL_SIZE = 32
# A cut changes the thumbnail this many times more than the median of the steps around it does.
MIN_CUT_RATIO = 3.0
CUT_CONTEXT_STEPS = 4
# An RMS change below this is noise or compression, whatever its ratio.
MIN_CUT_CHANGE = 0.04
# In a dissolve, a frame is the mean of those around it, to within this fraction of their change.
# Motion in real clips left at least 0.13.
MAX_DISSOLVE_RESIDUAL = 0.1
DISSOLVE_RADII = 1, 2, 4, 8
# Images with a higher median change are separate photographs, and not frames of one clip.
MAX_CLIP_CHANGE = 0.1


class SampledFrame(NamedTuple):
    """`image` is [y, x, rgb] in 0..1. `follows_cut`: a cut lies after the previous sample."""

    frame_index: int
    image: Tensor
    follows_cut: bool = False


def create_thumbnail(frame: Tensor) -> Tensor:
    step = math.ceil(min(frame.shape[:2]) / (4 * THUMBNAIL_SIZE))
    return resize(frame[::step, ::step], THUMBNAIL_SIZE, THUMBNAIL_SIZE).cpu()


def _compute_rms(images: Tensor) -> Tensor:
    return images.flatten(1).square().mean(1).sqrt()


def _detect_dissolves(thumbnails: Tensor) -> set[int]:
    indices: set[int] = set()
    for radius in DISSOLVE_RADII:
        first, middle, last = (
            thumbnails[: -2 * radius],
            thumbnails[radius:-radius],
            thumbnails[2 * radius :],
        )
        changes, residuals = _compute_rms(last - first), _compute_rms(middle - (first + last) / 2)
        is_dissolve = (changes > MIN_CUT_CHANGE) & (residuals < MAX_DISSOLVE_RESIDUAL * changes)
        for start in is_dissolve.nonzero()[:, 0].tolist():
            indices.update(range(start + 1, start + 2 * radius + 1))
    return indices


def compute_change(previous: Tensor, thumbnail: Tensor) -> float:
    return float(_compute_rms((thumbnail - previous)[None]))


def detect_hard_cuts(changes: Sequence[float]) -> set[int]:
    """Return the first frame after each cut. `changes[i]` is the change from frame i to i + 1."""
    # Held frames, as in animation or a raised frame rate, would lower the median change.
    steps = [(index, change) for index, change in enumerate(changes, 1) if change > 1e-3]
    cuts = set()
    for position, (index, change) in enumerate(steps):
        nearby = steps[max(0, position - CUT_CONTEXT_STEPS) : position + CUT_CONTEXT_STEPS + 1]
        others = [other for other_index, other in nearby if other_index != index]
        if change > max(MIN_CUT_CHANGE, MIN_CUT_RATIO * statistics.median(others or [0])):
            cuts.add(index)
    return cuts


def detect_cuts(thumbnails: Sequence[Tensor], *, is_clip: bool = True) -> set[int]:
    """Return the indices of the frames that may begin a new shot. A false cut only ends a track.

    Unless `is_clip`, the images may be separate photographs, each of which begins a shot.
    """
    if len(thumbnails) < 2:
        return set()
    stacked = torch.stack(list(thumbnails))
    changes = _compute_rms(stacked.diff(dim=0))
    if not is_clip and changes.median() > MAX_CLIP_CHANGE:
        return set(range(1, len(stacked)))
    return _detect_dissolves(stacked) | detect_hard_cuts(changes.tolist())


def sample_frames(
    frames: Sequence[Tensor] | Tensor,
    stride: int,
    *,
    skip_count: int = 0,
    first_index: int = 0,
    is_clip: bool = True,
) -> Iterator[SampledFrame]:
    """Yield every `stride`th frame after the first `skip_count`, ending on the last frame.

    `first_index` is the index of `frames[0]` in its video.
    """
    cuts = detect_cuts([create_thumbnail(frame) for frame in frames], is_clip=is_clip)
    previous = skip_count - 1
    for index in reversed(range(len(frames) - 1, previous, -stride)):
        follows_cut = any(previous < cut <= index for cut in cuts)
        yield SampledFrame(first_index + index, frames[index].float().cpu(), follows_cut)
        previous = index
