"""Validation and preprocessing of the user's images and masks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..image_ops import Box, downscale_image, resize

MIN_IMAGE_SIDE = 24
MAX_IMAGE_SIDE = 1280
MAX_PIXEL_COUNT = 150_000_000
MIN_MASK_AREA = (MIN_IMAGE_SIDE // 2) ** 2
# An image is cropped to its subject with a margin of this many times the subject's size.
CROP_MARGIN = 2
# With less transparency than this, such as rounded corners, the opaque part includes background.
MIN_CUTOUT_TRANSPARENCY = 0.1


def check_image_size(height: int, width: int) -> None:
    if min(height, width) < MIN_IMAGE_SIDE:
        raise ValueError(
            f"The image is {width}x{height} pixels, too small to show a character. "
            f"Use one of at least {MIN_IMAGE_SIDE}x{MIN_IMAGE_SIDE}."
        )
    if height * width > MAX_PIXEL_COUNT:
        raise ValueError(
            f"The image is {width}x{height} pixels, over the limit of {MAX_PIXEL_COUNT // 10**6} "
            f"megapixels. Scale it down: {MAX_IMAGE_SIDE} pixels around the character are enough."
        )


def preprocess_image(image: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
    """Return RGB, and the subject's boolean mask if `mask` or the alpha channel marks one."""
    check_image_size(*image.shape[:2])
    image = torch.atleast_3d(image.cpu())
    height, width, channel_count = image.shape
    if not image.isfinite().all():
        raise ValueError("The image holds NaN or infinite values. Check the node that made it.")

    subject_mask = _fit_mask(mask, height, width)
    if channel_count in (2, 4):
        alpha = image[..., -1]
        if subject_mask is None and (alpha <= 0.5).float().mean() >= MIN_CUTOUT_TRANSPARENCY:
            subject_mask = _fit_mask(alpha, height, width)
        image = composite_on_gray(image)
    return image.expand(-1, -1, 3), subject_mask


def get_crop_box(subject_box: Box, height: int, width: int) -> Box:
    """Return the part of an image of that size that is kept around a subject."""
    return subject_box.expand(CROP_MARGIN).clip_to(height, width)


def limit_image_size(image: Tensor) -> Tensor:
    return downscale_image(image, MAX_IMAGE_SIDE).clamp(0, 1)


def limit_mask_size(mask: Tensor) -> Tensor:
    coverage = downscale_image(mask, MAX_IMAGE_SIDE)
    return coverage > 0.5 * coverage.max()


def composite_on_gray(image: Tensor) -> Tensor:
    """Remove the last channel, the alpha, and with it the colors under transparent pixels."""
    return torch.lerp(torch.tensor(0.5), image[..., :-1].float(), image[..., -1:].float())


def is_marked(mask: Tensor | None) -> bool:
    """ComfyUI's Load Image gives a blank 64x64 mask for an image that has none."""
    return mask is not None and bool((mask > 0.5).any())


def _fit_mask(mask: Tensor | None, height: int, width: int) -> Tensor | None:
    if mask is None or not is_marked(mask):
        return None
    if abs(mask.shape[1] / mask.shape[0] / (width / height) - 1) > 0.05:
        raise ValueError(
            f"The mask is {mask.shape[1]}x{mask.shape[0]} and the image is {width}x{height}. "
            "Use a mask that was drawn on this image."
        )
    fitted = resize(mask.cpu(), height, width) > 0.5
    if fitted.sum() < MIN_MASK_AREA:
        raise ValueError(
            f"The mask covers {int(fitted.sum())} pixels, too few to show a character. "
            "Paint over the whole subject."
        )
    return fitted


def pair_with_masks(
    images: Sequence[Tensor], masks: Sequence[Tensor]
) -> list[tuple[Tensor, Tensor | None]]:
    """Pair each image with its mask. `masks` is empty, one for all, or one for each image."""
    if len(masks) not in (0, 1, len(images)):
        raise ValueError(
            f"There are {len(images)} images and {len(masks)} masks. "
            "Give one mask for each image, or one for all."
        )
    return [(image, masks[i % len(masks)] if masks else None) for i, image in enumerate(images)]
