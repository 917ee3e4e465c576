"""Input videos, streamed at the frame size and frame rate of the output."""

import io
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import batched, islice
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

from ..image_ops import Box, center_crop_and_resize
from .container import open_container, select_stream
from .reader import EmptyTrimError, Frame, Video, open_video, resample_frames
from .waveform import Audio, convert_audio, read_audio, set_sample_count


class VideoSource(ABC):
    """A video that can be read any number of times, also concurrently."""

    @abstractmethod
    def read_frames(self) -> Iterator[Frame]:
        """Yield the frames at their own timestamps. Raise ValueError if there is none."""

    @abstractmethod
    def estimate_duration(self) -> float:
        """Return the duration in seconds according to the header, or 0 if it has none."""

    @abstractmethod
    def read_fps(self) -> float:
        """Return the nominal frame rate."""

    @abstractmethod
    def read_sample_rate(self) -> int | None:
        """Return the audio's own sample rate, if it has audio."""

    @abstractmethod
    def read_audio(self, sample_rate: int, seconds: float) -> Tensor | None:
        """Return `seconds` of stereo [channel, sample] from the first frame on, if it has audio."""

    def resample(self, fps: float) -> Iterator[Frame]:
        return resample_frames(self.read_frames(), fps)

    def count_frames(self, fps: float) -> int:
        """Count by decoding: headers are often wrong, and corruption must show before sampling."""
        return sum(1 for _ in self.resample(fps))

    def read_chunks(self, fps: float, height: int, width: int, length: int) -> Iterator[Tensor]:
        frames = (
            center_crop_and_resize(frame.image, height, width) for frame in self.resample(fps)
        )
        return map(torch.stack, batched(frames, length))


@dataclass(frozen=True)
class FileSource(VideoSource):
    """A video file from `start` on, for `seconds`; or to its end, if that is 0."""

    file: Path | bytes
    name: str
    start: float = 0.0
    seconds: float = 0.0
    crop: Box | None = None

    def _open_file(self) -> IO[bytes]:
        return self.file.open("rb") if isinstance(self.file, Path) else io.BytesIO(self.file)

    @contextmanager
    def _open_video(self) -> Iterator[Video]:
        with (
            self._open_file() as file,
            open_video(file, self.name, self.start, self.seconds, self.crop) as video,
        ):
            yield video

    def read_frames(self) -> Iterator[Frame]:
        with self._open_video() as video:
            yield from video

    def estimate_duration(self) -> float:
        with self._open_video() as video:
            return video.seconds or 0

    def read_fps(self) -> float:
        with self._open_video() as video:
            return video.fps

    def read_sample_rate(self) -> int | None:
        with self._open_file() as file, open_container(file, self.name) as container:
            stream = select_stream(container.streams.audio)
            return None if stream is None else stream.codec_context.sample_rate

    def read_audio(self, sample_rate: int, seconds: float) -> Tensor | None:
        with self._open_video() as video:
            timestamp = video.first_timestamp
        with self._open_file() as file:
            duration = min(seconds, self.seconds or seconds)
            waveform = read_audio(file, self.name, sample_rate, timestamp, duration)
        return (
            None if waveform is None else set_sample_count(waveform, round(seconds * sample_rate))
        )


@dataclass(frozen=True)
class TensorSource(VideoSource):
    """Frames [frame, y, x, channel] in 0..1 that are already in memory."""

    images: Tensor
    fps: float
    name: str
    audio: Audio | None = None

    def read_frames(self) -> Iterator[Frame]:
        if not len(self.images):
            raise ValueError(f"{self.name} has no frames.")
        for index in range(len(self.images)):
            yield Frame(index / self.fps, (index + 1) / self.fps, partial(self._load_image, index))

    def _load_image(self, index: int) -> Tensor:
        image = self.images[index]
        color = image[..., :3] if image.shape[-1] >= 3 else image[..., :1].expand(-1, -1, 3)
        return color.float().cpu().clamp(0, 1)

    def estimate_duration(self) -> float:
        return len(self.images) / self.fps

    def read_fps(self) -> float:
        return self.fps

    def read_sample_rate(self) -> int | None:
        return None if self.audio is None else self.audio.sample_rate

    def read_audio(self, sample_rate: int, seconds: float) -> Tensor | None:
        return (
            None
            if self.audio is None
            else convert_audio(self.audio, sample_rate, seconds, self.name)
        )


@dataclass(frozen=True)
class ConcatenatedSource(VideoSource):
    """`parts` in order, at the frame size of the first. `audio` replaces their own audio.

    Parts with an empty trim are skipped: trimming a concatenation at a boundary leaves one, since
    a file's duration includes the audio after its last frame.
    """

    parts: tuple[VideoSource, ...]
    name: str
    audio: Audio | None = None

    def read_frames(self) -> Iterator[Frame]:
        end_time, size = 0.0, None
        for part in self.parts:
            offset = end_time
            with suppress(EmptyTrimError):
                for frame in part.read_frames():
                    size = size or frame.pixels.shape[:2]
                    end_time = offset + frame.end_time
                    yield Frame(offset + frame.time, end_time, partial(_fit_frame, frame, *size))
        if size is None:
            raise EmptyTrimError(f"The trim of {self.name} contains no frame. Start it earlier.")

    def estimate_duration(self) -> float:
        duration = 0.0
        for part in self.parts:
            with suppress(EmptyTrimError):
                duration += part.estimate_duration()
        return duration

    def read_fps(self) -> float:
        """Return the highest of the parts' frame rates, at which no frame is dropped."""
        rates = []
        for part in self.parts:
            with suppress(EmptyTrimError):
                rates.append(part.read_fps())
        return max(rates)

    def read_sample_rate(self) -> int | None:
        if self.audio is not None:
            return self.audio.sample_rate
        return max(filter(None, (part.read_sample_rate() for part in self.parts)), default=None)

    def read_audio(self, sample_rate: int, seconds: float) -> Tensor | None:
        if self.audio is not None:
            return convert_audio(self.audio, sample_rate, seconds, self.name)
        segments, has_audio, offset = [], False, 0.0
        for part in self.parts:
            with suppress(EmptyTrimError):
                duration = max(frame.end_time for frame in part.read_frames())
                sample_count = round((offset + duration) * sample_rate) - round(
                    offset * sample_rate
                )
                waveform = part.read_audio(sample_rate, sample_count / sample_rate)
                segments.append(torch.zeros(2, sample_count) if waveform is None else waveform)
                has_audio |= waveform is not None
                offset += duration
        if not has_audio:
            return None
        return set_sample_count(torch.cat(segments, 1), round(seconds * sample_rate))


def _fit_frame(frame: Frame, height: int, width: int) -> Tensor:
    return center_crop_and_resize(frame.image, height, width)


class SlidingWindowReader:
    """Windows of a source. It buffers one window's frames, and decodes again for an earlier one."""

    def __init__(self, source: VideoSource, fps: float, window_length: int) -> None:
        self._source, self._fps, self._window_length = source, fps, window_length
        self._frames = enumerate(source.resample(fps))
        self._buffer: deque[tuple[int, Frame]] = deque(maxlen=window_length)

    def read_frames(self, start: int) -> list[Frame]:
        """Return fewer frames, or none, where the source has ended."""
        if self._buffer and start < self._buffer[0][0]:
            self._frames = enumerate(self._source.resample(self._fps))
            self._buffer.clear()
        read_count = self._buffer[-1][0] + 1 if self._buffer else 0
        self._buffer.extend(islice(self._frames, max(0, start + self._window_length - read_count)))
        return [frame for index, frame in self._buffer if index >= start]

    def read_window(self, start: int, height: int, width: int) -> Tensor:
        frames = [_fit_frame(frame, height, width) for frame in self.read_frames(start)]
        return torch.stack(frames) if frames else torch.empty(0, height, width, 3)
