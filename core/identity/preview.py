"""Previews of detections, and diagnostics for reference images."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..image_ops import letterbox_image
from .detection import Detection
from .encoder import Identity
from .grouping import group_by_subject

FACE_BOX_COLOR = torch.tensor([0, 255, 120], dtype=torch.uint8)


def stack_detections(detections: Sequence[Detection]) -> tuple[Tensor, Tensor]:
    """Return images [index, y, x, rgb] and masks [index, y, x], letterboxed to the largest."""
    height, width = max((x.mask.shape for x in detections), key=torch.Size.numel)
    return (
        torch.stack([letterbox_image(x.image, height, width) for x in detections]),
        torch.stack([letterbox_image(x.mask, height, width) for x in detections]),
    )


def highlight_masks(images: Tensor, masks: Tensor) -> Tensor:
    """Dim and tint everything outside the masks, which is visible on black and on gray too."""
    return torch.lerp(0.25 * images + torch.tensor([0.0, 0.05, 0.3]), images, masks[..., None])


def render_detections(detections: Sequence[Detection]) -> Tensor:
    """Return the highlighted images, with a box around each face that was used."""
    annotated = []
    for detection in detections:
        pixels, mask = detection.pixels.clone(), detection.mask.clone()
        if detection.face:
            thickness = max(1, max(mask.shape) // 250)
            inner = detection.face.box
            outline = torch.zeros_like(mask)
            inner.expand(thickness / max(inner[2:])).clip_to(*mask.shape).crop(outline).fill_(True)
            inner.clip_to(*mask.shape).crop(outline).fill_(False)
            pixels[outline], mask[outline] = FACE_BOX_COLOR, True
        annotated.append(replace(detection, pixels=pixels, mask=mask))
    return highlight_masks(*stack_detections(annotated))


def format_diagnostics(identity: Identity) -> list[str]:
    """Return, for each reference, what it is identified by, or that it shows another subject."""
    main_group = group_by_subject(identity.references)[0]

    def format_reference(index: int, reference: Detection) -> str:
        if index not in main_group:
            number, main_number = map(identity.get_image_number, (index, main_group[0]))
            return f"Image {number}: not image {main_number}'s subject? Give it its own Character."
        if identity.encoder.faces is None:
            return "No face used: there is no face model."
        return "Face and body." if reference.face else "No face used: none was found."

    return [format_reference(*pair) for pair in enumerate(identity.references)]


def format_subject_warning(identity: Identity) -> str | None:
    """Return a message that lists each subject's images, if there seem to be several subjects."""
    groups = group_by_subject(identity.references)
    if len(groups) < 2:
        return None
    labels = []
    for group in groups:
        numbers = ", ".join(str(identity.get_image_number(index)) for index in group)
        labels.append(f"images {numbers}" if len(group) > 1 else f"image {numbers}")
    return (
        f"These seem to be {len(groups)} different subjects: {'; '.join(labels)}. One identity "
        "would blend them. Give each its own Encode Identity, Memory Bank and Character node."
    )
