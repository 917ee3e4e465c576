"""The verdict on a frame and on a stretch of frames: present, absent or someone else."""

import statistics
from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import NamedTuple

from .detection import Detection

# One frame alone does not make a stretch someone else's.
MIN_IMPOSTOR_FRAMES = 2


class Verdict(StrEnum):
    PRESENT = "present"
    ABSENT = "absent"
    SOMEONE_ELSE = "someone else"


class FrameVerdict(NamedTuple):
    """The best candidate in one frame. Its fields are None where the subject is absent.

    A candidate is `PRESENT` unless it is clearly someone else; `is_verified` is the stricter test
    that writing requires. `similarity` compares masked crops, and `face_similarity` faces, both
    with the user's references.
    """

    frame_index: int
    verdict: Verdict
    is_verified: bool = False
    similarity: float | None = None
    face_similarity: float | None = None
    detection: Detection | None = None


class StretchVerdict(NamedTuple):
    """`presence` is the fraction of `PRESENT` frames. The similarities are means, where defined."""

    first_index: int
    last_index: int
    verdict: Verdict
    presence: float
    similarity: float | None
    face_similarity: float | None

    @property
    def identity_score(self) -> float | None:
        return self.similarity if self.face_similarity is None else self.face_similarity


def summarize_verdicts(frames: Sequence[FrameVerdict]) -> StretchVerdict:
    """Return one verdict for one or more frames.

    It is `SOMEONE_ELSE` by the majority of those with a detection, and else `ABSENT` if the
    subject is missing from most frames.
    """
    verdicts = [frame.verdict for frame in frames]
    present_count, impostor_count = map(verdicts.count, (Verdict.PRESENT, Verdict.SOMEONE_ELSE))
    is_mostly_empty = 2 * verdicts.count(Verdict.ABSENT) > len(frames)
    verdict = Verdict.PRESENT if present_count and not is_mostly_empty else Verdict.ABSENT
    if impostor_count > present_count and impostor_count >= min(MIN_IMPOSTOR_FRAMES, len(frames)):
        verdict = Verdict.SOMEONE_ELSE
    return StretchVerdict(
        frames[0].frame_index,
        frames[-1].frame_index,
        verdict,
        present_count / len(frames),
        compute_mean(frame.similarity for frame in frames),
        compute_mean(frame.face_similarity for frame in frames),
    )


def compute_mean(values: Iterable[float | None]) -> float | None:
    """Return the mean of the values that are not None, if there are any."""
    defined = [value for value in values if value is not None]
    return statistics.fmean(defined) if defined else None
