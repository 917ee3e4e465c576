"""A detection: one subject in one image, with its mask and its embeddings."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ..image_ops import Box, downscale_image
from .faces import Face

MIN_SHARPNESS = 0.4


class Appearance(NamedTuple):
    """The masked crop's unit class token, and its unit features and colors [patch, channel]."""

    class_token: Tensor
    patch_features: Tensor
    patch_colors: Tensor


@dataclass(frozen=True, eq=False)
class Detection:
    """`pixels` [y, x, rgb] are bytes, and `mask` [y, x] is boolean.

    `embedding` is a unit vector that changes with the pose, and measures novelty. `appearance` and
    `face` identify the subject.
    """

    pixels: Tensor
    mask: Tensor
    embedding: Tensor
    appearance: Appearance
    face: Face | None = None

    @property
    def image(self) -> Tensor:
        return self.pixels / 255

    @cached_property
    def box(self) -> Box:
        return Box.from_mask(self.mask)

    @property
    def aspect_ratio(self) -> float:
        return self.box.width / self.box.height

    @property
    def is_truncated(self) -> bool:
        """Whether it touches exactly one side of the image. A close-up may touch both."""
        return bool(self.mask[:, 0].any() != self.mask[:, -1].any())

    @cached_property
    def sharpness(self) -> float:
        """1 for edges one pixel wide, falling to 1/4 as they blur along either axis."""
        crop = downscale_image(self.box.crop(self.pixels), 160)

        def compute_energy(image: Tensor, gap: int) -> Tensor:
            return (image[gap:] - image[:-gap]).square().mean() / gap

        ratios = [compute_energy(x, 1) / compute_energy(x, 4) for x in (crop, crop.transpose(0, 1))]
        return float(torch.stack(ratios).nan_to_num().min())

    @property
    def is_sharp(self) -> bool:
        return self.sharpness >= MIN_SHARPNESS

    @property
    def has_clear_face(self) -> bool:
        """Whether the face is visible enough that a low cosine means another person."""
        if self.face is None or not self.face.is_clear:
            return False
        frame = Box(0, 0, *self.mask.shape)
        return all(frame.contains(*point) for point in self.face.landmarks) and self.is_sharp

    def remove_background(self) -> Self:
        """Replace every pixel outside the mask with the mean color of those pixels."""
        if self.mask.all():
            return self
        color = self.pixels[~self.mask].double().mean(0).round().byte()
        return replace(self, pixels=torch.where(self.mask[..., None], self.pixels, color))


def compute_iou(first: Tensor, second: Tensor) -> float:
    """Return the intersection over union of two boolean masks that are not both empty."""
    return float((first & second).count_nonzero() / (first | second).count_nonzero())


def compute_containment(first: Tensor, second: Tensor) -> float:
    """Return the fraction of the smaller of two non-empty boolean masks that the other covers."""
    smaller_area = torch.minimum(first.count_nonzero(), second.count_nonzero())
    return float((first & second).count_nonzero() / smaller_area)
