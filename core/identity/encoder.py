"""The identity models, and the encoding of the user's reference images."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from ..image_ops import Box, pad_to_square
from .clip import Clip
from .detection import Detection
from .detector import ObjectDetector
from .dino import Dinov2
from .embedding import CROP_GRID_SIZE, crop_foreground, embed_subject
from .faces import MIN_FACE_HEIGHT, Face, FaceModel
from .localization import find_faces, find_upright_faces, segment_person, segment_salient_object
from .references import (
    MIN_MASK_AREA,
    check_image_size,
    get_crop_box,
    limit_image_size,
    limit_mask_size,
    pair_with_masks,
    preprocess_image,
)
from .segmenter import REFERENCE_INPUT_SIZE, SegmentationStream, Segmenter

MAX_REFERENCE_COUNT = 256
# A less confident box may be part of a cartoon, for which saliency is the better prompt.
MIN_REFERENCE_CONFIDENCE = 0.95
# Two references whose embeddings have a higher cosine are the same image.
DUPLICATE_COSINE = 0.999


@dataclass(frozen=True)
class IdentityEncoder:
    """`detector` and `segmenter` find subjects; `semantic` and `faces` embed them.

    `clip` replaces `semantic` as the source of the adapter's tokens. `distance_scale` maps the
    embedding's cosine distances to the range of ArcFace's, for which τ is set.
    """

    semantic: Dinov2
    detector: ObjectDetector
    segmenter: Segmenter
    faces: FaceModel | None = None
    clip: Clip | None = None
    distance_scale: float = 1.75

    @property
    def semantic_name(self) -> str:
        """The name of the model behind `compute_tokens`."""
        return (self.clip or self.semantic).name

    @property
    def face_name(self) -> str:
        return self.faces.name if self.faces else "none"

    @property
    def name(self) -> str:
        """Equal for two encoders exactly when they embed a masked image equally."""
        return f"{self.semantic.name}+{self.face_name}"

    def compute_tokens(self, detection: Detection) -> Tensor:
        """Return F_sem of Eq. 1 [token, channel], from the subject without its background."""
        crop = pad_to_square(crop_foreground(detection.image, detection.mask))
        if self.clip:
            return self.clip.encode(crop).tokens
        return self.semantic.extract_features(crop, CROP_GRID_SIZE, CROP_GRID_SIZE).tokens

    def detect_subject(
        self, image: Tensor, mask: Tensor | None = None, *, allow_rotation: bool = True
    ) -> Detection:
        """Return what `mask` marks, else the largest face's person, else the main subject."""
        image, mask = preprocess_image(image, mask)
        if mask is not None:
            box = get_crop_box(Box.from_mask(mask), *mask.shape)
            image, mask = box.crop(image), limit_mask_size(box.crop(mask))
        downscaled, faces = limit_image_size(image), list[Face]()

        if self.faces:
            rotation_count, faces = find_upright_faces(
                self.faces, downscaled, mask, allow_rotation=allow_rotation
            )
            image, downscaled = image.rot90(rotation_count), downscaled.rot90(rotation_count)
            mask = None if mask is None else mask.rot90(rotation_count)
        face = self._embed_face(image, faces[0], len(image) / len(downscaled)) if faces else None

        if mask is None:
            if faces and face is None:
                raise ValueError(
                    f"The largest face is {faces[0].box.height} pixels high, too small to "
                    f"recognize. Use an image in which it is at least {MIN_FACE_HEIGHT}, or mark "
                    "the subject with a mask."
                )
            mask = self._segment_subject(downscaled, faces)
        return embed_subject(self.semantic, downscaled, mask.contiguous(), face)

    def reencode_detection(self, pixels: Tensor, mask: Tensor) -> Detection:
        """Return the detection of a stored image and mask, which are kept exactly."""
        image = pixels / 255
        faces = find_faces(self.faces, image, mask) if self.faces else []
        face = self._embed_face(image, faces[0], 1) if faces else None
        return embed_subject(self.semantic, image, mask, face)

    def _embed_face(self, image: Tensor, face: Face, scale: float) -> Face | None:
        """Embed it from `image`, whose resolution is `scale` times that of its coordinates."""
        scaled = face.transform(0, scale)
        if self.faces is None or scaled.box.height < MIN_FACE_HEIGHT:
            return None
        return face._replace(embedding=self.faces.embed_face(image, scaled).embedding)

    def _segment_subject(self, image: Tensor, faces: Sequence[Face]) -> Tensor:
        mask = None
        if image.flatten(0, 1).std(0).max() > 0.01:
            stream = SegmentationStream(self.segmenter, image, REFERENCE_INPUT_SIZE)
            boxes = self.detector.detect_characters(image)
            if faces:
                mask = segment_person(stream, faces[0], faces, boxes)
            elif confident := [x for x in boxes if x.confidence >= MIN_REFERENCE_CONFIDENCE]:
                mask = stream.segment_box(confident[0].corners)
            else:
                mask = segment_salient_object(stream, self.semantic, image)
        if mask is None or mask.count_nonzero() < MIN_MASK_AREA:
            raise ValueError("No subject was detected in the image. Mark it with a mask.")
        return mask


def is_duplicate(first: Detection, second: Detection) -> bool:
    return bool(first.embedding @ second.embedding > DUPLICATE_COSINE)


@dataclass(frozen=True)
class Identity:
    """One character, as the user's images show it.

    `image_numbers` has each reference's position among those images, from 1, if it is known.
    """

    encoder: IdentityEncoder
    references: tuple[Detection, ...]
    image_numbers: tuple[int, ...] = ()

    @classmethod
    def from_images(
        cls, encoder: IdentityEncoder, images: Sequence[Tensor], masks: Sequence[Tensor] = ()
    ) -> Self:
        """Encode images of any sizes, with no masks, one for all, or one for each.

        Backgrounds are removed, and a repeated image is kept once.
        """
        if len(images) > MAX_REFERENCE_COUNT:
            raise ValueError(
                f"There are {len(images)} images, over the limit of {MAX_REFERENCE_COUNT}. A few "
                "are enough; give a video's frames to Write Memory."
            )
        pairs = pair_with_masks(images, masks)
        _map_images(pairs, lambda image, _: check_image_size(*image.shape[:2]))
        references: dict[int, Detection] = {}
        for number, detection in enumerate(_map_images(pairs, encoder.detect_subject), 1):
            if not any(is_duplicate(detection, other) for other in references.values()):
                references[number] = detection.remove_background()
        return cls(encoder, tuple(references.values()), tuple(references))

    def get_image_number(self, reference_index: int) -> int:
        return self.image_numbers[reference_index] if self.image_numbers else reference_index + 1


def _map_images[Result](
    pairs: Sequence[tuple[Tensor, Tensor | None]],
    function: Callable[[Tensor, Tensor | None], Result],
) -> list[Result]:
    """Apply `function` to each image and mask, and name the image in an error."""
    results = []
    for number, pair in enumerate(pairs, 1):
        try:
            results.append(function(*pair))
        except ValueError as error:
            raise ValueError(f"Image {number} of {len(pairs)}: {error}") from error
    return results
