"""The window loop. `generate_window` shows the steps of one window in order."""

import math
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .identity.sampling import SampledFrame, sample_frames
from .identity.tracking import Track, TrackerState, TrackingResult
from .identity.verdict import Verdict, summarize_verdicts
from .memory.bank import Subject
from .memory.cast import (
    Cast,
    CharacterAnchors,
    CharacterUpdate,
    replace_characters,
    track_cast,
    update_cast,
)
from .memory.selection import rank_anchors
from .video.color_drift import correct_color_drift
from .video.latents import Latents, crossfade_overlap
from .video.schedule import Window, WindowSchedule

TRACKED_FRAMES_PER_WINDOW = 10
MIN_TRACKING_STRIDE = 4
# A GPU may decode the same latents this differently in another run.
DECODE_TOLERANCE = 0.02


class WindowRequest(NamedTuple):
    """One attempt at a window, which must begin with `overlap_frames` and reads `characters`.

    A causal VAE reads a window's first latent as a single image, so the backend encodes the overlap
    again. `characters` is empty when there is no memory. `take_index` is 0 for the film's take.
    """

    window: Window
    attempt_index: int
    overlap_frames: Tensor | None
    characters: tuple[CharacterAnchors, ...] = ()
    take_index: int = 0


class Backend(Protocol):
    """A host's video model and VAE. Frames are [frame, y, x, rgb] in 0..1."""

    def denoise(self, request: WindowRequest) -> Latents:
        """Capture the K/V of the anchors that fit the token budget, and sample reading them."""

    def decode(self, latents: Tensor) -> Tensor: ...


class PinnedTake(NamedTuple):
    """A shot's stored windows. `boundary_frame` is the last frame before it, unless it cuts."""

    latents: Sequence[Latents]
    boundary_frame: Tensor | None = None


class ShotOptions(NamedTuple):
    """`names` selects from the cast; None is all of it. `subject` replaces its one character's."""

    names: Sequence[str] | None = None
    subject: Subject | None = None
    take_count: int = 1
    pinned_take: PinnedTake | None = None


@dataclass(frozen=True)
class GenerationOptions:
    """`prefix_chunks` is footage to extend. `windows` limits the video to some whole scenes."""

    max_retries: int = 0
    color_correction: float = 1.0
    shots: Mapping[int, ShotOptions] = field(default_factory=dict)
    prefix_chunks: Iterable[Tensor] = ()
    windows: Sequence[Window] | None = None

    def __post_init__(self) -> None:
        if self.max_retries < 0:
            raise ValueError(f"retakes is {self.max_retries}, but must be 0 or more.")
        if not 0 <= self.color_correction <= 1:
            raise ValueError(f"hold_colour is {self.color_correction:g}, but must be from 0 to 1.")


class VideoChunk(NamedTuple):
    """A take's next frames, and the cast after them. Footage has no `request` or `latents`."""

    frames: Tensor
    cast: Cast
    request: WindowRequest | None = None
    latents: Latents | None = None
    # For the characters that were tracked. One frozen bank without retries is not.
    updates: tuple[CharacterUpdate, ...] = ()
    # Whether it begins a pinned take that continued other frames than those now before it.
    is_discontinuous: bool = False

    @property
    def window(self) -> Window | None:
        return None if self.request is None else self.request.window


class WindowState(NamedTuple):
    """What one window hands to the next. `cast` holds the shot's characters."""

    cast: Cast
    open_tracks: TrackerState
    overlap_frames: Tensor | None = None
    color_reference: Tensor | None = None


class _Attempt(NamedTuple):
    request: WindowRequest
    latents: Latents
    frames: Tensor
    tracking: dict[str, TrackingResult]


def generate_window(
    backend: Backend,
    schedule: WindowSchedule,
    window: Window,
    state: WindowState,
    options: GenerationOptions,
    take_index: int = 0,
) -> tuple[VideoChunk, WindowState]:
    """Return all of one window's frames, and the state after it."""
    cast, frame_count = state.cast, window.end - window.start
    starts_shot = schedule.windows[max(0, window.index - 1)].shot_index != window.shot_index
    # 1. Select each character's anchors, and locate it in the first frames.
    characters = tuple(
        CharacterAnchors(
            character.name,
            rank_anchors(character.subject.bank),
            _get_mask(state.open_tracks.get(character.name)) if window.start else character.mask,
        )
        for character in cast
    )
    is_tracked = len(cast) > 1 or any(
        options.max_retries or not character.subject.bank.is_frozen for character in cast
    )

    best: _Attempt | None = None
    for attempt_index in range(options.max_retries + 1):
        # 2. Capture their K/V, and denoise.
        request = WindowRequest(window, attempt_index, state.overlap_frames, characters, take_index)
        latents = backend.denoise(request)
        _check_finite(latents, window)

        # 3. Decode.
        latent_count = schedule.compression.count_latents(frame_count)
        frames = backend.decode(latents.video[:, :, :latent_count])[:frame_count]
        if state.overlap_frames is not None and not starts_shot:
            crossfade_overlap(state.overlap_frames, frames)

        # 4. Track the characters, and try again if the window shows someone else for any of them.
        tracking = {}
        if is_tracked:
            samples = _sample_new_frames(frames, window.start, window.overlap)
            tracking = track_cast(cast, samples, state.open_tracks, is_generated=True)
        attempt = _Attempt(request, latents, frames, tracking)
        if best is None or _rank_attempt(attempt) > _rank_attempt(best):
            best = attempt
        if not _list_impostor_scores(attempt):
            break
    assert best is not None
    request, latents, frames, tracking = best

    # 5. Correct color drift, before the last frames condition the next window.
    color_reference = correct_color_drift(
        frames, state.overlap_frames, state.color_reference, options.color_correction
    )
    if state.overlap_frames is not None and starts_shot:
        _continue_overlap(state.overlap_frames, frames)

    # 6. Update the banks.
    cast, updates = update_cast(cast, tracking)
    state = WindowState(cast, _get_open_tracks(tracking), color_reference=color_reference)
    return VideoChunk(frames, cast, request, latents, updates), state


def generate_video(
    backend: Backend,
    schedule: WindowSchedule,
    cast: Cast = (),
    options: GenerationOptions | None = None,
) -> Iterator[VideoChunk]:
    """Yield the footage's chunks and then one for each window: `schedule.frame_count` frames.

    The frames that the next window repeats are delivered with that window, after the crossfade. A
    shot's other takes come before the film's, and change neither the cast nor the later shots.
    """
    options = options or GenerationOptions()
    windows = schedule.windows if options.windows is None else options.windows
    state = yield from _track_footage(options.prefix_chunks, cast, schedule.windows[0].overlap)
    cast, had_own_subject = state.cast, False
    for shot_index, group in groupby(windows, key=lambda window: window.shot_index):
        shot, shot_windows = options.shots.get(shot_index, ShotOptions()), list(group)
        shot_cast = tuple(
            character._replace(subject=shot.subject or character.subject)
            for character in cast
            if shot.names is None or character.name in shot.names
        )
        continues_tracks = shot_windows[0].overlap and not (shot.subject or had_own_subject)
        start_state = WindowState(
            shot_cast, state.open_tracks if continues_tracks else {}, state.overlap_frames
        )
        for take_index in reversed(range(shot.take_count)):
            take = _Take(shot_windows, take_index, None if take_index else shot.pinned_take)
            state = yield from _generate_take(backend, schedule, take, start_state, cast, options)
        if not (had_own_subject := shot.subject is not None):
            cast = replace_characters(cast, state.cast)


class _Take(NamedTuple):
    windows: Sequence[Window]
    take_index: int
    pinned: PinnedTake | None


class _PinnedBackend(NamedTuple):
    backend: Backend
    latents: Mapping[Window, Latents]

    def denoise(self, request: WindowRequest) -> Latents:
        return self.latents[request.window]

    def decode(self, latents: Tensor) -> Tensor:
        return self.backend.decode(latents)


def _generate_take(
    backend: Backend,
    schedule: WindowSchedule,
    take: _Take,
    state: WindowState,
    cast: Cast,
    options: GenerationOptions,
) -> Generator[VideoChunk, None, WindowState]:
    """Yield a chunk for each of the take's windows, and return the state after the last."""
    windows, previous_frames, is_discontinuous = take.windows, None, False
    if take.pinned:
        backend = _PinnedBackend(backend, dict(zip(windows, take.pinned.latents, strict=False)))
        options, boundary_frame = replace(options, max_retries=0), take.pinned.boundary_frame
        if boundary_frame is not None and state.overlap_frames is not None:
            # The take continues its stored `boundary_frame`, so that its frames do not change.
            previous_frames = state.overlap_frames
            difference = (boundary_frame - previous_frames[-1].cpu()).abs().max()
            is_discontinuous = bool(difference > DECODE_TOLERANCE)
            open_tracks = {} if is_discontinuous else state.open_tracks
            state = WindowState(state.cast, open_tracks, boundary_frame.expand_as(previous_frames))

    has_own_subject = options.shots.get(windows[0].shot_index, ShotOptions()).subject is not None
    for window in windows:
        chunk, state = generate_window(backend, schedule, window, state, options, take.take_index)
        if previous_frames is not None:
            chunk.frames[: window.overlap] = previous_frames
            chunk, previous_frames = chunk._replace(is_discontinuous=is_discontinuous), None
        next_windows = schedule.windows[window.index + 1 : window.index + 2]
        is_end = not next_windows or (take.take_index and window == windows[-1])
        frames, overlap_frames = _split_overlap(
            chunk.frames, 0 if is_end else next_windows[0].overlap
        )
        open_tracks = {} if overlap_frames is None else state.open_tracks
        state = state._replace(open_tracks=open_tracks, overlap_frames=overlap_frames)
        if not has_own_subject:
            cast = replace_characters(cast, state.cast)
        yield chunk._replace(frames=frames, cast=cast)
        # The next window needs this memory. Callers drop their reference too.
        del chunk, frames
    return state


def _track_footage(
    chunks: Iterable[Tensor], cast: Cast, overlap: int
) -> Generator[VideoChunk, None, WindowState]:
    """Yield the footage less its last `overlap` frames, and write from it to the banks."""
    state, first_index = WindowState(cast, {}), 0
    is_tracked = len(cast) > 1 or not all(x.subject.bank.is_frozen for x in cast)
    for frames in chunks:
        skip_count, tracking = 0, {}
        if state.overlap_frames is not None:
            skip_count = len(state.overlap_frames)
            frames = torch.cat([state.overlap_frames, frames])
        if is_tracked:
            samples = _sample_new_frames(frames, first_index, skip_count)
            tracking = track_cast(cast, samples, state.open_tracks, is_generated=False)
        cast, updates = update_cast(cast, tracking)
        frames, overlap_frames = _split_overlap(frames, overlap)
        state = WindowState(cast, _get_open_tracks(tracking), overlap_frames)
        first_index += len(frames)
        yield VideoChunk(frames, cast, updates=updates)
    return state


def _get_open_tracks(tracking: Mapping[str, TrackingResult]) -> TrackerState:
    return {name: result.open_track for name, result in tracking.items()}


def _get_mask(track: Track | None) -> Tensor | None:
    """Return where the track ends, unless it follows someone else."""
    if track is None or track.verdict is not Verdict.PRESENT:
        return None
    return track.observations[-1].detection.mask.float()


def _check_finite(latents: Latents, window: Window) -> None:
    if not latents.is_finite:
        raise ValueError(
            f"The model gave NaN or infinite values in window {window.index + 1}. "
            "Try a higher precision, or a lower cfg or strength."
        )


def _list_impostor_scores(attempt: _Attempt) -> list[float]:
    """Return the identity score of each character for whom the attempt shows someone else."""
    verdicts = [summarize_verdicts(x.verdicts) for x in attempt.tracking.values() if x.verdicts]
    return [x.identity_score or 0.0 for x in verdicts if x.verdict is Verdict.SOMEONE_ELSE]


def _rank_attempt(attempt: _Attempt) -> tuple[int, float]:
    scores = _list_impostor_scores(attempt)
    return -len(scores), sum(scores)


def _split_overlap(frames: Tensor, overlap: int) -> tuple[Tensor, Tensor | None]:
    count = max(0, len(frames) - overlap)
    return frames[:count], frames[count:].clone() if overlap else None


def _continue_overlap(overlap_frames: Tensor, frames: Tensor) -> None:
    """Spread the VAE's round-trip error over the frames after the overlap.

    A crossfade would let a shot alter the last frames of the previous one.
    """
    count = len(overlap_frames)
    error = overlap_frames[-1].to(frames) - frames[count - 1]
    for offset, frame in enumerate(frames[count : 2 * count]):
        frame.add_(error, alpha=(count - offset) / (count + 1))
    frames[:count] = overlap_frames


def _sample_new_frames(frames: Tensor, first_index: int, skip_count: int) -> list[SampledFrame]:
    """Return evenly spaced frames after the first `skip_count`, which were tracked before."""
    new_count = len(frames) - skip_count
    stride = max(MIN_TRACKING_STRIDE, math.ceil(new_count / TRACKED_FRAMES_PER_WINDOW))
    return list(sample_frames(frames, stride, skip_count=skip_count, first_index=first_index))
