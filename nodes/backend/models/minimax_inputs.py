"""MiniMax H3's keyframes and references, cut to one window."""

import math

import torch
from torch import Tensor

from ....core.image_ops import center_crop_and_resize
from ..compat import Cond
from ..sampling.conditioning import TimedInput, WindowConditioning

MAX_IMAGE_REFERENCES = 9
AUDIO_LATENTS_PER_FRAME = 40 / 24
VIDEO_KINDS = "video", "video_audio"
INDEX = "resolved_frame_index"


def _get_frame_range(keyframe: Cond, window: WindowConditioning) -> range:
    """Return the frames that a keyframe's images and audio occupy."""
    count = 0
    if keyframe.get("latent") is not None:
        count = window.compression.count_frames(keyframe["latent"].shape[2])
    if keyframe.get("audio_latent") is not None:
        count = max(count, math.ceil(keyframe["audio_latent"].shape[-1] / AUDIO_LATENTS_PER_FRAME))
    return range(int(keyframe[INDEX]), int(keyframe[INDEX]) + count)


def split_keyframes(cond: Cond, window: WindowConditioning) -> tuple[list[Cond], list[Cond]]:
    """Return the guides that have a time of their own, and those that end the graph's clip."""
    keyframes, clip_end = cond.get("minimax_keyframes") or [], window.clip_frame_count
    # Conditioning that was built for a longer clip has no end frame in this one.
    has_later_guide = any(keyframe[INDEX] >= clip_end for keyframe in keyframes)
    guides, end_frames = [], []
    for keyframe in keyframes:
        latent = keyframe.get("latent")
        image_end = (
            0
            if latent is None
            else keyframe[INDEX] + window.compression.count_frames(latent.shape[2])
        )
        if keyframe[INDEX] > 0 and image_end == clip_end and not has_later_guide:
            end_frames.append(keyframe)
        else:
            guides.append(keyframe)
    return guides, end_frames


def list_timed_inputs(cond: Cond, window: WindowConditioning) -> list[TimedInput]:
    inputs = [
        TimedInput("MiniMax H3 guide", _get_frame_range(keyframe, window))
        for keyframe in split_keyframes(cond, window)[0]
    ]
    for reference in cond.get("minimax_refs") or ():
        if reference["kind"] in VIDEO_KINDS:
            frames = range(window.compression.count_frames(reference["latent_t"]))
            inputs.append(TimedInput("MiniMax H3 ref_video", frames, is_source=True))
    return inputs


def _resize_keyframe(keyframe: Cond, window: WindowConditioning) -> Cond:
    """Keyframes share the video's token grid, so one of another size is encoded again."""
    latent = keyframe.get("latent")
    if latent is None or latent.shape[3:] == window.shape[3:]:
        return keyframe

    def reencode_frames() -> Tensor:
        frames = window.decode_latents(latent).cpu()
        return window.encode_frames(
            torch.stack([center_crop_and_resize(frame, *window.size) for frame in frames])
        )

    return keyframe | {"latent": window.get_or_compute(latent.data_ptr(), reencode_frames)}


def _slice_guide_video(keyframe: Cond, window: WindowConditioning) -> list[Cond]:
    """Keep whole VAE chunks, as a latent's duration depends on its index within its chunk."""
    if (latent := keyframe.get("latent")) is None:
        return []
    compression, first_frame = window.compression, int(keyframe[INDEX])
    frames = range(first_frame, first_frame + compression.count_frames(latent.shape[2]))
    if not window.uses_guide(frames):
        return []
    chunks = [
        index
        for index, start in enumerate(frames[:: compression.stride])
        if window.overlaps(range(start, min(start + compression.stride, frames.stop)))
    ]
    latent = latent[
        :,
        :,
        chunks[0] * compression.latents_per_stride : (chunks[-1] + 1)
        * compression.latents_per_stride,
    ]
    return [
        {INDEX: first_frame + chunks[0] * compression.stride - window.start_frame, "latent": latent}
    ]


def _slice_audio(
    latent: Tensor, first_frame: float, window: WindowConditioning
) -> tuple[Tensor, float]:
    """Return the part in `window` of audio that starts at `first_frame`, and its frame there."""
    offset = (window.start_frame - first_frame) * AUDIO_LATENTS_PER_FRAME
    start = max(0, round(offset))
    stop = max(0, round(offset + window.frame_count * AUDIO_LATENTS_PER_FRAME))
    frame = first_frame + start / AUDIO_LATENTS_PER_FRAME - window.start_frame
    return latent[..., start:stop], frame


def _slice_guide_audio(keyframe: Cond, window: WindowConditioning) -> list[Cond]:
    latent = keyframe.get("audio_latent")
    if latent is None or not window.uses_guide(_get_frame_range(keyframe, window)):
        return []
    latent, frame = _slice_audio(latent, keyframe[INDEX], window)
    return [{INDEX: frame, "audio_latent": latent}] if latent.shape[-1] else []


def select_keyframes(cond: Cond, window: WindowConditioning) -> list[Cond]:
    """Return the keyframes that act in `window`, with indices relative to its start."""
    guides, end_frames = split_keyframes(cond, window)
    selected = []
    for keyframe in guides:
        selected += _slice_guide_video(keyframe, window) + _slice_guide_audio(keyframe, window)
    if window.uses_end_frame:
        shift = window.frame_count - window.clip_frame_count
        selected += [keyframe | {INDEX: keyframe[INDEX] + shift} for keyframe in end_frames]
    if window.end_image is not None:
        image, index = window.end_image
        latent = window.get_or_compute("end image", lambda: window.encode_frames(image[None]))
        selected.append({INDEX: index, "latent": latent})
    return [_resize_keyframe(keyframe, window) for keyframe in selected]


def _build_image_reference(latent: Tensor) -> Cond:
    height, width = latent.shape[-2:]
    return {"kind": "image", "latent_h": height, "latent_w": width, "latent": latent}


def _slice_reference(reference: Cond, window: WindowConditioning) -> Cond:
    """A video follows the output's timeline. An image or a voice holds for every window."""
    if reference["kind"] not in VIDEO_KINDS:
        return reference
    latent = window.slice_video(reference["latent"])
    reference = reference | {"latent": latent, "latent_t": latent.shape[2]}
    if reference["ref_audio_t"]:
        audio, _ = _slice_audio(reference["audio_latent"], 0, window)
        count = audio.shape[-1]
        reference |= {"audio_latent": audio if count else None, "ref_audio_t": count}
    return reference


def select_references(cond: Cond, window: WindowConditioning) -> list[Cond]:
    """Return the references in the order in which the text encoder saw them, then the anchors."""
    references = [_slice_reference(block, window) for block in cond.get("minimax_refs") or ()]
    if window.shot_references or (references and window.shot_image is not None):
        images = [x for x in (window.shot_image, *window.shot_references) if x is not None]
        latents = window.get_or_compute(
            "shot references", lambda: [window.encode_frames(image[None]) for image in images]
        )
        others = [block for block in references if block["kind"] != "image"]
        return [*map(_build_image_reference, latents), *others]
    if not references:
        return []
    free_count = max(0, MAX_IMAGE_REFERENCES - sum(x["kind"] == "image" for x in references))
    return [*references, *map(_build_image_reference, window.anchor_latents[:free_count])]
