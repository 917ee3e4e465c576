"""A window's latents, and the whole video's."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .compression import TemporalCompression
from .schedule import Window, WindowSchedule

# Each decoder call also reads this many strides before its frames, and one after.
CONTEXT_STRIDES = 4


class Latents(NamedTuple):
    """`video` is [1, channel, time, y, x]. `audio` has time as its last axis."""

    video: Tensor
    audio: Tensor | None = None

    @property
    def is_finite(self) -> bool:
        return all(stream.isfinite().all() for stream in self if stream is not None)


class SceneLayout(NamedTuple):
    """Where the cuts are in `concatenate_latents`' video: one count of each kind for each scene.

    If the first scene continues footage, `context` holds the latents of its overlap.
    """

    latent_counts: list[int]
    frame_counts: list[int]
    compression: TemporalCompression
    window_length: int
    context: Tensor | None = None


def concatenate_latents(
    schedule: WindowSchedule, results: Sequence[tuple[Window, Latents]]
) -> Latents:
    """Concatenate the new part of each window. A scene's latents are those of a separate video.

    A window that starts inside a latent frame of its scene moves to the nearest one.
    """
    count_latents = schedule.compression.count_latents
    video_parts, audio_parts = [], []
    scene_start = results[0][0].start
    for window, latents in results:
        scene_start = scene_start if window.overlap else window.start
        first_new_frame = window.start + window.overlap
        earlier_count = count_latents(first_new_frame - scene_start)
        new_count = count_latents(window.end - scene_start) - earlier_count
        stop = count_latents(window.end - window.start)
        video_parts.append(latents.video[:, :, torch.arange(stop - new_count, stop).clamp(min=0)])
        if latents.audio is not None:
            length = latents.audio.shape[-1]
            offset, start, stop = (
                round(frame * length / schedule.window_length)
                for frame in (window.start, first_new_frame, window.end)
            )
            indices = (torch.arange(start, stop) - offset).clamp(max=length - 1)
            audio_parts.append(latents.audio[..., indices])
    audio = torch.cat(audio_parts, dim=-1) if audio_parts else None
    return Latents(torch.cat(video_parts, dim=2), audio)


def build_scene_layout(
    schedule: WindowSchedule, results: Sequence[tuple[Window, Latents]]
) -> SceneLayout:
    count_latents = schedule.compression.count_latents
    first, first_latents = results[0]
    starts = [first.start, *(window.start for window, _ in results[1:] if not window.overlap)]
    ends = [*starts[1:], results[-1][0].end]
    frame_counts = [end - start for start, end in zip(starts, ends, strict=True)]
    latent_counts = list(map(count_latents, frame_counts))
    context_count = count_latents(first.overlap)
    frame_counts[0] -= first.overlap
    latent_counts[0] -= context_count
    context = first_latents.video[:, :, :context_count].clone() if context_count else None
    return SceneLayout(
        latent_counts, frame_counts, schedule.compression, schedule.window_length, context
    )


def decode_scenes(
    latents: Tensor, layout: SceneLayout, decode: Callable[[Tensor], Tensor]
) -> Iterator[Tensor]:
    """Yield the frames of `latents` in chunks. No call of `decode` reads across a cut."""
    if latents.shape[2] != sum(layout.latent_counts):
        raise ValueError(
            f"samples has {latents.shape[2]} latent frames, but the sampler's scenes have "
            f"{sum(layout.latent_counts)}, so the cuts are unknown. Remove the node that changed "
            "its length, or use VAE Decode."
        )
    context = layout.context
    scenes = latents.split(layout.latent_counts, dim=2)
    for scene, frame_count in zip(scenes, layout.frame_counts, strict=True):
        start = 0
        if context is not None:
            # Another node may have upscaled the latents.
            context = F.interpolate(context.to(scene), (context.shape[2], *scene.shape[3:]))
            start = layout.compression.count_frames(context.shape[2])
            scene, context = torch.cat([context, scene], dim=2), None
        yield from _decode_range(scene, start, start + frame_count, layout, decode)


def crossfade_overlap(overlap_frames: Tensor, frames: Tensor) -> None:
    """Fade from `overlap_frames` to the first frames of `frames`, in place."""
    count = len(overlap_frames)
    weights = torch.arange(1, count + 1).to(frames) / (count + 1)
    frames[:count] = overlap_frames.to(frames).lerp(frames[:count], weights.view(-1, 1, 1, 1))


def _decode_range(
    scene: Tensor, start: int, end: int, layout: SceneLayout, decode: Callable[[Tensor], Tensor]
) -> Iterator[Tensor]:
    """Decode a window's length at a time, so that memory does not grow with the scene.

    A decoder's receptive field may exceed the context, so chunks are crossfaded over one stride.
    """
    compression, stride = layout.compression, layout.compression.stride
    lookahead: Tensor | None = None
    for chunk_start in range(start, end, layout.window_length):
        chunk_end = min(end, chunk_start + layout.window_length)
        skipped_strides = max(0, chunk_start // stride - CONTEXT_STRIDES)
        first_latent = skipped_strides * compression.latents_per_stride
        last_latent = compression.count_latents(chunk_end + stride)
        offset = skipped_strides * stride
        decoded = decode(scene[:, :, first_latent:last_latent])
        frames = decoded[chunk_start - offset : chunk_end - offset]
        if lookahead is not None:
            crossfade_overlap(lookahead[: len(frames)], frames)
        lookahead = decoded[chunk_end - offset :][:stride].clone()
        yield frames
