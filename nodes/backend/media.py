"""Converts ComfyUI's VIDEO and AUDIO to core's sources, and to the Footage node's value."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import comfy.utils
from comfy_api.latest import InputImpl
from torch import Tensor

from ...core.image_ops import Box
from ...core.video.second_pass import ScannedSource, scan_source
from ...core.video.sources import ConcatenatedSource, FileSource, TensorSource, VideoSource
from ...core.video.waveform import Audio, convert_audio
from .compat import split_concatenation


class Footage(NamedTuple):
    """`audio` is stereo [channel, sample] at `sample_rate`. By default it is the `source`'s."""

    prefix_video: VideoSource | None = None
    control_video: VideoSource | None = None
    control_masks: VideoSource | None = None
    audio: Tensor | None = None
    sample_rate: int = 48000
    source: ScannedSource | None = None

    @property
    def has_control(self) -> bool:
        return bool(self.control_video or self.control_masks)


def _unpack_audio(audio: dict[str, Any]) -> Audio:
    return Audio(audio["waveform"][0], int(audio["sample_rate"]))


def create_source(video: Any, name: str) -> VideoSource:
    """Wrap a VIDEO. `get_stream_source` would re-encode tensors and concatenations in memory."""
    if isinstance(video, InputImpl.VideoFromList):
        (videos, audio), parts = split_concatenation(video), []
        for number, part in enumerate(videos, 1):
            part_name, start = f"{name} (part {number})", part.get_active_trim_window()[0]
            if start and part.get_duration() <= 0:
                raise ValueError(
                    f"The trim of {part_name} starts at {start:g} s, after the video's end. "
                    "Set an earlier start time."
                )
            parts.append(create_source(part, part_name))
        return ConcatenatedSource(tuple(parts), name, _unpack_audio(audio) if audio else None)
    # HDR tensors are encoded all the same, since the file reader does the tone mapping.
    if isinstance(video, InputImpl.VideoFromComponents) and video.get_color_space() == "sRGB":
        components = video.get_components()
        track = _unpack_audio(components.audio) if components.audio else None
        return TensorSource(components.images, float(components.frame_rate), name, track)
    crop = None
    if rectangle := video.get_active_crop_rect():
        left, top, width, height = rectangle
        crop = Box(top, left, height, width)
    start, duration = video.get_active_trim_window()
    file = video.get_stream_source()
    file = Path(file) if isinstance(file, str) else file.getvalue()
    return FileSource(file, name, start, duration, crop)


def _open_source(video: Any | None, name: str) -> VideoSource | None:
    if video is None:
        return None
    source = create_source(video, name)
    # Report an unreadable file or an empty trim at this node, before any model is loaded.
    next(source.read_frames())
    return source


def build_footage(
    prefix_video: Any | None,
    control_video: Any | None,
    control_masks: Any | None,
    audio: dict[str, Any] | None,
    source_video: Any | None,
) -> Footage:
    if source_video is not None and prefix_video is not None:
        raise ValueError(
            "source and extend are both connected, but the output has the length of source. "
            "Disconnect one, or extend the video first and pass the result as source."
        )
    footage = Footage(
        _open_source(prefix_video, "extend"),
        _open_source(control_video, "control_video"),
        _open_source(control_masks, "control_masks"),
    )
    if audio is not None:
        track = _unpack_audio(audio)
        waveform = convert_audio(track, track.sample_rate, None, "Footage's audio")
        footage = footage._replace(audio=waveform, sample_rate=track.sample_rate)
    if source_video is None:
        return footage
    video = create_source(source_video, "source")
    source = scan_source(video, _create_progress_callback(video))
    if audio is None and (sample_rate := video.read_sample_rate()):
        source_audio = video.read_audio(sample_rate, source.seconds)
        footage = footage._replace(audio=source_audio, sample_rate=sample_rate)
    return footage._replace(source=source)


def _create_progress_callback(source: VideoSource) -> Callable[[float], None]:
    """Return a function that shows a time in `source`, in seconds, on the node's progress bar."""
    progress = comfy.utils.ProgressBar(math.ceil(1000 * source.estimate_duration()) or 1)
    return lambda seconds: progress.update_absolute(math.ceil(1000 * seconds))


def stream_frames(source: VideoSource) -> Iterator[tuple[float, Tensor]]:
    report_time = _create_progress_callback(source)
    for frame in source.read_frames():
        yield frame.time, frame.pixels
        report_time(frame.end_time)
