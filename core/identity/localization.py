"""Prompts for the segmenter in an image with no mask: a face, a detector's box, or saliency."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

from ..image_ops import Box, downscale_image, resize
from .detector import DetectedBox
from .dino import Dinov2, PatchFeatures
from .faces import INPUT_SIZE, Face, FaceModel
from .segmenter import SegmentationStream, keep_main_components

SALIENCY_PATCH_COUNT = 256
# In standard deviations of the foreground score.
SALIENCY_THRESHOLDS = 0.0, 0.5, 1.0
# As a fraction of the mask's size.
REFINEMENT_MARGIN = 0.06
# In pixels. An erased object's outline, which its mask may miss, is erased too.
ERASURE_MARGIN = 2
# Rotated faces are detected too, but with wrong landmarks and scores below this.
MIN_UPRIGHT_SCORE = 0.8
# A rotation must score this much higher than the best before it.
ROTATION_MARGIN = 0.03


def segment_person(
    stream: SegmentationStream, face: Face, faces: Sequence[Face], boxes: Sequence[DetectedBox]
) -> Tensor | None:
    """Return the mask of the person with `face`, or of the head if no box contains it."""
    containing = [box.corners for box in boxes if _contains_point(box.corners, face.center)]
    # In a group, a person's own box is the one whose top center is nearest to their face.
    corners = min(
        containing,
        key=lambda box: math.dist((box[:, 0].mean(), box[0, 1]), face.center),
        default=face.corners,
    )
    others = [x.center for x in faces if not face.box.contains(*x.center)]
    return stream.segment_box(
        corners, [face.center], [x for x in others if _contains_point(corners, x)]
    )


def _contains_point(corners: Tensor, point: Tensor) -> bool:
    return bool(((corners[0] <= point) & (point <= corners[1])).all())


def segment_salient_object(
    stream: SegmentationStream, model: Dinov2, image: Tensor
) -> Tensor | None:
    """Return the mask of a subject that the detector has no class for, such as a cartoon."""
    height, width = image.shape[:2]
    rows, columns = (
        min(max(4, round(math.sqrt(SALIENCY_PATCH_COUNT * ratio))), 64)
        for ratio in (height / width, width / height)
    )
    scores = _compute_foreground_scores(model.extract_features(image, rows, columns))
    scores = resize(scores, height, width)
    # A box that includes a neighboring object can make SAM segment the background, so several
    # prompts are tried.
    masks = []
    for threshold in SALIENCY_THRESHOLDS:
        region = keep_main_components(scores > threshold, min_ratio=1)
        if region is not None:
            masks.append(_segment_region(stream, region, margin=0))
    found = [mask for mask in masks if mask is not None]
    best = max(found, key=lambda mask: float((scores[mask] - 0.5).sum()), default=None)
    # The saliency's box is coarse and may cut the subject, so its mask prompts SAM once more.
    return None if best is None else _segment_region(stream, best, REFINEMENT_MARGIN)


def segment_halves(stream: SegmentationStream, mask: Tensor) -> list[Tensor | None]:
    """Return the masks of the objects in the left half and in the right half of `mask`'s box."""
    box = Box.from_mask(mask)
    is_left = torch.arange(mask.shape[1]) < box.left + box.width // 2
    return [_segment_region(stream, mask & side, margin=0) for side in (is_left, ~is_left)]


def erase_objects(image: Tensor, masks: Sequence[Tensor]) -> Tensor:
    """Fill each of `masks` in `image` [y, x, rgb] from the nearest pixels outside them."""
    is_erased = torch.stack(list(masks)).any(0).numpy()
    is_erased = ndimage.binary_dilation(is_erased, iterations=ERASURE_MARGIN)
    rows, columns = ndimage.distance_transform_edt(
        is_erased, return_distances=False, return_indices=True
    )
    return image[rows, columns]


def _segment_region(stream: SegmentationStream, region: Tensor, margin: float) -> Tensor | None:
    box = Box.from_mask(region).expand(margin)
    corners = torch.tensor([[box.left, box.top], [box.left + box.width, box.top + box.height]])
    return stream.segment_box(corners.float(), _find_interior_points(region))


def _find_interior_points(region: Tensor) -> list[Tensor]:
    """Return the point (x, y) farthest from the boundary in each horizontal third of `region`."""
    depths = torch.from_numpy(ndimage.distance_transform_edt(F.pad(region, (1, 1, 1, 1)).numpy()))
    bands = zip(region.nonzero().chunk(3), depths[1:-1, 1:-1][region].chunk(3), strict=True)
    return [points[band_depths.argmax()].flip(0).float() for points, band_depths in bands]


def _compute_foreground_scores(patches: PatchFeatures) -> Tensor:
    """Return [y, x], positive where a patch draws attention and is unlike the image's border."""
    features = F.normalize(patches.semantic - patches.semantic.mean((0, 1)), dim=-1)
    # Attention is sparse, so each patch takes the mean rank of the patches that are similar to it.
    ranks = patches.saliency.flatten().argsort().argsort().float()
    attention = (6 * features @ features.flatten(0, 1).T).softmax(-1) @ ranks
    # Background runs along at least two of the top, left and right borders.
    borders = features[0], features[:, 0], features[:, -1]
    similarities = [(features @ border.T).topk(2).values.mean(-1) for border in borders]
    background = torch.stack(similarities).median(0).values
    return (
        _standardize_scores(0.5 * _standardize_scores(attention) - _standardize_scores(background))
        - 0.2
    )


def _standardize_scores(values: Tensor) -> Tensor:
    return (values - values.mean()) / (values.std() + 1e-6)


def find_upright_faces(
    model: FaceModel, image: Tensor, mask: Tensor | None, *, allow_rotation: bool
) -> tuple[int, list[Face]]:
    """Return the count of 90° rotations that makes `image` upright, and `find_faces` of that."""
    best_rotation_count, best_faces = 0, list[Face]()
    for rotation_count in range(4 if allow_rotation else 1):
        faces = find_faces(
            model, image.rot90(rotation_count), None if mask is None else mask.rot90(rotation_count)
        )
        if faces and (not best_faces or faces[0].score > best_faces[0].score + ROTATION_MARGIN):
            best_rotation_count, best_faces = rotation_count, faces
            if faces[0].score >= MIN_UPRIGHT_SCORE:
                break
    return best_rotation_count, best_faces


def find_faces(model: FaceModel, image: Tensor, mask: Tensor | None) -> list[Face]:
    """Return the largest face under `mask` and then the others. Empty if none is under `mask`."""
    full_box = Box(0, 0, *image.shape[:2])
    # The detector misses a face that fills its input, so the second attempt pads the image.
    for region in (full_box, full_box.expand(0.5)):
        faces = _detect_in_region(model, image, region)
        for index, face in enumerate(faces):
            is_eligible = mask is None or face.is_under(mask)
            if is_eligible and (refined := refine_face(model, image, face)):
                return [refined, *faces[:index], *faces[index + 1 :]]
    return []


def refine_face(model: FaceModel, image: Tensor, face: Face) -> Face | None:
    """Detect `face` again at a fixed scale, so that its landmarks do not depend on the framing."""
    for refined in _detect_in_region(model, image, face.box.expand(1.5)):
        if face.box.contains(*refined.center):
            return refined._replace(score=max(refined.score, face.score))
    return None


def _detect_in_region(model: FaceModel, image: Tensor, region: Box) -> list[Face]:
    scale = min(1, INPUT_SIZE / max(region.height, region.width))
    downscaled = downscale_image(image, round(scale * max(image.shape[:2])))
    scale = max(downscaled.shape[:2]) / max(image.shape[:2])
    box = Box(*(round(scale * value) for value in region))
    origin = torch.tensor([box.left, box.top]) / scale
    faces = model.detect_faces(box.crop(downscaled, repeat_edge=False))
    return [face.transform(origin, 1 / scale) for face in faces]
