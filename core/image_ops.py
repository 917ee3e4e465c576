"""Geometry and captions on images [y, x, rgb] in 0..1, and on masks [y, x]."""

from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor


class Box(NamedTuple):
    top: int
    left: int
    height: int
    width: int

    @classmethod
    def from_mask(cls, mask: Tensor) -> Self:
        rows, columns = mask.any(1).nonzero(), mask.any(0).nonzero()
        top, left = int(rows[0]), int(columns[0])
        return cls(top, left, int(rows[-1]) + 1 - top, int(columns[-1]) + 1 - left)

    def contains(self, x: float | Tensor, y: float | Tensor) -> bool:
        return bool(0 <= y - self.top < self.height and 0 <= x - self.left < self.width)

    def expand(self, fraction: float) -> "Box":
        """Add a margin of `fraction` of the longer side."""
        margin = round(fraction * max(self.height, self.width))
        top, left, height, width = self
        return Box(top - margin, left - margin, height + 2 * margin, width + 2 * margin)

    def clip_to(self, height: int, width: int) -> "Box":
        """Return the intersection with an image of this size."""
        top, left = max(0, self.top), max(0, self.left)
        bottom, right = min(height, self.top + self.height), min(width, self.left + self.width)
        return Box(top, left, bottom - top, right - left)

    def crop(self, image: Tensor, *, repeat_edge: bool = True) -> Tensor:
        """Where the box exceeds `image`, pad with the edge pixels or else with zeros."""
        for axis, (start, length) in enumerate([(self.top, self.height), (self.left, self.width)]):
            if 0 <= start <= image.shape[axis] - length:
                image = image.narrow(axis, start, length)
                continue
            indices = torch.arange(start, start + length)
            clamped = indices.clamp(0, image.shape[axis] - 1)
            image = image.index_select(axis, clamped)
            if not repeat_edge:
                image.index_fill_(axis, (indices != clamped).nonzero()[:, 0], 0)
        return image


def quantize_image(image: Tensor) -> Tensor:
    """Convert values in 0..1 to uint8, with rounding and clamping."""
    return (255 * image).round_().clamp_(0, 255).byte()


def resize(image: Tensor, height: int, width: int, *, mode: str = "bilinear") -> Tensor:
    """Resize [y, x] or [y, x, channel] with antialiasing, and return floats."""
    channels = torch.atleast_3d(image).float().permute(2, 0, 1)[None]
    resized = F.interpolate(channels, (height, width), mode=mode, antialias=True)
    return resized[0].permute(1, 2, 0).reshape(height, width, *image.shape[2:])


def downscale_image(image: Tensor, max_side: int) -> Tensor:
    """Limit the longer side to `max_side`, keeping the aspect ratio."""
    scale = max_side / max(image.shape[:2])
    if scale >= 1:
        return image.float()
    return resize(image, *(max(1, round(side * scale)) for side in image.shape[:2]))


def letterbox_image(image: Tensor, height: int, width: int) -> Tensor:
    """Scale to fit this size, keeping the aspect ratio, and pad with black."""
    scale = min(height / image.shape[0], width / image.shape[1])
    rows, columns = (max(1, round(scale * side)) for side in image.shape[:2])
    box = Box((rows - height) // 2, (columns - width) // 2, height, width)
    return box.crop(resize(image, rows, columns), repeat_edge=False)


def pad_to_square(image: Tensor) -> Tensor:
    """Center the image on a gray square, for models that would stretch or crop it."""
    y_padding, x_padding = (max(image.shape[:2]) - side for side in image.shape[:2])
    margins = (
        0,
        0,
        x_padding // 2,
        x_padding - x_padding // 2,
        y_padding // 2,
        y_padding - y_padding // 2,
    )
    return F.pad(image, margins, value=0.5)


def add_caption(image: Tensor, text: str) -> Tensor:
    """Append a line of ASCII text, whose height depends only on the image's width."""
    width = image.shape[1]
    strip = Image.new("RGB", (width, width // 16), "white")
    font = ImageFont.load_default(width / 24)
    font = ImageFont.load_default(width / 24 * min(1, 0.96 * width / font.getlength(text)))
    ImageDraw.Draw(strip).text((width / 2, strip.height / 2), text, "#222222", font, "mm")
    return torch.cat([image, torch.from_numpy(np.array(strip)) / 255])


def center_crop_and_resize(
    image: Tensor, height: int, width: int, *, mode: str = "bilinear"
) -> Tensor:
    """Crop to the aspect ratio of this size, and then resize."""
    if image.shape[:2] == (height, width):
        return image.float()
    scale = min(image.shape[0] / height, image.shape[1] / width)
    rows, columns = round(scale * height), round(scale * width)
    box = Box((image.shape[0] - rows) // 2, (image.shape[1] - columns) // 2, rows, columns)
    return resize(box.crop(image), height, width, mode=mode)
