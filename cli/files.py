"""Reads input images, and chooses output paths."""

import io
import itertools
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageCms, ImageOps
from torch import Tensor

from ..core.identity.references import check_size

# The Pillow mode in which each ICC color space takes its input.
PROFILE_MODES = {"RGB ": "RGB", "GRAY": "L", "CMYK": "CMYK"}
# The same for each Pillow mode that is not RGB.
IMAGE_MODES = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK", "LAB": "LAB"}


def read_image(path: Path) -> Tensor:
    """Return the image upright and in sRGB, as [y, x, rgba] in 0..1."""
    try:
        with Image.open(path) as file:
            check_size(file.height, file.width)
            image = _convert_to_8_bit(ImageOps.exif_transpose(file), file.format)
            image = _convert_to_srgb(image, file.info.get("icc_profile"))
    except (ValueError, OSError, Image.DecompressionBombError) as error:
        raise ValueError(f"{path}: {getattr(error, 'strerror', None) or error}") from error
    return torch.from_numpy(np.array(image)) / 255


def _convert_to_8_bit(image: Image.Image, file_format: str | None) -> Image.Image:
    """Scale 16-bit and float grayscale, which Pillow's `convert` would clip."""
    if not image.mode.startswith(("I", "F")):
        return image
    if image.mode == "I" and file_format != "PPM":
        raise ValueError(
            "Its pixels are signed or 32-bit integers, which have no standard white level. "
            "Export it with 8 or 16 bits, unsigned."
        )
    values = np.asarray(image, np.float32) / (1 if image.mode == "F" else 65535)
    # Resampling overshoots the range slightly. NaN fails the comparison too.
    if not -0.25 <= values.min() <= values.max() <= 1.25:
        raise ValueError(
            f"Its float pixels range from {values.min():g} to {values.max():g}, outside 0..1. "
            "Export it with 8 or 16 bits."
        )
    return Image.fromarray((255 * values.clip(0, 1)).round().astype(np.uint8))


def _convert_to_srgb(image: Image.Image, icc_profile: bytes | None) -> Image.Image:
    """Return RGBA in sRGB. An image without an ICC profile is taken to be sRGB already."""
    rgba = image.convert("RGBA")
    if not icc_profile:
        return rgba
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile))
        mode = PROFILE_MODES.get(profile.profile.xcolor_space)
        # Editors that change an image's mode may leave the old profile, which viewers ignore.
        if mode is None or mode != IMAGE_MODES.get(image.mode, "RGB"):
            return rgba
        transform = ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ImageCms.PyCMSError) as error:
        raise ValueError(f"Its ICC profile is invalid ({error}). Export it as sRGB.") from error
    converted = transform.apply((image if mode == "CMYK" else rgba).convert(mode))
    converted.putalpha(rgba.getchannel("A"))
    return converted


def read_mask(path: Path) -> Tensor:
    """Return [y, x] in 0..1. White marks the subject, and transparency counts as black."""
    image = read_image(path)
    mask = image[..., :3].amax(-1) * image[..., 3]
    if not (mask > 0.5).any():
        raise ValueError(f"The mask {path} is blank. Paint the subject white.")
    return mask


def resolve_output_path(
    path: Path | None,
    stem: str,
    *,
    overwrite: bool,
    option: str = "--output",
    suffix: str = ".mp4",
) -> Path:
    """Validate `path`, or derive one from `stem`. It names no existing file unless `overwrite`."""
    if path is None:
        path, counter = Path(stem + suffix), itertools.count(2)
        while path.exists() and not overwrite:
            path = Path(f"{stem}-{next(counter)}{suffix}")
        return path
    if path.suffix.lower() != suffix:
        raise ValueError(f"{option} is {path}, but must end with {suffix}.")
    if path.exists() and not overwrite:
        raise ValueError(f"{path} exists. Choose another {option}, or add --overwrite.")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
