"""Checks an adapter against a model and an identity, and computes that identity's tokens."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..identity.alignment import SIZE, TEMPLATE, aligned_crops
from ..identity.encoder import Identity, IdentityEncoder
from ..identity.faces import face_crop
from ..identity.view import View
from ..image_ops import Box, downscale_image
from .adapter import Adapter

# Fine-tunes, merges and quantized copies stay near 1. Independently trained models are near 0.
MIN_SIGNATURE_SIMILARITY = 0.5


def compute_signature(modulation_tables: Iterable[Tensor]) -> Tensor:
    """Return [block, channel] from each Wan block's modulation table [1, 6, channel].

    Unlike a checksum, this matches fp8 and GGUF copies of the same model.
    """
    shifts = torch.stack([table.detach().cpu().float()[0, 0] for table in modulation_tables])
    return F.normalize(shifts - shifts.mean(1, keepdim=True), dim=1)


def compute_signature_similarity(adapter: Adapter, signature: Tensor) -> float:
    """Return the mean cosine with the base model's signature, or -1 if the shapes differ."""
    expected = adapter.signature.cpu().float()
    if signature.shape != expected.shape:
        return -1.0
    return float((signature * expected).sum(1).mean())


def check_model(adapter: Adapter, model_name: str, signature: Tensor) -> None:
    """Raise ValueError unless `signature` is that of the base model or a fine-tune of it."""
    shape, expected_shape = signature.shape, adapter.signature.shape
    if shape != expected_shape:
        difference = "{} blocks of width {}, not {} of width {}".format(*shape, *expected_shape)
    elif compute_signature_similarity(adapter, signature) < MIN_SIGNATURE_SIMILARITY:
        difference = "the same size but unrelated weights"
    else:
        return
    raise ValueError(
        f"The adapter was trained for {adapter.config.base_model}, and {model_name} has "
        f"{difference}. Use that model or a fine-tune of it, or another adapter."
    )


def _check_encoder(adapter: Adapter, encoder: IdentityEncoder) -> None:
    config = adapter.config
    if encoder.semantic_name != config.semantic_model:
        raise ValueError(
            f"The adapter was trained on the semantic model {config.semantic_model}, and the "
            f"identity was encoded with {encoder.semantic_name}. Encode it with the adapter's."
        )
    # Only the landmarks are used, and every face model gives the same five.
    if config.face_model != "none" and encoder.face_name == "none":
        raise ValueError(
            f"The adapter was trained on faces aligned by {config.face_model}, and the identity "
            "was encoded with no face model. Encode it with one."
        )


def compute_box_landmarks(box: Box) -> Tensor:
    """Return landmarks [5, (x, y)] whose aligned crop is the smallest square containing `box`."""
    center = torch.tensor([box.left + box.width / 2, box.top + box.height / 2])
    return center + (TEMPLATE / SIZE - 0.5) * max(box.height, box.width)


def crop_detail_input(view: View, *, use_face: bool) -> Tensor:
    """Return [y, x, rgb]: the aligned face, or else the whole subject on a gray background."""
    if use_face and view.face is not None:
        return face_crop(view.picture, view.face, SIZE)[0]
    foreground = torch.where(view.mask[..., None], view.picture, 0.5)
    # The crop does not filter, so it would alias a large subject.
    max_size = round(2 * SIZE * max(foreground.shape) / max(view.box[2:]))
    image = downscale_image(foreground, max_size)
    landmarks = compute_box_landmarks(view.box) * len(image) / len(foreground)
    return aligned_crops(image[None], landmarks[None])[0]


@torch.no_grad()
def compute_identity_tokens(adapter: Adapter, identity: Identity) -> Tensor:
    """Return F_ID [1, token, channel], concatenated over the identity's reference images."""
    _check_encoder(adapter, identity.encoder)
    outputs = []
    for view in identity.views:
        tokens = identity.encoder.tokens(view).to(adapter.signature)
        crop = crop_detail_input(view, use_face=adapter.config.face_model != "none")
        outputs.append(adapter(tokens[None], crop[None].to(tokens)))
    return torch.cat(outputs, dim=1)
