"""Finds the video in each of ComfyUI's latent layouts: nested, packed, or with time as batch."""

import math
from collections.abc import Sequence
from typing import Any

import comfy.nested_tensor
from einops import rearrange
from torch import Tensor

from ...core.freeinit.settings import BatchAxis

# The key under which AnimateDiff-Evolved attaches its motion modules.
ANIMATEDIFF_KEY = "ADE"


def split_streams(samples: Any) -> list[Tensor]:
    """Return the video, and then any audio."""
    return list(samples.unbind()) if samples.is_nested else [samples]


def nest_streams(streams: Sequence[Tensor]) -> Any:
    return comfy.nested_tensor.NestedTensor(streams) if len(streams) > 1 else streams[0]


def get_first_stream(packed: Tensor, shapes: Sequence[Sequence[int]]) -> Tensor:
    """Return a view of the video in a latent that ComfyUI may have packed with its audio."""
    if len(shapes) == 1:
        return packed
    return packed[:, 0, : math.prod(shapes[0][1:])].unflatten(1, shapes[0][1:])


def has_time_as_batch(batch_axis: BatchAxis, model: Any) -> bool:
    if batch_axis != "auto":
        return batch_axis == "frames"
    is_stable_video = getattr(model.model.diffusion_model, "use_temporal_resblocks", False)
    return is_stable_video or bool(model.get_additional_models_with_key(ANIMATEDIFF_KEY))


def view_as_video(samples: Tensor, is_batch_time: bool, name: str = "latent") -> Tensor:
    """Return a view [batch, channel, time, y, x]. An image is a video of one frame."""
    if samples.ndim == 5:
        return samples
    if samples.ndim != 4:
        raise ValueError(
            f"{name} has the shape {list(samples.shape)}, which is neither images nor video. "
            "Connect an image or video latent."
        )
    return samples.transpose(0, 1)[None] if is_batch_time else samples[:, :, None]


def convert_to_model_video(model: Any, samples: Tensor, batch_axis: BatchAxis) -> Tensor:
    """Return a VAE's latent as a video in the latent space of `model`."""
    latent_format = model.get_model_object("latent_format")
    video = view_as_video(samples, has_time_as_batch(batch_axis, model))
    if video.shape[1] != latent_format.latent_channels:
        raise ValueError(
            f"latent has {video.shape[1]} channels, but model takes "
            f"{latent_format.latent_channels}. Encode it with this model's VAE."
        )
    if latent_format.latent_dimensions == 3:
        return latent_format.process_in(video.float())
    frames = rearrange(video.float(), "b c t y x -> (b t) c y x")
    return rearrange(latent_format.process_in(frames), "(b t) c y x -> b c t y x", b=len(video))
