"""Multi-subject tracking: detect, segment and propagate, embed, and match.

SAM propagates each subject's mask from frame to frame. It does not know identities, so a track ends
at a cut, where its object is lost, and where its appearance or its face changes abruptly. A track
is verified once any of its detections matches the subject's gallery, and that applies to the whole
track, in both directions. Until a subject has a verified track, every frame is searched for it.

An object belongs to one subject at most. SAM tends to give every subject's query the same object,
and to merge objects that touch, so a merged mask is split, and a search is repeated without the
objects that are assigned.
"""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ..image_ops import resize
from .detection import Detection, compute_containment, compute_iou
from .embedding import embed_subject
from .encoder import IdentityEncoder
from .faces import MAX_FACES, MIN_FACE_HEIGHT, Face, is_same_face
from .localization import erase_objects, refine_face, segment_halves, segment_person
from .matching import Gallery, Match, compare_detections, match_detection
from .references import MIN_MASK_AREA
from .sampling import SampledFrame
from .segmenter import ObjectMemory, SegmentationStream
from .verdict import FrameVerdict, Verdict

# The `partial_similarity` between consecutive samples below which a track has changed its object:
# for disjoint masks, and for identical ones, where no motion explains a change of appearance.
MIN_MOVING_SIMILARITY, MIN_STATIC_SIMILARITY = 0.4, 0.67
# Two masks with a higher IoU are one object.
MAX_DISTINCT_IOU = 0.5
# A mask that lies inside another subject's by more than this fraction is the same object.
MAX_DISTINCT_CONTAINMENT = 0.5
# An unverified track yields its object to a subject whose similarity is higher by this much.
REASSIGNMENT_MARGIN = 0.05
# A mask may hold two subjects if its aspect ratio is this many times the narrowest reference's.
MIN_MERGED_WIDTH_RATIO = 1.2
# With the subjects erased, SAM also finds background objects. A candidate then needs either this
# `semantic_similarity` or this `gallery_similarity`. A rendered sun reached 0.64 and 0.03.
MIN_REMAINDER_SEMANTIC_SIMILARITY, MIN_REMAINDER_SIMILARITY = 0.75, 0.35
# A search segments this many of the detector's boxes.
MAX_CANDIDATES = 6
# An open track carries this many observations into the next call.
MAX_HISTORY_LENGTH = 10


class Observation(NamedTuple):
    frame_index: int
    detection: Detection
    match: Match


@dataclass(frozen=True, eq=False)
class Track:
    """One object in consecutive samples. `is_same_face` is None until a face has decided."""

    observations: tuple[Observation, ...] = ()
    is_same_face: bool | None = None
    is_reidentified: bool = False

    @property
    def is_verified(self) -> bool:
        return self.is_reidentified if self.is_same_face is None else self.is_same_face

    @property
    def verdict(self) -> Verdict:
        matches = [observation.match for observation in self.observations]
        if self.is_same_face is False:
            matches = [match for match in matches if match.is_same_face is False] or matches
        if not self.is_verified and statistics.fmean(x.is_mismatch for x in matches) > 0.5:
            return Verdict.SOMEONE_ELSE
        return Verdict.PRESENT

    def accepts_detection(self, detection: Detection, match: Match) -> bool:
        """Whether `detection`, propagated from the last observation, is still the same object."""
        if match.is_same_face is not None and self.is_same_face is not None:
            return match.is_same_face == self.is_same_face
        previous = self.observations[-1].detection
        iou = compute_iou(detection.mask, resize(previous.mask, *detection.mask.shape) > 0.5)
        threshold = MIN_MOVING_SIMILARITY + iou * (MIN_STATIC_SIMILARITY - MIN_MOVING_SIMILARITY)
        return compare_detections(detection, previous).partial_similarity >= threshold

    def append(self, observation: Observation) -> Self:
        match = observation.match
        return replace(
            self,
            observations=(*self.observations, observation),
            is_same_face=self.is_same_face if match.is_same_face is None else match.is_same_face,
            is_reidentified=self.is_reidentified or match.is_verified,
        )


class TrackingResult(NamedTuple):
    """One subject's tracks, and a verdict for each frame. `open_track` reaches the last frame."""

    tracks: tuple[Track, ...]
    verdicts: tuple[FrameVerdict, ...]
    open_track: Track | None


# By subject id, the `open_track` of the previous call. Immutable, so a retry can start from it.
type TrackerState = Mapping[str, Track | None]


@torch.inference_mode()
def track_subjects(
    encoder: IdentityEncoder,
    galleries: Mapping[str, Gallery],
    frames: Sequence[SampledFrame],
    state: TrackerState | None = None,
) -> dict[str, TrackingResult]:
    """Track the subjects in `galleries` through `frames`, which follow those that left `state`."""
    subjects = {subject_id: _SubjectState(gallery) for subject_id, gallery in galleries.items()}
    for subject_id, subject in subjects.items():
        subject.track = (state or {}).get(subject_id)
    if frames:
        tracker = _Tracker(encoder, list(subjects.values()), frames[0].image)
        for frame in frames:
            tracker.process_frame(frame)
    return {subject_id: subject.build_result(frames) for subject_id, subject in subjects.items()}


@dataclass(eq=False)
class _SubjectState:
    gallery: Gallery
    track: Track | None = None
    memory: ObjectMemory = None
    query: ObjectMemory = None
    closed_tracks: list[Track] = field(default_factory=list)

    def close_track(self) -> None:
        if self.track:
            self.closed_tracks.append(self.track)
        self.track = self.memory = None

    def build_result(self, frames: Sequence[SampledFrame]) -> TrackingResult:
        tracks = (*self.closed_tracks, *filter(None, [self.track]))
        verdicts = {x.frame_index: FrameVerdict(x.frame_index, Verdict.ABSENT) for x in frames}
        for track in tracks:
            for index, detection, match in track.observations:
                if index in verdicts:
                    verdicts[index] = FrameVerdict(
                        index,
                        track.verdict,
                        track.is_verified,
                        match.similarity,
                        match.face_similarity,
                        detection,
                    )
        open_track = self.track and replace(
            self.track, observations=self.track.observations[-MAX_HISTORY_LENGTH:]
        )
        return TrackingResult(tracks, tuple(verdicts.values()), open_track)


class _Option(NamedTuple):
    """A detection that may be assigned to a subject."""

    subject: _SubjectState
    detection: Detection
    match: Match


class _Tracker:
    def __init__(
        self, encoder: IdentityEncoder, subjects: Sequence[_SubjectState], first_image: Tensor
    ) -> None:
        self._encoder, self._subjects = encoder, subjects
        self._uses_faces = any(subject.gallery.has_face for subject in subjects)
        self._faces: list[Face] = []
        # All open tracks end on one frame, from which SAM's memory is rebuilt.
        resumed = [(x, x.track.observations[-1].detection) for x in subjects if x.track]
        self._image = resumed[0][1].image if resumed else first_image
        self._stream = SegmentationStream(encoder.segmenter, self._image)
        for subject, detection in resumed:
            subject.memory = self._stream.start_object(detection.mask)

    def process_frame(self, frame: SampledFrame) -> None:
        self._image = frame.image
        self._stream.set_frame(frame.image)
        if self._encoder.faces and self._uses_faces:
            self._faces = self._encoder.faces.detect_faces(frame.image)

        # 1. Propagate the open tracks. Of two on one object, the better match continues.
        propagated = [] if frame.follows_cut else map(self._propagate_track, self._subjects)
        continued = _assign_options(filter(None, propagated), [])
        candidates: list[Detection] = []
        if len(continued) < len(self._subjects):
            for option in list(continued):
                if halves := self._split_detection(option.detection):
                    continued.remove(option)
                    candidates += halves

        # 2. Search for the subjects that no verified track continues.
        verified = [option for option in continued if _is_verified(option)]
        missing_subjects = _list_unassigned(self._subjects, verified)
        if missing_subjects:
            excluded_masks = [x.detection.mask for x in continued] + [x.mask for x in candidates]
            candidates += self._find_candidates(missing_subjects, excluded_masks)

        # 3. Assign the candidates, and the objects of unverified tracks, by their matches.
        unverified = [option for option in continued if not _is_verified(option)]
        options = self._list_options(missing_subjects, candidates, unverified)
        assigned = self._search_remainder(_assign_options(options, verified))

        by_subject = {option.subject: option for option in assigned}
        for subject in self._subjects:
            if by_subject.get(subject) not in continued:
                subject.close_track()
        for subject, detection, match in assigned:
            if subject.track is None:
                subject.memory = self._stream.start_object(detection.mask)
            observation = Observation(frame.frame_index, detection, match)
            subject.track = (subject.track or Track()).append(observation)

    def _propagate_track(self, subject: _SubjectState) -> _Option | None:
        if subject.track is None:
            return None
        detection = self._embed_mask(self._stream.propagate_object(subject.memory))
        if detection is None:
            return None
        options = self._match_subjects(detection)
        option = next((x for x in options if x.subject is subject), None)
        if option and subject.track.accepts_detection(detection, option.match):
            return option
        return None

    def _match_subjects(self, detection: Detection) -> list[_Option]:
        """Return an option for each subject, best first, or only the best if that is verified."""
        options = [
            _Option(x, detection, match_detection(detection, x.gallery)) for x in self._subjects
        ]
        options.sort(key=lambda option: option.match.rank, reverse=True)
        return options[:1] if options[0].match.is_verified else options

    def _list_options(
        self,
        subjects: Sequence[_SubjectState],
        candidates: Sequence[Detection],
        unverified: Sequence[_Option] = (),
    ) -> list[_Option]:
        """Return the `unverified` tracks, and what else each of `subjects` could be assigned."""
        options = [option for x in candidates for option in self._match_subjects(x)]
        for current in unverified:
            level, similarity = current.match.rank
            min_rank = level, similarity + REASSIGNMENT_MARGIN
            options += [
                x for x in self._match_subjects(current.detection) if x.match.rank > min_rank
            ]
        return [
            *unverified,
            *(x for x in options if x.subject in subjects and x.match.is_same_kind),
        ]

    def _find_candidates(
        self, missing_subjects: Sequence[_SubjectState], excluded_masks: Sequence[Tensor]
    ) -> list[Detection]:
        """Return the detector's people and animals, and what resembles a subject's reference."""
        boxes = self._encoder.detector.detect_characters(self._image)
        masks = [
            segment_person(self._stream, face, self._faces, boxes)
            for face in self._find_known_faces(missing_subjects)
        ]
        box_count = MAX_CANDIDATES + len(self._subjects) - 1
        masks += [self._stream.segment_box(box.corners) for box in boxes[:box_count]]
        masks += [self._search_subject(self._stream, subject) for subject in missing_subjects]
        return self._embed_candidates(masks, excluded_masks)

    def _search_subject(self, stream: SegmentationStream, subject: _SubjectState) -> Tensor | None:
        if subject.query is None:
            reference = subject.gallery.references[0]
            subject.query = stream.encode_query(reference.image, reference.mask)
        return stream.search_object(subject.query)

    def _search_remainder(self, assigned: list[_Option]) -> list[_Option]:
        """Return `assigned`, and the other subjects that are found once its objects are erased."""
        while assigned and (missing_subjects := _list_unassigned(self._subjects, assigned)):
            excluded_masks = [option.detection.mask for option in assigned]
            stream = SegmentationStream(
                self._encoder.segmenter, erase_objects(self._image, excluded_masks)
            )
            masks = [self._search_subject(stream, subject) for subject in missing_subjects]
            options = self._list_options(
                missing_subjects, self._embed_candidates(masks, excluded_masks)
            )
            assigned = _assign_options([x for x in options if _is_foreground(x.match)], assigned)
            if len(assigned) == len(excluded_masks):
                break
        return assigned

    def _embed_candidates(
        self, masks: Sequence[Tensor | None], excluded_masks: Sequence[Tensor]
    ) -> list[Detection]:
        """Embed the masks that repeat no other, and split those that hold two subjects."""
        distinct = list(excluded_masks)
        for mask in masks:
            if mask is not None and all(compute_iou(mask, x) < MAX_DISTINCT_IOU for x in distinct):
                distinct.append(mask)
        detections = filter(None, map(self._embed_mask, distinct[len(excluded_masks) :]))
        return [part for x in detections for part in self._split_detection(x) or [x]]

    def _split_detection(self, detection: Detection) -> list[Detection]:
        """Return the halves that replace a mask of two subjects, or none for a mask of one.

        Both halves must match better than the whole, or one must be verified.
        """
        min_ratio = min(x.aspect_ratio for s in self._subjects for x in s.gallery.references)
        if len(self._subjects) < 2 or detection.aspect_ratio < MIN_MERGED_WIDTH_RATIO * min_ratio:
            return []
        merged_match = self._match_subjects(detection)[0].match
        if merged_match.is_similar:
            return []
        masks = segment_halves(self._stream, detection.mask)
        halves = list(filter(None, map(self._embed_mask, masks)))
        options = _assign_options(self._list_options(self._subjects, halves), [])
        better = [
            x for x in options if x.match.gallery_similarity > merged_match.gallery_similarity
        ]
        return [x.detection for x in better if len(better) == 2 or x.match.is_similar]

    def _find_known_faces(self, subjects: Sequence[_SubjectState]) -> list[Face]:
        known = [x.face for subject in subjects for x in subject.gallery.references if x.face]
        faces = filter(None, map(self._embed_face, self._faces[:MAX_FACES]))
        return [face for face in faces if any(is_same_face(face, other) for other in known)]

    def _embed_mask(self, mask: Tensor | None) -> Detection | None:
        if mask is None or mask.count_nonzero() < MIN_MASK_AREA:
            return None
        face = next((face for face in self._faces if face.is_under(mask)), None)
        return embed_subject(self._encoder.semantic, self._image, mask, self._embed_face(face))

    def _embed_face(self, face: Face | None) -> Face | None:
        if self._encoder.faces is None or face is None or face.box.height < MIN_FACE_HEIGHT:
            return None
        # As for a reference, so that both are aligned alike.
        face = refine_face(self._encoder.faces, self._image, face) or face
        return self._encoder.faces.embed_face(self._image, face)


def _assign_options(options: Iterable[_Option], assigned: Sequence[_Option]) -> list[_Option]:
    """Extend `assigned`, best match first, with no subject and no object in it twice."""
    result = list(assigned)
    for option in sorted(options, key=lambda x: x.match.rank, reverse=True):
        if not any(_is_conflict(option, other) for other in result):
            result.append(option)
    return result


def _is_foreground(match: Match) -> bool:
    return (
        match.semantic_similarity >= MIN_REMAINDER_SEMANTIC_SIMILARITY
        or match.gallery_similarity >= MIN_REMAINDER_SIMILARITY
    )


def _is_conflict(first: _Option, second: _Option) -> bool:
    if first.subject is second.subject:
        return True
    containment = compute_containment(first.detection.mask, second.detection.mask)
    return containment > MAX_DISTINCT_CONTAINMENT


def _list_unassigned(
    subjects: Sequence[_SubjectState], assigned: Sequence[_Option]
) -> list[_SubjectState]:
    return [x for x in subjects if all(option.subject is not x for option in assigned)]


def _is_verified(option: _Option) -> bool:
    """Whether the subject's open track is verified, once `option` continues it."""
    track = option.subject.track or Track()
    return track.append(Observation(0, option.detection, option.match)).is_verified
