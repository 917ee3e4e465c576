"""Anchor selection: which anchors, and which of their tokens, a window reads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..attention.layout import get_token_grid
from ..identity.detection import Detection
from ..image_ops import Box, resize
from .bank import Anchor, MemoryBank
from .cast import CharacterAnchors
from .routing import Router

# A small window's budget would otherwise be less than one anchor.
MIN_TOKENS = 96
# An anchor's tokens are subsampled until this many anchors fit the budget.
MIN_ANCHORS = 3
# A token that is mostly background would draw the subject's outline on the background.
MIN_SUBJECT_COVERAGE = 0.3
# An older anchor precedes the farthest one if it has at least this fraction of its distance.
MIN_DISTANCE_RATIO = 0.5
# A subject that would span less than this fraction of the frame is enlarged to it.
MIN_SUBJECT_SPAN = 1 / 3


def rank_anchors(bank: MemoryBank) -> tuple[Anchor, ...]:
    """Order the references and then the written anchors, each by farthest-point sampling.

    Among written anchors that are far enough, the oldest is first. A later one is partly a copy of
    it, and the more a copy has drifted, the farther it is.
    """
    distances, order = bank.compute_pairwise_distances(), [0]
    is_reference = torch.tensor([anchor.is_reference for anchor in bank.anchors])
    while len(order) < len(bank.anchors):
        nearest = distances[order].amin(0)
        written_priority = nearest.clamp(max=MIN_DISTANCE_RATIO * nearest.max())
        priority = torch.where(is_reference, nearest + nearest.max(), written_priority)
        priority[order] = -torch.inf
        order.append(int(priority.argmax()))
    return tuple(bank.anchors[index] for index in order)


def crop_anchor_to_frame(detection: Detection, height: int, width: int) -> tuple[Tensor, Tensor]:
    """Return the image [y, x, rgb] and mask [y, x] at that size, whole and never stretched."""
    box, (image_height, image_width) = detection.box, detection.mask.shape
    cover_scale = max(height / image_height, width / image_width)
    max_scale = min(height / box.height, width / box.width)
    scale = min(max(cover_scale, MIN_SUBJECT_SPAN * max_scale), max_scale)
    rows, columns = max(1, round(height / scale)), max(1, round(width / scale))
    top = _center_crop(box.top + box.height / 2, rows, image_height)
    left = _center_crop(box.left + box.width / 2, columns, image_width)
    crop_box = Box(top, left, rows, columns)
    mask = crop_box.crop(detection.mask, repeat_edge=False)
    return resize(crop_box.crop(detection.image), height, width), resize(mask, height, width)


def _center_crop(center: float, length: int, image_length: int) -> int:
    """Return the start of a crop around `center` that overlaps the image as much as it can."""
    low, high = sorted((0, image_length - length))
    return min(max(round(center - length / 2), low), high)


def find_subject_tokens(mask: Tensor, rows: int, columns: int) -> Tensor:
    """Return the indices, among one frame's tokens, of those that show the subject."""
    coverage = resize(mask, rows, columns).flatten()
    return (coverage >= MIN_SUBJECT_COVERAGE * coverage.max()).nonzero()[:, 0]


def compute_token_budget(window_token_count: int, fraction: float) -> int:
    return max(MIN_TOKENS, round(fraction * window_token_count))


class TokenBudget:
    """Divides one character's equal share of the memory tokens among its ranked anchors."""

    def __init__(
        self, window_token_count: int, fraction: float, anchor_count: int, character_count: int = 1
    ) -> None:
        self._remaining = compute_token_budget(window_token_count, fraction) // character_count
        self._max_per_anchor = self._remaining // min(anchor_count, MIN_ANCHORS)

    def allocate_tokens(self, token_count: int) -> Tensor | None:
        """Return evenly spaced indices into the next anchor's tokens, or None if over budget."""
        count = min(token_count, self._max_per_anchor)
        self._remaining -= count
        if self._remaining < 0:
            return None
        return torch.linspace(0, token_count - 1, count).round().long()


@dataclass(frozen=True, eq=False)
class AnchorLatent:
    """An anchor as a latent [1, channel, 1, y, x], and the indices of its subject's tokens."""

    latent: Tensor
    tokens: Tensor
    is_reference: bool = True
    character_index: int = 0


# For each anchor that a window reads, the indices into its `tokens` that are read.
type SelectedTokens = dict[AnchorLatent, Tensor]


class AnchorSelector:
    """Encodes the anchors that fit a window's token budget, and keeps them for the next window."""

    def __init__(
        self, encode: Callable[[Tensor], Tensor], spatial_stride: int, patch_size: int = 2
    ) -> None:
        self._encode = encode
        self._spatial_stride, self._patch_size = spatial_stride, patch_size
        self._latents: dict[tuple[int, Detection, int, int], AnchorLatent] = {}
        self._routed_characters: Sequence[CharacterAnchors] = ()
        self._router: Router | None = None

    def select_tokens(
        self, characters: Sequence[CharacterAnchors], latent_shape: Sequence[int], fraction: float
    ) -> SelectedTokens:
        """Select from each character's anchors, up to `fraction` of the window's tokens in all."""
        frame_count, height, width = latent_shape[-3:]
        size = self._spatial_stride * height, self._spatial_stride * width
        rows, columns = get_token_grid(latent_shape, self._patch_size)
        token_count, latents, selected = frame_count * rows * columns, {}, {}
        for index, character in enumerate(characters):
            budget = TokenBudget(token_count, fraction, len(character.anchors), len(characters))
            for anchor in character.anchors:
                key = index, anchor.detection, height, width
                if (latent := self._latents.get(key)) is None:
                    image, mask = crop_anchor_to_frame(anchor.detection, *size)
                    tokens = find_subject_tokens(mask, rows, columns)
                else:
                    tokens = latent.tokens
                if (indices := budget.allocate_tokens(len(tokens))) is None:
                    break
                if latent is None:
                    encoded = self._encode(image[None])
                    latent = AnchorLatent(encoded, tokens, anchor.is_reference, index)
                latents[key], selected[latent] = latent, indices
        self._latents = latents
        return selected

    def get_router(
        self, characters: Sequence[CharacterAnchors], latent_shape: Sequence[int]
    ) -> Router | None:
        """Return the window's router, or None for one character.

        The experts of a window pass the same `characters` object, and so share one router.
        """
        if characters is not self._routed_characters:
            grid = latent_shape[-3], *get_token_grid(latent_shape, self._patch_size)
            masks = [character.mask for character in characters]
            self._router = Router(masks, grid) if len(characters) > 1 else None
            self._routed_characters = characters
        return self._router
