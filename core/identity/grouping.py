"""Groups one identity's references by subject, to find an image that shows another one."""

from collections.abc import Sequence

from .detection import Detection
from .faces import OTHER_FACE_COSINE
from .matching import compare_detections, compute_face_similarity

# The `relit_similarity` that links two references without faces.
MIN_LINK_SIMILARITY = 0.45
# Aspect ratios that differ by this factor are different framings, such as a head and a full body.
MIN_FRAMING_RATIO = 1.6
# Below this `semantic_similarity`, two references show different subjects in any framing.
MIN_KIND_SIMILARITY = 0.24


def group_by_subject(references: Sequence[Detection]) -> list[list[int]]:
    """Return the indices of each subject's references, the largest group first."""
    subjects: list[list[int]] = []
    for group in _link_references(references):
        # A group that cannot be compared with a larger one is taken to show the same subject.
        for subject in subjects:
            if not any(
                _is_comparable(references[i], references[j]) for i in group for j in subject
            ):
                subject[:] = sorted(subject + group)
                break
        else:
            subjects.append(group)
    return _sort_groups(subjects)


def _link_references(references: Sequence[Detection]) -> list[list[int]]:
    """Linkage is single, so a side view joins a front to a back. Different faces never join."""
    groups: list[list[int]] = []
    for index, reference in enumerate(references):
        merged, remaining = [index], []
        for group in groups:
            members = [references[i] for i in group]
            has_conflict = any(_is_other_person(references[i], members) for i in merged)
            if not has_conflict and any(_is_linked(reference, x) for x in reversed(members)):
                merged += group
            else:
                remaining.append(group)
        groups = [*remaining, sorted(merged)]
    return _sort_groups(groups)


def _sort_groups(groups: list[list[int]]) -> list[list[int]]:
    return sorted(groups, key=lambda group: (-len(group), group[0]))


def _is_other_person(reference: Detection, members: Sequence[Detection]) -> bool:
    if not (reference.has_clear_face and any(x.has_clear_face for x in members)):
        return False
    cosine = compute_face_similarity(reference, members)
    return cosine is not None and cosine < OTHER_FACE_COSINE


def _is_linked(first: Detection, second: Detection) -> bool:
    """A face that is not clearly another's links two images, whatever their clothes."""
    cosine = compute_face_similarity(first, [second])
    if cosine is not None and cosine >= OTHER_FACE_COSINE:
        return True
    return compare_detections(first, second).relit_similarity >= MIN_LINK_SIMILARITY


def _is_comparable(first: Detection, second: Detection) -> bool:
    """Whether a low similarity means different subjects, and not another side or framing."""
    if first.face and second.face:
        return True
    narrow, wide = sorted((first.aspect_ratio, second.aspect_ratio))
    if not (first.face or second.face) and wide < MIN_FRAMING_RATIO * narrow:
        return True
    return compare_detections(first, second).semantic_similarity < MIN_KIND_SIMILARITY
