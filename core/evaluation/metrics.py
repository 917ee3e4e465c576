"""Computes identity and motion metrics on frames sampled from a streamed video."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from ..identity.detection import Detection
from ..identity.embedding import crop_foreground
from ..identity.encoder import IdentityEncoder
from ..identity.matching import Gallery
from ..identity.references import MAX_IMAGE_SIDE
from ..identity.sampling import SampledFrame, create_thumbnail, detect_cuts
from ..identity.tracking import TrackerState, track_subjects
from ..identity.verdict import FrameVerdict, Verdict, compute_mean
from ..image_ops import downscale_image, pad_to_square
from ..video.reader import TIMESTAMP_RESOLUTION
from .shot_list import PlannedShot, ShotList

DEFAULT_SAMPLE_RATE = 2.0
BATCH_SIZE = 8
# Motion is measured on gray frames of about this many pixels, where noise averages out.
MOTION_CELLS = 64 * 36


class FrameMetrics(NamedTuple):
    """A metric is None where its model, a face, the subject or a second frame is missing.

    `last_frame_seconds` is the timestamp of the last frame before the next sample. With a plan,
    a sample `is_judged` only in a shot that has the character; the others measure only motion.
    """

    seconds: float
    last_frame_seconds: float
    face_sim: float | None
    likeness: float | None
    clip_i: float | None
    vcd: float | None
    subject_consistency: float | None
    motion: float | None
    verdict: FrameVerdict
    shot_number: int | None = None
    is_judged: bool = True


class ScoredFrame(NamedTuple):
    """`mask` [y, x] marks what was scored in `image` [y, x, rgb], unless the subject is absent."""

    metrics: FrameMetrics
    image: Tensor
    mask: Tensor | None


class _Segment(NamedTuple):
    """A sampled frame, the frame before it, and each frame's data up to the next sample.

    It lies within one `shot`. If it starts at a cut of the plan, it has no `previous_image`.
    """

    frame_index: int
    image: Tensor
    previous_image: Tensor | None
    shot: PlannedShot | None
    starts_at_cut: bool
    timestamps: list[float]
    motions: list[float]
    thumbnails: list[Tensor]


def score_frames(
    encoder: IdentityEncoder,
    galleries: Mapping[str, Gallery],
    frames: Iterable[tuple[float, Tensor]],
    sample_rate: float = DEFAULT_SAMPLE_RATE,
    shot_list: ShotList | None = None,
) -> Iterator[dict[str, ScoredFrame]]:
    """Yield each sample, by character. `frames` yields each frame's time and uint8 [y, x, rgb].

    `sample_rate` is in Hz. The whole cast is tracked in every shot, so that a character who
    appears unplanned is not taken for another's impostor.
    """
    if not 0 < sample_rate < math.inf:
        raise ValueError(f"The sample rate is {sample_rate:g} per second, but must be above 0.")
    scorers = {name: _CharacterScorer(encoder, gallery) for name, gallery in galleries.items()}
    segments = _split_segments(frames, sample_rate, shot_list)
    for segment, verdicts in _track_segments(encoder, galleries, segments):
        smoothness = _compute_cosine(
            _embed_with_clip(encoder, segment.image),
            _embed_with_clip(encoder, segment.previous_image),
        )
        vcd = None if smoothness is None else 1 - smoothness
        sample = {}
        for name, scorer in scorers.items():
            is_judged = shot_list is None or bool(segment.shot and segment.shot.has_character(name))
            sample[name] = scorer.score_segment(segment, verdicts[name] if is_judged else None, vcd)
        yield sample


class _CharacterScorer:
    """Scores one character in consecutive samples, against its gallery's references only."""

    def __init__(self, encoder: IdentityEncoder, gallery: Gallery) -> None:
        self._encoder = encoder
        self._clip_references = [self._embed_subject(x) for x in gallery.references]
        self._first_token: Tensor | None = None
        self._previous_token: Tensor | None = None

    def score_segment(
        self, segment: _Segment, verdict: FrameVerdict | None, vcd: float | None
    ) -> ScoredFrame:
        """`verdict` is None where the character is not judged."""
        is_judged = verdict is not None
        verdict = verdict or FrameVerdict(segment.frame_index, Verdict.ABSENT)
        if segment.starts_at_cut:
            self._previous_token = None
        detection = verdict.detection
        embedding = self._embed_subject(detection)
        token = detection.appearance.class_token if detection else None
        metrics = FrameMetrics(
            seconds=segment.timestamps[0],
            last_frame_seconds=segment.timestamps[-1],
            face_sim=verdict.face_similarity,
            likeness=verdict.similarity,
            clip_i=_find_max(_compute_cosine(embedding, x) for x in self._clip_references),
            vcd=vcd,
            subject_consistency=compute_mean(
                _compute_cosine(token, x) for x in (self._first_token, self._previous_token)
            ),
            motion=compute_mean(segment.motions),
            # A detection holds its whole frame, and the caller keeps every sample's metrics.
            verdict=verdict._replace(detection=None),
            shot_number=segment.shot.number if segment.shot else None,
            is_judged=is_judged,
        )
        if token is not None:
            self._previous_token = token
            if self._first_token is None:
                self._first_token = token
        return ScoredFrame(metrics, segment.image, detection.mask if detection else None)

    def _embed_subject(self, detection: Detection | None) -> Tensor | None:
        if detection is None:
            return None
        return _embed_with_clip(self._encoder, crop_foreground(detection.image, detection.mask))


def _embed_with_clip(encoder: IdentityEncoder, image: Tensor | None) -> Tensor | None:
    if encoder.clip is None or image is None:
        return None
    return encoder.clip.encode(pad_to_square(image)).embedding


def _track_segments(
    encoder: IdentityEncoder, galleries: Mapping[str, Gallery], segments: Iterable[_Segment]
) -> Iterator[tuple[_Segment, dict[str, FrameVerdict]]]:
    state: TrackerState = {}
    earlier_thumbnails: list[Tensor] = []
    for batch in itertools.batched(segments, BATCH_SIZE):
        previous_index = batch[0].frame_index - len(earlier_thumbnails)
        thumbnails = earlier_thumbnails + [x for segment in batch for x in segment.thumbnails]
        cuts = [previous_index + cut for cut in detect_cuts(thumbnails)]
        cuts += [segment.frame_index for segment in batch if segment.starts_at_cut]
        samples = []
        for segment in batch:
            follows_cut = any(previous_index < cut <= segment.frame_index for cut in cuts)
            samples.append(SampledFrame(segment.frame_index, segment.image, follows_cut))
            previous_index = segment.frame_index
        tracking = track_subjects(encoder, galleries, samples, state)
        state = {name: result.open_track for name, result in tracking.items()}
        earlier_thumbnails = batch[-1].thumbnails
        for index, segment in enumerate(batch):
            yield segment, {name: result.verdicts[index] for name, result in tracking.items()}


def _find_max(values: Iterable[float | None]) -> float | None:
    return max((value for value in values if value is not None), default=None)


def _compute_cosine(a: Tensor | None, b: Tensor | None) -> float | None:
    return None if a is None or b is None else float(F.cosine_similarity(a, b, dim=0))


def _split_segments(
    frames: Iterable[tuple[float, Tensor]], sample_rate: float, shot_list: ShotList | None
) -> Iterator[_Segment]:
    """Sample at `sample_rate`, and also at each shot's first frame."""
    last: tuple[float, Tensor, Tensor] | None = None
    segment, next_sample_time = None, 0.0
    for index, (seconds, pixels) in enumerate(frames):
        shot = shot_list.find_shot(seconds + TIMESTAMP_RESOLUTION) if shot_list else None
        if segment is None or seconds >= next_sample_time or shot != segment.shot:
            if segment:
                yield segment
            is_cut = bool(segment and shot and shot != segment.shot and shot.is_cut)
            if is_cut:
                last = None
            previous_image = _convert_to_image(last[1]) if last else None
            image = _convert_to_image(pixels)
            segment = _Segment(index, image, previous_image, shot, is_cut, [], [], [])
            next_index = math.floor((seconds + 2 * TIMESTAMP_RESOLUTION) * sample_rate) + 1
            next_sample_time = next_index / sample_rate - TIMESTAMP_RESOLUTION
        segment.timestamps.append(seconds)
        segment.thumbnails.append(create_thumbnail(pixels) / 255)
        gray = _convert_to_gray(pixels)
        if last and seconds > last[0]:
            segment.motions.append(float((gray - last[2]).abs().mean()) / (seconds - last[0]))
        last = seconds, pixels, gray
    if segment:
        yield segment


def _convert_to_image(pixels: Tensor) -> Tensor:
    return downscale_image(pixels, MAX_IMAGE_SIDE) / 255


def _convert_to_gray(pixels: Tensor) -> Tensor:
    """Return the green channel less its mean, so that flicker does not count as motion."""
    cell = max(1, round(math.sqrt(pixels.shape[0] * pixels.shape[1] / MOTION_CELLS)))
    gray = F.avg_pool2d(pixels[None, ..., 1].float(), cell, ceil_mode=True) / 255
    return gray - gray.mean()
