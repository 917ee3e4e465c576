"""The window schedule: how a long video is divided into overlapping windows."""

from bisect import bisect_right
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from .compression import TemporalCompression

MAX_SECONDS = 3600.0
MAX_FPS = 240
# A shot without a cut may start this fraction of a stride early, where that saves a window.
SHOT_START_TOLERANCE = 0.25
# A shot that starts within this many seconds of a cut in the source starts on that cut.
SOURCE_CUT_TOLERANCE = 0.25


class ShotBoundary(NamedTuple):
    """The frame on which a shot begins, and whether it cuts to a new scene.

    Without a cut it may begin a little early or late, unless it `is_exact`.
    """

    frame: int
    cut: bool = False
    has_end_image: bool = False
    is_exact: bool = False


class Window(NamedTuple):
    """The frames `start` to `end` of the video. The first `overlap` of them already exist.

    A window is always sampled at full length, and then trimmed to `end`. `uses_end_frame` selects
    the graph's end frame, and `uses_end_image` puts the shot's end image on frame `end - 1`.
    """

    index: int  # type: ignore[assignment]
    shot_index: int
    start: int
    end: int
    overlap: int
    uses_end_frame: bool = False
    uses_end_image: bool = False


class _Segment(NamedTuple):
    """A shot, or its part between two cuts of the source."""

    shot_index: int
    start: int
    end: int
    cut: bool
    has_end_image: bool
    is_exact: bool


@dataclass(frozen=True)
class WindowSchedule:
    """Lengths are in frames. The first `prefix_frame_count` frames are the user's footage.

    `source_cuts` are the frames on which the source of a second pass cuts, also within a shot.
    """

    frame_count: int
    window_length: int
    overlap: int
    fps: float = 16
    compression: TemporalCompression = field(default_factory=TemporalCompression)
    shot_boundaries: Sequence[ShotBoundary] = (ShotBoundary(0),)
    prefix_frame_count: int = 0
    has_end_frame: bool = False
    source_cuts: Collection[int] = ()

    @property
    def stride(self) -> int:
        return self.window_length - self.overlap

    @property
    def window_count(self) -> int:
        return len(self.windows)

    @cached_property
    def windows(self) -> list[Window]:
        windows: list[Window] = []
        # `available_frames` is the length of the last window, which bounds the next overlap.
        position = available_frames = self.prefix_frame_count
        for segment_index, segment in enumerate(self._segments):
            limit, first_index = self._get_frame_limit(segment_index), len(windows)
            tolerance = 0 if limit == segment.end else int(SHOT_START_TOLERANCE * self.stride)
            # Each segment that outlasts the footage gets at least one window.
            is_first = segment.end > self.prefix_frame_count
            while (is_first or position < segment.end - tolerance) and position < limit:
                has_cut = is_first and segment.cut and segment.start >= self.prefix_frame_count
                overlap = min(self.overlap, self.compression.round_down(available_frames))
                if has_cut or position == 0:
                    overlap = 0
                start = position - overlap
                length = self.compression.round_up(max(segment.end, position + 1) - start)
                available_frames = min(length, self.window_length, limit - start)
                position = start + available_frames
                windows.append(Window(len(windows), segment.shot_index, start, position, overlap))
                is_first = False
            if segment.has_end_image and len(windows) > first_index:
                if len(windows) > first_index + 1:
                    windows[-2:] = self._align_window_end(*windows[-2:])
                windows[-1] = windows[-1]._replace(uses_end_image=True)
                available_frames = position - windows[-1].start
        if self.has_end_frame and not windows[-1].uses_end_image:
            return self._align_last_window(windows)
        return windows

    @cached_property
    def _segments(self) -> list[_Segment]:
        shots = [shot for shot in self.shot_boundaries if shot.frame < self.frame_count]
        ends = [*(shot.frame for shot in shots[1:]), self.frame_count]
        segments = []
        for shot_index, (shot, shot_end) in enumerate(zip(shots, ends, strict=True)):
            cuts = sorted(frame for frame in self.source_cuts if shot.frame < frame < shot_end)
            for start, end in pairwise([shot.frame, *cuts, shot_end]):
                cut = shot.cut or start in self.source_cuts
                has_end_image = shot.has_end_image and end == shot_end
                segments.append(_Segment(shot_index, start, end, cut, has_end_image, shot.is_exact))
        return segments

    def _get_frame_limit(self, segment_index: int) -> int:
        """Return the frame at which a segment's windows must stop. They may pass its own end."""
        segment = self._segments[segment_index]
        if segment.has_end_image:
            return segment.end
        for later in self._segments[segment_index + 1 :]:
            if later.cut or later.is_exact:
                return later.start
            if later.has_end_image:
                return max(later.start, later.end - self.compression.stride)
        return self.frame_count

    @cached_property
    def _scene_ends(self) -> list[int]:
        return [*(segment.start for segment in self._segments if segment.cut), self.frame_count]

    def get_scene_end(self, window: Window) -> int:
        """Return the frame of the first cut after `window`, or the video's frame count."""
        return self._scene_ends[bisect_right(self._scene_ends, window.end - 1)]

    def get_guide_limit(self, window: Window) -> int:
        """Return the frame from which guides belong to a later window than `window`.

        The last window uses all guides in its full length, so that a longer video can reuse it.
        """
        is_last = window.index == self.window_count - 1
        return window.start + self.window_length if is_last else window.end

    def _align_window_end(self, previous: Window, window: Window) -> tuple[Window, Window]:
        """Move `window` back until it is not trimmed, and trim `previous` instead."""
        start = window.end - self.window_length
        return previous._replace(end=start + window.overlap), window._replace(start=start)

    def _align_last_window(self, windows: list[Window]) -> list[Window]:
        """Move the last window back until its own last frame is the video's."""
        *earlier, last = windows
        start = self.frame_count - self.window_length
        can_trim = earlier and last.overlap and not earlier[-1].uses_end_image
        if can_trim and start > earlier[-1].start:
            earlier[-1], last = self._align_window_end(earlier[-1], last)
        elif last.start - start >= self.compression.stride:
            raise ValueError(
                f"The end frame is frame {self.window_length} of a window, but the last shot has "
                f"only {last.end - last.start} frames. Raise seconds to "
                f"{(last.start + self.window_length) / self.fps:.2f}, or shorten latent_image."
            )
        return [*earlier, last._replace(uses_end_frame=True)]


def build_schedule(
    seconds: float,
    fps: float,
    window_length: int,
    overlap: int = 0,
    *,
    compression: TemporalCompression | None = None,
    shots: Sequence[tuple[float, bool]] = ((0, False),),
    prefix_frame_count: int = 0,
    has_end_frame: bool = False,
    end_image_shots: Collection[int] = (),
    source_cuts: Collection[int] = (),
) -> WindowSchedule:
    """Round `window_length` and `overlap` up for the VAE. Overlap 0 is 1/16 of a window.

    `shots` holds each shot's start in seconds, and whether it cuts. `end_image_shots` holds the
    indices of the shots that have an end image.
    """
    if not 0 < fps <= MAX_FPS:
        raise ValueError(f"fps is {fps:g}, but must be above 0 and at most {MAX_FPS}.")
    if not 0 < seconds <= MAX_SECONDS:
        raise ValueError(
            f"seconds is {seconds:g}, but must be above 0 and at most {MAX_SECONDS:g}."
        )
    if window_length < 1 or overlap < 0:
        raise ValueError(f"A window of {window_length} frames cannot have an overlap of {overlap}.")
    frame_count = max(1, round(seconds * fps))
    if prefix_frame_count >= frame_count:
        raise ValueError(
            f"seconds is {seconds:g}, and the footage to extend is already "
            f"{prefix_frame_count / fps:.2f} seconds long. seconds is the whole length: raise it."
        )
    compression = compression or TemporalCompression()
    overlap = compression.round_up(overlap or max(2, window_length // 16))
    window_length = compression.round_up(window_length)
    has_overlaps = frame_count > window_length or prefix_frame_count or len(shots) > 1
    if has_overlaps and 2 * overlap > window_length:
        raise ValueError(
            f"A window of {window_length} frames is too short for an overlap of {overlap}. "
            f"Lengthen it to {compression.round_up(2 * overlap)} frames or more, or lower the "
            "overlap."
        )
    starts = [round(start * fps) for start, _ in shots]
    starts = _snap_to_cuts(starts, source_cuts, SOURCE_CUT_TOLERANCE * fps)
    boundaries = [
        ShotBoundary(starts[index], cut, index in end_image_shots)
        for index, (_, cut) in enumerate(shots)
    ]
    return WindowSchedule(
        frame_count,
        window_length,
        overlap,
        fps,
        compression,
        boundaries,
        prefix_frame_count,
        has_end_frame,
        frozenset(source_cuts),
    )


def _snap_to_cuts(starts: list[int], cuts: Collection[int], tolerance: float) -> list[int]:
    """Move a shot's start to a cut within `tolerance` frames, if each is the other's nearest."""

    def find_nearest(frames: Collection[int], target: int) -> int:
        return min(frames, key=lambda frame: (abs(frame - target), frame))

    snapped = []
    for start in starts:
        cut = find_nearest([0, *cuts], start)
        is_match = cut and abs(cut - start) <= tolerance and find_nearest(starts, cut) == start
        snapped.append(cut if is_match else start)
    return snapped
