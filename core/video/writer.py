"""Streams frames and audio to an MP4 file, at one of `QUALITIES`.

standard is 8-bit H.264 with AAC, 10-bit is 4:2:2 H.264 for editing, and lossless is 16-bit RGB
FFV1; the last two have uncompressed 24-bit audio.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple, Protocol

import av
import torch
from av.container import OutputContainer
from av.video.frame import PictureType
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter
from torch import Tensor

from .conversion import UNBIASED_INTERPOLATION, YUV_WHITE_16_BIT

# FFmpeg's number for BT.709, as primaries, transfer curve and matrix alike.
BT709 = 1


class Encoding(NamedTuple):
    video_codec: str
    pixel_format: str
    options: Mapping[str, str]
    audio_codec: str


# A forced keyframe closes its GOP, so that a shot is a contiguous run of packets.
_X264_OPTIONS = {"preset": "veryfast", "forced-idr": "1"}
# ComfyUI's Save Video copies each of these at its defaults, but would encode ProRes or a Matroska
# file again. libx265 corrupts the heap on small frames.
QUALITIES: Mapping[str, Encoding] = {
    "standard": Encoding("libx264", "yuv420p", _X264_OPTIONS | {"crf": "16"}, "aac"),
    "10-bit": Encoding("libx264", "yuv422p10le", _X264_OPTIONS | {"crf": "4"}, "pcm_s24le"),
    "lossless": Encoding("ffv1", "gbrp16le", {"level": "3", "g": "1"}, "pcm_s24le"),
}
DEFAULT_QUALITY = "standard"
QUALITY_TOOLTIP = (
    "standard is 8-bit H.264, which plays everywhere. 10-bit (4:2:2 H.264) and lossless (16-bit "
    "RGB FFV1) are for editing, and a browser may not preview them. Save Video keeps each intact "
    "at its defaults."
)


class WriteChunk(Protocol):
    def __call__(self, frames: Tensor, waveform: Tensor | None = None) -> None: ...


class AudioEncoder:
    """Adds a stereo stream to `container`, for waveforms [2, sample] at `sample_rate`."""

    def __init__(self, container: OutputContainer, codec: str, sample_rate: int) -> None:
        self._container, self._sample_rate, self._sample_count = container, sample_rate, 0
        # Lossy codecs support only standard sample rates. The encoder resamples its input.
        rate = sample_rate if codec.startswith("pcm_") else 48000
        stream = container.add_stream(codec, rate=rate, layout="stereo")
        assert isinstance(stream, av.AudioStream)
        self._stream = stream

    def write_waveform(self, waveform: Tensor) -> None:
        if not waveform.numel():
            return
        # The AAC encoder fails on NaN and on samples far outside -1..1.
        waveform = waveform.nan_to_num(0, 0, 0).clamp_(-1, 1)
        frame = av.AudioFrame.from_ndarray(waveform.contiguous().numpy(), "fltp", "stereo")
        frame.sample_rate, frame.pts = self._sample_rate, self._sample_count
        frame.time_base = Fraction(1, self._sample_rate)
        self._sample_count += waveform.shape[1]
        self._container.mux(self._stream.encode(frame))

    def flush(self) -> None:
        self._container.mux(self._stream.encode(None))


def get_encoding(quality: str) -> Encoding:
    if quality not in QUALITIES:
        raise ValueError(f"quality is {quality!r}, but must be one of {', '.join(QUALITIES)}.")
    return QUALITIES[quality]


def convert_frame_rate(fps: float) -> Fraction:
    return Fraction(fps).limit_denominator(1001)


@contextmanager
def open_video_writer(
    path: Path,
    fps: float,
    height: int,
    width: int,
    sample_rate: int | None = None,
    quality: str = DEFAULT_QUALITY,
    keyframes: Collection[int] = (),
) -> Iterator[WriteChunk]:
    """Yield a function that appends frames [frame, y, x, rgb] in 0..1, and audio [2, sample].

    The file can be split at the frame indices `keyframes` without encoding it again. An exception
    or an interrupt still leaves a playable file of what was written.
    """
    encoding = get_encoding(quality)
    # A file object, so that FFmpeg never parses a name as a protocol or a pattern.
    with path.open("wb") as file, av.open(file, "w", format="mp4") as container:
        stream = _add_video_stream(container, encoding, fps, height, width)
        audio = AudioEncoder(container, encoding.audio_codec, sample_rate) if sample_rate else None
        pixel_format = av.VideoFormat(encoding.pixel_format)
        reformatter, frame_count = VideoReformatter(), 0

        def write_chunk(frames: Tensor, waveform: Tensor | None = None) -> None:
            nonlocal frame_count
            if audio and waveform is not None:
                audio.write_waveform(waveform)
            for image in frames:
                frame = _convert_image(image, pixel_format, reformatter)
                if frame_count in keyframes:
                    frame.pict_type = PictureType.I
                container.mux(stream.encode(frame))
                frame_count += 1

        try:
            yield write_chunk
        finally:
            container.mux(stream.encode())
            if audio:
                audio.flush()


def _add_video_stream(
    container: OutputContainer, encoding: Encoding, fps: float, height: int, width: int
) -> av.VideoStream:
    stream = container.add_stream(
        encoding.video_codec, rate=convert_frame_rate(fps), options=dict(encoding.options)
    )
    assert isinstance(stream, av.VideoStream)
    codec = stream.codec_context
    codec.height, codec.width, codec.pix_fmt = height, width, encoding.pixel_format
    # Players guess an untagged file's colors from its size. FFmpeg ignores the matrix and the range
    # of RGB, but ComfyUI's Save Video applies both when it converts that to YUV.
    codec.colorspace = codec.color_primaries = codec.color_trc = BT709
    codec.color_range = ColorRange.MPEG
    return stream


def _convert_image(
    image: Tensor, pixel_format: av.VideoFormat, reformatter: VideoReformatter
) -> av.VideoFrame:
    """Quantize to 8-bit RGB for an 8-bit `pixel_format`, and otherwise to 16-bit RGB."""
    is_8_bit = pixel_format.components[0].bits == 8
    dtype, rgb_format = (torch.uint8, "rgb24") if is_8_bit else (torch.uint16, "gbrp16le")
    peak = torch.iinfo(dtype).max if is_8_bit or pixel_format.is_rgb else YUV_WHITE_16_BIT
    pixels = (image.float() * peak).clamp_(0, peak).round_().cpu().to(dtype).contiguous()
    frame = av.VideoFrame.from_ndarray(pixels.numpy(), format=rgb_format)
    if pixel_format.is_rgb:
        return frame
    return reformatter.reformat(
        frame,
        format=pixel_format.name,
        dst_colorspace=Colorspace.ITU709,
        interpolation=UNBIASED_INTERPOLATION,
    )
