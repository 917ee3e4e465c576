"""Streams frames from any video that FFmpeg reads, as a player would show them."""

import re
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, NamedTuple

import av
import torch
from av.container import InputContainer
from torch import Tensor

from ..image_ops import Box, quantize_image
from .container import (
    CorruptVideoError,
    decode_stream,
    get_start_time,
    open_container,
    select_stream,
)
from .conversion import FrameConverter

# A stream that ends this many seconds before its header's duration is truncated.
TRUNCATION_TOLERANCE = 0.5
# A timestamp this many seconds before the previous one is a discontinuity rather than jitter.
MAX_TIMESTAMP_JITTER = 0.5
# Containers round timestamps to as much as a millisecond.
TIMESTAMP_RESOLUTION = 1e-3


class EmptyTrimError(ValueError):
    """The trim contains no frame."""


@dataclass(frozen=True)
class Frame:
    """A frame displayed from `time` to `end_time`, in seconds after the first frame.

    `load_image` returns [y, x, rgb] as uint8 or in 0..1. A skipped frame is never converted.
    """

    time: float
    end_time: float
    load_image: Callable[[], Tensor]

    @property
    def pixels(self) -> Tensor:
        """The image as uint8."""
        image = self.load_image()
        return image if image.dtype == torch.uint8 else quantize_image(image)

    @property
    def image(self) -> Tensor:
        """The image as floats in 0..1."""
        image = self.load_image()
        return image / 255 if image.dtype == torch.uint8 else image


def resample_frames(frames: Iterable[Frame], fps: float) -> Iterator[Frame]:
    """Yield the frame displayed at each multiple of 1 / `fps`, dropping or repeating frames."""
    index = 0
    for frame in frames:
        tolerance = 0.25 * min(1 / fps, frame.end_time - frame.time)
        while index == 0 or index / fps < frame.end_time - tolerance:
            yield frame
            index += 1


class _DecodedFrame(NamedTuple):
    """`start` and `end` are container timestamps in seconds."""

    frame: av.VideoFrame
    start: float
    end: float


class Video:
    """A single-use iterable over the frames of a trim; `duration` 0 reads to the end.

    `seconds` is the duration according to the header, or None if the header has none.
    `first_timestamp` is the container timestamp, in seconds, of `Frame.time` 0.
    """

    def __init__(
        self, file: IO[bytes], name: str, start: float, duration: float, crop: Box | None
    ) -> None:
        self.name = name
        with open_container(file, name) as container:
            if (stream := select_stream(container.streams.video)) is None:
                raise ValueError(f"{name} holds no video that FFmpeg decodes. Choose another file.")
            self.fps = float(stream.guessed_rate or stream.average_rate or 25)
            self._stream_index, self._start_time = stream.index, get_start_time(container)
            self._stream_end = _read_end_timestamp(stream)
            self._is_complete = _is_stream_complete(container, stream)
            # AVI stores no timestamps, and FFmpeg's estimates are in decoding order.
            self._has_timestamps = not (
                container.format.name == "avi" and stream.codec_context.has_b_frames
            )
            sample_aspect_ratio = float(stream.sample_aspect_ratio or 1)
            container_end = self._start_time + (container.duration or 0) / av.time_base

        self._decoder = self._decode_frames(file, self._start_time + start if start else None)
        frames = self._trim_frames(self._decoder, start, duration)
        first = next(frames)
        self.first_timestamp = first.start
        remaining = max(0, (self._stream_end or container_end) - first.start)
        self.seconds = min(remaining, duration or remaining) or None
        self._converter = FrameConverter(first.frame, sample_aspect_ratio, crop)
        self.height, self.width = self._converter.box.height, self._converter.box.width
        self._frames = chain([first], frames)

    def __iter__(self) -> Iterator[Frame]:
        for frame, start, end in self._frames:
            load_image = partial(self._converter.convert_frame, frame)
            yield Frame(start - self.first_timestamp, end - self.first_timestamp, load_image)

    def close(self) -> None:
        self._decoder.close()

    def _trim_frames(
        self, frames: Iterable[_DecodedFrame], start: float, duration: float
    ) -> Iterator[_DecodedFrame]:
        """Yield the frames that begin within the trim, and a held frame that spans its start."""
        interval, is_empty, end = 1 / self.fps, True, self._start_time
        trim_start = self._start_time + start
        trim_end = trim_start + duration if duration else float("inf")
        for frame, timestamp, end in frames:
            if timestamp >= trim_end - TIMESTAMP_RESOLUTION:
                break
            if start and timestamp < trim_start - TIMESTAMP_RESOLUTION:
                if end < trim_start + interval:
                    continue
                timestamp = trim_start
            is_empty = False
            yield _DecodedFrame(frame, timestamp, min(end, max(trim_end, timestamp + interval)))
        if is_empty:
            video_duration = (self._stream_end or end) - self._start_time
            raise EmptyTrimError(
                f"The trim of {self.name} starts at {start:g} s and contains no frame: the video "
                f"ends at {video_duration:.2f} s. Set an earlier start time or a longer duration."
            )

    def _decode_frames(self, file: IO[bytes], timestamp: float | None) -> Generator[_DecodedFrame]:
        """Yield frames from before `timestamp` on. Each ends where the next one starts."""
        seek_timestamp = timestamp if self._has_timestamps else None
        previous: _DecodedFrame | None = None
        try:
            for frame in decode_stream(file, self.name, self._stream_index, seek_timestamp):
                start, duration = frame.time, float(frame.duration * (frame.time_base or 0))
                if start is None or not self._has_timestamps:
                    start, duration = previous.end if previous else self._start_time, 0
                if previous:
                    if start < previous.start - MAX_TIMESTAMP_JITTER:
                        reason = f"its timestamps jump from {previous.start:.1f} to {start:.1f} s"
                        raise CorruptVideoError(self.name, reason)
                    start = max(start, previous.start)
                    yield previous._replace(end=start)
                previous = _DecodedFrame(frame, start, start + (duration or 1 / self.fps))
        except av.FFmpegError as error:
            time = previous.end - self._start_time if previous else 0
            raise CorruptVideoError(self.name, f"{error.strerror}, at {time:.1f} s") from error
        if previous is None:
            raise CorruptVideoError(self.name, "it has no frames")
        end, expected_end = previous.end, self._stream_end or previous.end
        if self._is_complete:
            # A held last frame has no duration of its own in Theora, or in MP4 with B-frames.
            end = max(end, expected_end)
        if end + 1 / self.fps < expected_end - TRUNCATION_TOLERANCE:
            time, expected_time = end - self._start_time, expected_end - self._start_time
            raise CorruptVideoError(self.name, f"it ends at {time:.1f} s of {expected_time:.1f}")
        yield previous._replace(end=end)


def _is_stream_complete(container: InputContainer, stream: av.VideoStream) -> bool:
    """Return whether the file is known to contain the whole of the stream's stated duration."""
    # Ogg's duration is measured from the file's last page.
    if container.format.name == "ogg":
        return True
    if "mp4" not in container.format.name or not stream.frames or not len(stream.index_entries):
        return False
    last = stream.index_entries[-1]
    return last.pos + last.size <= (container.size or 0)


def _read_end_timestamp(stream: av.VideoStream) -> float | None:
    """Return the stream's end in seconds, if the header has it. The audio may be longer."""
    # Matroska's tag is the timestamp at which the stream ends.
    if match := re.fullmatch(r"(\d+):(\d+):(\d+\.\d+)", stream.metadata.get("DURATION", "")):
        hours, minutes, seconds = map(float, match.groups())
        return 3600 * hours + 60 * minutes + seconds
    # WMV gives every stream the duration of the whole file.
    if not stream.duration or stream.container.format.name == "asf":
        return None
    return float(((stream.start_time or 0) + stream.duration) * stream.time_base)


@contextmanager
def open_video(
    source: Path | str | IO[bytes],
    name: str = "The video",
    start: float = 0.0,
    duration: float = 0.0,
    crop: Box | None = None,
) -> Iterator[Video]:
    """Open a video. Messages refer to a file by its path, and to a file object by `name`."""
    with Path(source).open("rb") if isinstance(source, Path | str) else nullcontext(source) as file:
        name = name if file is source else str(source)
        with closing(Video(file, name, start, duration, crop)) as video:
            yield video
