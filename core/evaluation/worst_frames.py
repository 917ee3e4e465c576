"""Selects a report's worst frames from a stream of samples, in constant memory."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ..identity.verdict import Verdict
from .metrics import FrameMetrics

# The report lists this many worst frames, at least this many seconds apart.
WORST_FRAME_COUNT, MIN_WORST_FRAME_GAP = 3, 2.0
VERDICTS_WORST_FIRST = (Verdict.SOMEONE_ELSE, Verdict.ABSENT, Verdict.PRESENT)


class FramePreview(NamedTuple):
    """`image` [y, x, rgb] is downscaled, and dimmed outside the mask that was scored."""

    metrics: FrameMetrics
    image: Tensor


class WorstFrameSelector:
    """Finds the worst frames of a stream, while buffering a constant number of them."""

    # A selected frame excludes at most the candidates of its two neighboring intervals.
    CANDIDATE_COUNT = 3 * WORST_FRAME_COUNT - 2

    def __init__(self) -> None:
        self._candidates: list[FramePreview] = []
        self._interval_worst: FramePreview | None = None
        self._was_absent = False

    def add_frame(self, preview: FramePreview) -> None:
        if self._interval_worst and _get_interval(self._interval_worst) != _get_interval(preview):
            self._close_interval()
        self._interval_worst = min(self._interval_worst or preview, preview, key=_get_rank)

    def select_frames(self) -> list[FramePreview]:
        """End the stream, and return its worst frames, worst first."""
        self._close_interval()
        indices = select_spaced_indices([x.metrics.seconds for x in self._candidates])
        return [self._candidates[index] for index in indices]

    def _close_interval(self) -> None:
        """Make the interval's worst frame a candidate. A run of absent ones counts once."""
        worst, self._interval_worst = self._interval_worst, None
        if worst is None:
            return
        is_absent = worst.metrics.verdict.verdict is Verdict.ABSENT
        if not (is_absent and self._was_absent):
            ranked = sorted([*self._candidates, worst], key=_get_rank)
            self._candidates = ranked[: self.CANDIDATE_COUNT]
        self._was_absent = is_absent


def _get_interval(preview: FramePreview) -> float:
    return preview.metrics.seconds // MIN_WORST_FRAME_GAP


def _get_rank(preview: FramePreview) -> tuple[int, float, float]:
    """Return a sort key, worst first: by verdict, then by the face, then by the masked crop."""
    sample = preview.metrics
    return (
        VERDICTS_WORST_FIRST.index(sample.verdict.verdict),
        math.inf if sample.face_sim is None else sample.face_sim,
        sample.likeness or 0.0,
    )


def select_spaced_indices(timestamps: Sequence[float]) -> list[int]:
    """Greedily select up to `WORST_FRAME_COUNT` timestamps that are `MIN_WORST_FRAME_GAP` apart."""
    indices: list[int] = []
    for index, seconds in enumerate(timestamps):
        if all(abs(seconds - timestamps[other]) >= MIN_WORST_FRAME_GAP for other in indices):
            indices.append(index)
            if len(indices) == WORST_FRAME_COUNT:
                break
    return indices
