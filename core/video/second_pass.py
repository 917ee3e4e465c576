"""The source video of a second pass: its cuts, and each window's frames at the output's size."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..identity.sampling import compute_change, create_thumbnail, detect_hard_cuts
from ..image_ops import center_crop_and_resize
from .reader import Frame
from .schedule import Window, WindowSchedule
from .sources import SlidingWindowReader, VideoSource


class ScannedSource(NamedTuple):
    """`frame_count` and `cuts` count frames at the constant rate `fps`. `size` is height, width."""

    video: VideoSource
    fps: float
    frame_count: int
    size: tuple[int, int]
    cuts: tuple[int, ...]

    @property
    def seconds(self) -> float:
        return self.frame_count / self.fps


def scan_source(
    video: VideoSource, report_time: Callable[[float], None] = lambda _: None
) -> ScannedSource:
    """Decode `video` once, keeping one number for each frame. Dissolves are not cuts."""
    height, width, _ = next(video.read_frames()).pixels.shape
    fps, changes, previous = video.read_fps(), [], None
    for frame in video.resample(fps):
        thumbnail = create_thumbnail(frame.pixels) / 255
        if previous is not None:
            changes.append(compute_change(previous, thumbnail))
        previous = thumbnail
        report_time(frame.end_time)
    cuts = tuple(sorted(detect_hard_cuts(changes)))
    return ScannedSource(video, fps, len(changes) + 1, (height, width), cuts)


class SourceReader:
    """Reads one window of the source at a time, and never past the end of the window's scene."""

    def __init__(self, source: ScannedSource, schedule: WindowSchedule) -> None:
        self._schedule = schedule
        self._reader = SlidingWindowReader(source.video, source.fps, schedule.window_length)

    def read_frames(self, window: Window) -> list[Frame]:
        frame_count = self._schedule.get_scene_end(window) - window.start
        frames = self._reader.read_frames(window.start)[:frame_count]
        if len(frames) < window.end - window.start:
            raise ValueError(
                f"source now ends before frame {window.end}: its file changed during the run. "
                "Queue it again."
            )
        return frames

    def read_first_image(self, window: Window, height: int, width: int) -> Tensor:
        return _resize_frame(self.read_frames(window)[0], height, width)

    def read_window(self, window: Window, height: int, width: int) -> Tensor:
        """Return a whole window [frame, y, x, rgb] in 0..1, padded with the scene's last frame."""
        images = torch.empty(self._schedule.window_length, height, width, 3)
        frames = self.read_frames(window)
        for index, frame in enumerate(frames):
            images[index] = _resize_frame(frame, height, width)
        images[len(frames) :] = images[len(frames) - 1]
        return images


def _resize_frame(frame: Frame, height: int, width: int) -> Tensor:
    """Bilinear interpolation would blur an enlargement."""
    return center_crop_and_resize(frame.image, height, width, mode="bicubic").clamp(0, 1)
