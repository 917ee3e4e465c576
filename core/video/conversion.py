"""Converts decoded frames to the RGB images that a player displays."""

import struct
from fractions import Fraction

import av
import av.filter
import torch
from av.video.reformatter import (
    ColorPrimaries,
    ColorRange,
    Colorspace,
    ColorTrc,
    Interpolation,
    VideoReformatter,
)
from torch import Tensor

from ..image_ops import Box

# swscale's default rounding darkens an 8-bit round trip through YUV by 1.3 levels.
UNBIASED_INTERPOLATION = (
    Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
)
# To and from limited-range YUV, swscale takes 16-bit white to be 255 * 256, not 65535.
YUV_WHITE_16_BIT = 65280
HDR_TRANSFERS = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)
WIDE_GAMUT_PRIMARIES = (ColorPrimaries.BT2020, ColorPrimaries.SMPTE431, ColorPrimaries.SMPTE432)
# FFmpeg's AVCOL_SPC_UNSPECIFIED, for which PyAV has no constant.
UNSPECIFIED_MATRIX = 2


class FrameConverter:
    """Converts every frame of a stream to the size and orientation of its `first` frame.

    `crop` is in stored pixels after rotation and mirroring, as ComfyUI's Crop Video defines it.
    """

    def __init__(
        self, first: av.VideoFrame, sample_aspect_ratio: float, crop: Box | None = None
    ) -> None:
        # One reformatter for the stream, since an HDR tone map takes seconds to build.
        self._reformatter = VideoReformatter()
        self._is_transposed, self._flipped_axes = _read_orientation(first)
        self._size = first.height, round(first.width * sample_aspect_ratio)
        self._is_hd = max(first.width, first.height) >= 1280 or min(first.width, first.height) > 576
        self._is_hdr = first.color_trc in HDR_TRANSFERS
        self._is_8_bit = max(component.bits for component in first.format.components) <= 8
        is_limited_yuv = (
            first.format.name.startswith("yuv") and first.color_range != ColorRange.JPEG
        )
        self._white = YUV_WHITE_16_BIT if is_limited_yuv and not self._is_hdr else 65535
        is_wide_gamut = first.color_primaries in WIDE_GAMUT_PRIMARIES and not self._is_hdr
        self._gamut_filter = _build_gamut_filter(first) if is_wide_gamut else None

        height, width, y_scale, x_scale = *self._size, 1.0, sample_aspect_ratio
        if self._is_transposed:
            height, width, y_scale, x_scale = width, height, x_scale, y_scale
        self.box = Box(0, 0, height, width)
        if crop is not None:
            scales = y_scale, x_scale, y_scale, x_scale
            self.box = Box(*(round(x * scale) for x, scale in zip(crop, scales, strict=True)))

    def convert_frame(self, frame: av.VideoFrame) -> Tensor:
        """Return [y, x, rgb], upright, cropped and with square pixels.

        It is uint8 for an 8-bit stream, and float in 0..1 for a deeper one.
        """
        image = torch.from_numpy(self._convert_color(frame).to_ndarray())
        if not self._is_8_bit:
            image = image.float().div_(self._white).clamp_(max=1)
        if self._is_transposed:
            image = image.transpose(0, 1)
        if self._flipped_axes:
            image = image.flip(self._flipped_axes)
        return self.box.crop(image).contiguous()

    def _convert_color(self, frame: av.VideoFrame) -> av.VideoFrame:
        height, width = self._size
        if self._is_hdr:
            # swscale's tone mapping returns wrong colors with FULL_CHR_H_INT.
            return self._reformatter.reformat(
                frame,
                width,
                height,
                "rgb24" if self._is_8_bit else "rgb48le",
                dst_color_trc=ColorTrc.BT709,
                dst_color_primaries=ColorPrimaries.BT709,
            )
        if frame.colorspace == UNSPECIFIED_MATRIX and self._is_hd:
            # Players assume BT.709 for untagged HD video, whereas swscale assumes BT.601.
            frame.colorspace = Colorspace.ITU709
        if self._gamut_filter is not None:
            self._gamut_filter.vpush(frame)
            frame = self._gamut_filter.vpull()
        # With these flags, planar output takes half the time of rgb24.
        rgb_format = "gbrp" if self._is_8_bit else "gbrp16le"
        return self._reformatter.reformat(
            frame, width, height, rgb_format, interpolation=UNBIASED_INTERPOLATION
        )


def _read_orientation(frame: av.VideoFrame) -> tuple[bool, list[int]]:
    """Return whether the display matrix transposes the image, and the axes that it then flips."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return False, []
    # The matrix maps (x, y) to (a x + c y, b x + d y).
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    is_transposed = abs(b) > abs(a)
    factors = (b, c) if is_transposed else (d, a)
    return is_transposed, [axis for axis, factor in enumerate(factors) if factor < 0]


def _build_gamut_filter(first: av.VideoFrame) -> av.filter.Graph:
    """Return a filter graph that converts the primaries to BT.709 and keeps the transfer curve."""
    graph = av.filter.Graph()
    source = graph.add_buffer(
        width=first.width, height=first.height, format=first.format, time_base=Fraction(1)
    )
    # The colorspace filter accepts only planar YUV of even size.
    width, height = (side + side % 2 for side in (first.width, first.height))
    graph.link_nodes(
        source,
        graph.add("scale", f"{width}:{height}:out_color_matrix=bt709:flags=accurate_rnd"),
        graph.add("format", "yuv444p12le"),
        graph.add("colorspace", "all=bt709:itrc=srgb:trc=srgb"),
        graph.add("buffersink"),
    ).configure()
    return graph
