"""Encodes a schedule's shots with a CLIP, and replaces a guider's text with a shot's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import comfy.sampler_helpers
import torch
import torch.nn.functional as F
from torch import Tensor

from ....core.image_ops import downscale_image
from ....core.video.mentions import build_prompt
from ....core.video.window_cache import compute_digest
from ..compat import Cond

# The keys that text encoders write. All are replaced together.
TEXT_KEYS = {
    "cross_attn",
    "pooled_output",
    "attention_mask",
    "conditioning_byt5small",
    "unprocessed_ltxav_embeds",
    "minimax_token_tags",
    "clip_start_percent",
    "clip_end_percent",
}
H3_MAX_IMAGE_SIDE = 1344
H3_IMAGE_TAG = 0
# The length of "<Audio 1>: " under H3's tokenizer.
H3_AUDIO_LABEL_TOKENS = 5
# How many encodings a CLIP keeps beside the last schedule's. One of Wan's takes 8 MB.
MAX_UNUSED_ENCODINGS = 32

# For each CLIP, CONDITIONING by the digest of its text and images, least recently used first.
_encodings: WeakKeyDictionary[Any, dict[str, list[Any]]] = WeakKeyDictionary()


class ShotModels(NamedTuple):
    """A shot's own MODELs. `digest` identifies them in the window cache, if the graph can."""

    model: Any = None
    low_noise_model: Any = None
    digest: str | None = ""


@dataclass(frozen=True, eq=False)
class EncodedShot:
    """`start` is in seconds. Images are [y, x, channel], as the user gave them."""

    start: float
    cut: bool
    text: str
    conditioning: list[Any]
    image: Tensor | None = None
    references: tuple[Tensor, ...] = ()
    # Empty, or one [y, x] mask for each reference.
    reference_masks: tuple[Tensor, ...] = ()
    # The cast's names in the shot. None if it names none, and empty if it shows nobody.
    characters: tuple[str, ...] | None = None
    models: ShotModels = ShotModels()  # noqa: RUF009
    # None derives it from the sampler's seed.
    seed: int | None = None
    # Multiplies the sampler's strength.
    strength: float = 1.0
    end_image: Tensor | None = None
    # In seconds, for a shot that states its duration. The last shot's ends the video.
    end: float | None = None
    # The shot's own text, without descriptions and prefix. `text` is the final prompt.
    source_text: str = ""


type PromptSchedule = tuple[EncodedShot, ...]


class UnencodedShot(NamedTuple):
    """An item of a PROMPT_SCHEDULE. Its prompt depends on the cast, which only the sampler has.

    `settings` lacks `text` and `conditioning`, and its `characters` lack the mentioned names.
    """

    clip: Any
    settings: EncodedShot
    prefix: str = ""
    # The time in seconds at which a chained Shot starts, if it is known.
    next_start: float | None = None


def encode_schedule(
    schedule: Sequence[UnencodedShot | EncodedShot], descriptions: Mapping[str, str]
) -> PromptSchedule:
    """Return the shots of a PROMPT_SCHEDULE, given the cast's `descriptions` by name.

    Every name is checked before any text is encoded. An EncodedShot is returned unchanged.
    """
    shots, indices_by_clip = list[EncodedShot](), dict[Any, list[int]]()
    for index, shot in enumerate(schedule):
        if isinstance(shot, EncodedShot):
            shots.append(shot)
            continue
        settings = shot.settings
        try:
            prompt = build_prompt(
                shot.prefix, settings.source_text, settings.characters, descriptions
            )
        except ValueError as error:
            raise ValueError(f"prompts, shot {index + 1}: {error}") from None
        shots.append(replace(settings, text=prompt.text, characters=prompt.characters))
        indices_by_clip.setdefault(shot.clip, []).append(index)

    for clip, indices in indices_by_clip.items():
        encodings = _encodings.setdefault(clip, {})
        for index in indices:
            conditioning = _encode_prompt(clip, shots[index], encodings)
            shots[index] = replace(shots[index], conditioning=conditioning)
        for key in list(encodings)[: -len(indices) - MAX_UNUSED_ENCODINGS]:
            del encodings[key]
    return tuple(shots)


def _encode_prompt(clip: Any, shot: EncodedShot, encodings: dict[str, list[Any]]) -> list[Any]:
    """Return the shot's CONDITIONING, and store it as the last item of `encodings`."""
    images = []
    # MiniMax H3 reads its images with the prompt, which may name them: <Picture 1>.
    if type(getattr(clip, "tokenizer", None)).__name__ == "MiniMaxH3Tokenizer":
        images = [
            downscale_image(image[..., :3], H3_MAX_IMAGE_SIDE)[None]
            for image in (shot.image, *shot.references)
            if image is not None
        ]
    key = compute_digest((shot.text, images))
    if (conditioning := encodings.pop(key, None)) is None:
        tokens = clip.tokenize(shot.text, images=images) if images else clip.tokenize(shot.text)
        conditioning = clip.encode_from_tokens_scheduled(tokens)
    encodings[key] = conditioning
    return conditioning


def replace_text(
    conds: dict[str, list[Cond]], conditioning: list[Any], is_first_window: bool = False
) -> dict[str, list[Cond]]:
    """Return a guider's `conds`, with the text of a CONDITIONING in place of the positive's."""
    if "positive" not in conds:
        raise ValueError(
            f"guider has no positive for prompts to replace, only {', '.join(conds)}. "
            "Use another guider, or disconnect prompts."
        )
    positive = [
        {key: value for key, value in old.items() if key not in TEXT_KEYS}
        | _prepend_h3_references(old, new, is_first_window)
        for old in conds["positive"]
        for new in comfy.sampler_helpers.convert_cond(conditioning)
    ]
    return conds | {"positive": positive}


def _find_image_ends(tags: Tensor) -> list[int]:
    """Return the index after each run of image tokens."""
    is_image = F.pad(tags == H3_IMAGE_TAG, (0, 1))
    return ((is_image[:-1] & ~is_image[1:]).nonzero()[:, 0] + 1).tolist()


def _prepend_h3_references(old: Cond, new: Cond, is_first_window: bool) -> Cond:
    """Return the shot's text `new`, after the references that the graph's text `old` begins with.

    H3 encodes images, videos, voice labels and then the prompt as one causal sequence, so those
    tokens hold for any other prompt. Keyframes hold for the first window only, and a shot's own
    images replace the graph's.
    """
    tags = "minimax_token_tags"
    if tags not in old or tags not in new:
        return new
    if "minimax_refs" not in old and "minimax_keyframes" in old and not is_first_window:
        return new
    kinds = [reference["kind"] for reference in old.get("minimax_refs", ())]
    run_ends = [0, *_find_image_ends(old[tags])]
    has_video = bool(set(kinds) - {"image", "audio"})
    images_end = run_ends[kinds.count("image")] if has_video else run_ends[-1]
    references_end = run_ends[-1] + H3_AUDIO_LABEL_TOKENS * kinds.count("audio")
    text_start = max(_find_image_ends(new[tags]), default=0)
    parts = [
        (new, slice(text_start)) if text_start else (old, slice(images_end)),
        (old, slice(images_end, references_end)),
        (new, slice(text_start, None)),
    ]
    return new | {
        "cross_attn": torch.cat([cond["cross_attn"][:, part] for cond, part in parts], dim=1),
        tags: torch.cat([cond[tags][part] for cond, part in parts]),
    }
