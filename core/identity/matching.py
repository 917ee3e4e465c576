"""Identification: how well a detection matches a subject, by its face or else its masked crop."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .detection import Detection
from .faces import OTHER_FACE_COSINE, SAME_FACE_COSINE

# The `similarity` that identifies a subject without a face. Real look-alikes reached 0.74.
MIN_VERIFIED_SIMILARITY = 0.8
# The same in frames that were generated from the bank, whose softer detail lowers the similarity.
MIN_GENERATED_SIMILARITY = 0.75
# Below this `relit_similarity`, a detection is clearly another subject.
MIN_RELIT_SIMILARITY = 0.55
# Below this `semantic_similarity`, a detection is background or another kind of object.
MIN_SEMANTIC_SIMILARITY = 0.4
# The RGB distance at which the similarity of two colors has fallen to 1/e.
COLOR_BANDWIDTH = 0.3
MAX_LIGHT_GAIN = 2.0


class Comparison(NamedTuple):
    """Similarities of two masked crops, each 1 for identical ones.

    `semantic_similarity` is DINOv2's alone, which hardly depends on color. `similarity` also
    requires each crop's colors on the other. `partial_similarity` requires that in one direction
    only, as a back or a close-up shows a subset of the colors. `relit_similarity` also allows a
    change of light, as a gain for each channel.
    """

    semantic_similarity: float
    similarity: float
    partial_similarity: float
    relit_similarity: float


def compare_detections(first: Detection, second: Detection) -> Comparison:
    a, b = first.appearance, second.appearance
    cosines = a.patch_features @ b.patch_features.T
    patch_cosine = (cosines.amax(0).mean() + cosines.amax(1).mean()) / 2
    semantic = float(a.class_token @ b.class_token + patch_cosine) / 2

    directions = _match_colors(cosines, a.patch_colors, b.patch_colors)
    gain = (b.patch_colors.mean(0) + 1e-3) / (a.patch_colors.mean(0) + 1e-3)
    gain = gain.clamp(1 / MAX_LIGHT_GAIN, MAX_LIGHT_GAIN)
    relit_directions = _match_colors(cosines, a.patch_colors * gain, b.patch_colors)
    return Comparison(
        semantic,
        semantic * sum(directions) / 2,
        semantic * max(directions),
        semantic * max(*directions, min(relit_directions)),
    )


def _match_colors(cosines: Tensor, first: Tensor, second: Tensor) -> tuple[float, float]:
    """Return the color similarity of the patches `first` to `second`, and of the reverse."""
    colors = torch.exp(-(torch.cdist(first, second) / COLOR_BANDWIDTH).square())
    return _score_rows(cosines, colors), _score_rows(cosines.T, colors.T)


def _score_rows(cosines: Tensor, colors: Tensor) -> float:
    """Pair each row's patch with its best column, and average the worse half's color similarity."""
    matched = colors.gather(1, (cosines * colors).argmax(1, keepdim=True))[:, 0]
    return float(matched.topk(max(1, len(matched) // 2), largest=False).values.mean())


def compute_face_similarity(detection: Detection, references: Sequence[Detection]) -> float | None:
    """Return the best ArcFace cosine to the references, or None if either side has no face."""
    if detection.face is None:
        return None
    embeddings = [reference.face.embedding for reference in references if reference.face]
    return max((float(detection.face.embedding @ other) for other in embeddings), default=None)


class Gallery(NamedTuple):
    """One subject's known detections: the user's references, and the written anchors."""

    references: Sequence[Detection]
    written: Sequence[Detection] = ()
    min_similarity: float = MIN_VERIFIED_SIMILARITY

    @property
    def has_face(self) -> bool:
        return any(reference.face for reference in self.references)


class Match(NamedTuple):
    """A detection against a gallery.

    `similarity` and `face_similarity` are to the references only, so drift cannot raise them.
    `gallery_similarity` and `semantic_similarity` include the written anchors. `is_same_face` is
    None if no face decides.
    """

    similarity: float
    gallery_similarity: float
    semantic_similarity: float
    face_similarity: float | None
    is_same_face: bool | None
    is_same_kind: bool
    is_mismatch: bool
    is_similar: bool

    @property
    def is_verified(self) -> bool:
        return self.is_similar if self.is_same_face is None else self.is_same_face

    @property
    def rank(self) -> tuple[int, float]:
        """A sort key in which a face outweighs any similarity of crops."""
        if self.is_same_face and self.face_similarity is not None:
            return 2, self.face_similarity
        return int(self.is_same_face is None), self.gallery_similarity


def match_detection(detection: Detection, gallery: Gallery) -> Match:
    to_references = [compare_detections(detection, other) for other in gallery.references]
    comparisons = to_references + [compare_detections(detection, x) for x in gallery.written]
    best = Comparison(*map(max, zip(*comparisons, strict=True)))

    face_similarity = compute_face_similarity(detection, gallery.references)
    is_same_face = None
    # A person who is known by their face may change clothes.
    is_mismatch = not gallery.has_face and best.relit_similarity < MIN_RELIT_SIMILARITY
    if face_similarity is not None:
        if face_similarity >= SAME_FACE_COSINE:
            is_same_face = True
        elif detection.has_clear_face:
            is_same_face, is_mismatch = False, face_similarity < OTHER_FACE_COSINE
    return Match(
        similarity=max(comparison.similarity for comparison in to_references),
        gallery_similarity=best.similarity,
        semantic_similarity=best.semantic_similarity,
        face_similarity=face_similarity,
        is_same_face=is_same_face,
        is_same_kind=is_same_face is not None
        or best.semantic_similarity >= MIN_SEMANTIC_SIMILARITY,
        is_mismatch=is_mismatch,
        is_similar=best.similarity >= gallery.min_similarity,
    )
