"""The write policy: which detections enter the bank, which leave it, and why."""

import math
import statistics
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from enum import StrEnum
from itertools import batched
from typing import NamedTuple

import torch
from torch import Tensor

from ..identity.detection import Detection
from ..identity.encoder import is_duplicate
from ..identity.references import is_marked, limit_image_size, preprocess_image
from ..identity.sampling import SampledFrame, sample_frames
from ..identity.tracking import (
    Track,
    TrackingResult,
    track_subjects,
)
from ..identity.verdict import Verdict
from .bank import Anchor, MemoryBank, Subject, check_budget

# Below this fraction of its usual height, or of its aspect ratio at the frame's side, the subject
# is partly hidden.
MIN_VISIBLE_RATIO = 0.85
# Within this distance, two detections show one pose, even if a small detail differs.
SAME_POSE_DISTANCE = 0.13
# A detection is an outlier if its neighbors are this much closer to each other than to it.
MAX_OUTLIER_RATIO = 0.5
# Frames for each call of the tracker, and the largest stride between them in footage.
TRACKING_BATCH_SIZE, MAX_FOOTAGE_STRIDE = 16, 8


class WriteReason(StrEnum):
    """Why a sampled frame was or was not written. The values are shown to the user."""

    WRITTEN = "written"
    ABSENT = "the character is absent"
    SOMEONE_ELSE = "someone else"
    UNVERIFIED = "not identified with certainty; a face model, a mask or a closer reference helps"
    TRUNCATED = "cut off by the frame's side"
    OCCLUDED = "partly hidden or far away"
    OUTLIER = "unlike the frames before and after it"
    BLURRED = "blurred"
    REDUNDANT = "too close to an anchor for the threshold"
    OVER_BUDGET = "the bank is full of more distinct anchors"
    FROZEN = "the bank is frozen"


class WriteDecision(NamedTuple):
    frame_index: int
    reason: WriteReason


class BankUpdate(NamedTuple):
    """The bank after a write, and a decision for each sampled frame, in order."""

    bank: MemoryBank
    decisions: tuple[WriteDecision, ...]


def format_decisions(decisions: Iterable[WriteDecision]) -> str:
    """Return a line for each reason, with its frame count and its first frame indices."""
    lines, reasons = [], dict(decisions)
    for reason in WriteReason:
        if indices := [str(index) for index in sorted(reasons) if reasons[index] is reason]:
            listed = ", ".join(indices[:8]) + (", ..." if len(indices) > 8 else "")
            lines.append(f"{len(indices)} of {len(reasons)} sampled frames ({listed}): {reason}")
    return "\n".join(lines)


def update_bank(bank: MemoryBank, tracking: TrackingResult) -> BankUpdate:
    """Insert the detections on verified tracks that are complete, sharp and novel."""
    reasons, candidates = {}, {}
    for frame in tracking.verdicts:
        reasons[frame.frame_index] = {
            Verdict.ABSENT: WriteReason.ABSENT,
            Verdict.SOMEONE_ELSE: WriteReason.SOMEONE_ELSE,
            Verdict.PRESENT: WriteReason.UNVERIFIED,
        }[frame.verdict]
    for track in tracking.tracks:
        for position, observation in enumerate(track.observations if track.is_verified else ()):
            if reason := _find_defect(bank, track, position):
                reasons[observation.frame_index] = reason
            else:
                candidates[observation.frame_index] = observation.detection

    update = insert_anchors(bank, candidates)
    reasons.update(update.decisions)
    # A track's earlier frames were reported by an earlier call, unless they are written only now.
    sampled = {frame.frame_index for frame in tracking.verdicts}
    decisions = (
        WriteDecision(index, reason)
        for index, reason in sorted(reasons.items())
        if index in sampled or reason is WriteReason.WRITTEN
    )
    return BankUpdate(update.bank, tuple(decisions))


def _find_defect(bank: MemoryBank, track: Track, position: int) -> WriteReason | None:
    """Return why the track's observation at `position` would be a poor anchor, if it would."""
    detections = [observation.detection for observation in track.observations]
    _, detection, match = track.observations[position]
    untruncated = [other for other in detections if not other.is_truncated]
    if detection.is_truncated:
        usual_ratio = statistics.median_low(x.aspect_ratio for x in untruncated or bank.references)
        if detection.aspect_ratio < MIN_VISIBLE_RATIO * usual_ratio:
            return WriteReason.TRUNCATED

    # A matching face is valid at any scale, from a close-up to a full body.
    usual_height = statistics.median_high(other.box.height for other in detections)
    if not match.is_same_face and detection.box.height < MIN_VISIBLE_RATIO * usual_height:
        return WriteReason.OCCLUDED

    # A generation artifact is the most novel frame of any video, but the next frame reverts it.
    if 0 < position < len(detections) - 1:
        before, after = detections[position - 1], detections[position + 1]
        step = min(_compute_distance(bank, detection, other) for other in (before, after))
        is_reverted = _compute_distance(bank, before, after) < MAX_OUTLIER_RATIO * step
        if is_reverted and step > SAME_POSE_DISTANCE:
            return WriteReason.OUTLIER
    return None


def insert_anchors(bank: MemoryBank, candidates: Mapping[int, Detection]) -> BankUpdate:
    """Offer detections that are known to be the subject, by frame index in ascending order.

    The most novel pose goes first, from its earliest frame: a later one may have drifted.
    """
    if bank.is_frozen:
        return BankUpdate(bank, tuple(WriteDecision(i, WriteReason.FROZEN) for i in candidates))
    pending = {index: detection for index, detection in candidates.items() if detection.is_sharp}
    reasons = {
        index: WriteReason.REDUNDANT if index in pending else WriteReason.BLURRED
        for index in candidates
    }
    inserted = {}
    while pending := {index: x for index, x in pending.items() if _is_novel(bank, x)}:
        most_novel = max(pending.values(), key=bank.compute_novelty)
        index = next(
            index
            for index, detection in pending.items()
            if _compute_distance(bank, detection, most_novel) < SAME_POSE_DISTANCE
        )
        inserted[index] = detection = pending.pop(index).remove_background()
        anchor = Anchor(detection, bank.compute_entropy(detection))
        bank = _evict_anchors(replace(bank, anchors=(*bank.anchors, anchor)))
    for index, detection in inserted.items():
        is_kept = detection in bank.detections
        reasons[index] = WriteReason.WRITTEN if is_kept else WriteReason.OVER_BUDGET
    return BankUpdate(bank, tuple(WriteDecision(*item) for item in reasons.items()))


def _is_novel(bank: MemoryBank, detection: Detection) -> bool:
    """Eq. 2 alone would store one distant pose repeatedly."""
    return min(bank.compute_novelty(detection), bank.compute_entropy(detection)) > bank.threshold


def _compute_distance(bank: MemoryBank, first: Detection, second: Detection) -> float:
    return float(bank.compute_distance(first.embedding, second.embedding))


def _evict_anchors(bank: MemoryBank) -> MemoryBank:
    """While over budget, drop the written anchor nearest to another: the newer of a pair."""
    while len(bank.anchors) > bank.budget:
        nearest = bank.compute_pairwise_distances().fill_diagonal_(torch.inf).amin(1).tolist()
        written = [index for index, anchor in enumerate(bank.anchors) if not anchor.is_reference]
        bank = drop_anchors(bank, [min(reversed(written), key=lambda i: round(nearest[i], 5))])
    return bank


def drop_anchors(bank: MemoryBank, indices: Collection[int]) -> MemoryBank:
    """Return the bank without the anchors at `indices`, which count from 0."""
    for index in indices:
        if not 0 <= index < len(bank.anchors):
            raise ValueError(f"Anchor index {index} is not from 0 to {len(bank.anchors) - 1}.")
    anchors = tuple(anchor for index, anchor in enumerate(bank.anchors) if index not in indices)
    if not any(anchor.is_reference for anchor in anchors):
        raise ValueError("Every reference image would be dropped. A bank needs at least one.")
    return replace(bank, anchors=anchors)


def merge_banks(bank: MemoryBank, other: MemoryBank) -> MemoryBank:
    """Return the anchors of both, without duplicates, under the threshold and budget of `bank`."""
    if other.encoder_name != bank.encoder_name:
        raise ValueError(
            f"The banks have different encoders, {bank.encoder_name} and {other.encoder_name}. "
            "Connect one encoder to both."
        )
    anchors: list[Anchor] = []
    # References go first, so that a written duplicate never replaces one.
    for anchor in sorted(bank.anchors + other.anchors, key=lambda x: not x.is_reference):
        if not any(is_duplicate(anchor.detection, kept.detection) for kept in anchors):
            anchors.append(anchor)
    merged = replace(bank, anchors=tuple(anchors))
    check_budget(merged.budget, len(merged.references))
    return _evict_anchors(merged)


def track_subject(
    subject: Subject, frames: Sequence[SampledFrame], open_track: Track | None = None
) -> TrackingResult:
    """Track one subject in footage. `open_track` is from the result for the preceding frames."""
    return track_subjects(subject.encoder, {"": subject.bank.gallery}, frames, {"": open_track})[""]


def write_footage(subject: Subject, frames: Sequence[tuple[Tensor, Tensor | None]]) -> BankUpdate:
    """Write from a user's frames and masks. What a mask marks is taken to be the subject."""
    bank, encoder = subject
    stride = max(1, min(math.ceil(len(frames) / TRACKING_BATCH_SIZE), MAX_FOOTAGE_STRIDE))
    if bank.is_frozen:
        indices = range(0, len(frames), stride)
        return BankUpdate(bank, tuple(WriteDecision(i, WriteReason.FROZEN) for i in indices))

    reasons: dict[int, WriteReason] = {}
    if any(is_marked(mask) for _, mask in frames):
        for batch in batched(range(0, len(frames), stride), TRACKING_BATCH_SIZE):
            reasons |= dict.fromkeys(batch, WriteReason.ABSENT)
            candidates = {
                index: encoder.detect_subject(*frames[index], allow_rotation=False)
                for index in batch
                if is_marked(frames[index][1])
            }
            bank, decisions = insert_anchors(bank, candidates)
            reasons.update(decisions)
    else:
        open_track = None
        samples = sample_frames([image for image, _ in frames], stride, is_clip=False)
        for sample_batch in batched(map(_preprocess_frame, samples), TRACKING_BATCH_SIZE):
            tracking = track_subject(Subject(bank, encoder), sample_batch, open_track)
            bank, decisions = update_bank(bank, tracking)
            reasons.update(decisions)
            open_track = tracking.open_track
    return BankUpdate(bank, tuple(WriteDecision(*item) for item in sorted(reasons.items())))


def _preprocess_frame(frame: SampledFrame) -> SampledFrame:
    return frame._replace(image=limit_image_size(preprocess_image(frame.image)[0]))
