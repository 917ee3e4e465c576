"""A LATENT, split into its video and its audio."""

from typing import Any, NamedTuple

import comfy.sample
import comfy.utils
import torch
from torch import Tensor

from ..compat import Cond
from ..layouts import nest_streams, split_streams
from ..models.spec import ModelSpec
from .conditioning import MaskedLatent
from .latent_format import check_latent_format


class WindowLatents(NamedTuple):
    """The audio is in the model's own layout. Masks have one channel."""

    video: MaskedLatent
    audio: MaskedLatent | None = None

    def build_latent(self) -> dict[str, Any]:
        streams = [stream for stream in self if stream is not None]
        latent = {"samples": nest_streams([stream.values for stream in streams])}
        if any((stream.mask != 1).any() for stream in streams):
            latent["noise_mask"] = nest_streams([stream.mask for stream in streams])
        return latent


def _attach_mask(values: Tensor, mask: Tensor | None) -> MaskedLatent:
    mask = torch.ones_like(values) if mask is None else comfy.utils.reshape_mask(mask, values.shape)
    return MaskedLatent(values.float().cpu(), mask[:, :1].float().cpu())


def _check_streams(spec: ModelSpec, streams: list[Tensor]) -> None:
    video = streams[0]
    if len(video) != 1:
        raise ValueError(
            f"latent_image has a batch_size of {len(video)}, but the sampler makes one video. "
            "Set it to 1, and queue a run for each video."
        )
    if len(streams) > 1 + bool(spec.audio):
        raise ValueError(
            "latent_image holds audio, which this model cannot make. Use a video latent."
        )
    if len(streams) == 1 and spec.audio and spec.audio.is_required:
        raise ValueError(
            "latent_image holds no audio, which this model always makes. Use the model's own "
            "empty-latent node."
        )


def read_latent_input(
    spec: ModelSpec, model: Any, latent: dict[str, Any], positive: Cond
) -> tuple[WindowLatents, MaskedLatent]:
    """Return the user's LATENT without its references and guides, and then those guides."""
    check_latent_format(spec, model, latent)
    ratios = latent.get("downscale_ratio_spacial"), latent.get("downscale_ratio_temporal")
    samples = comfy.sample.fix_empty_latent_channels(model, latent["samples"], *ratios)
    streams = split_streams(samples)
    _check_streams(spec, streams)
    masks = [] if latent.get("noise_mask") is None else split_streams(latent["noise_mask"])
    video, *audio = map(_attach_mask, streams, [*masks, None, None])
    reference_count, guide_count = spec.count_extra_frames(positive, streams[0].shape)
    end = streams[0].shape[2] - guide_count
    if end <= reference_count:
        raise ValueError(
            "positive has more references or guides than latent_image has frames. "
            "Take both from the same node."
        )
    clip = WindowLatents(video.select_frames(slice(reference_count, end)), *audio)
    return clip, video.select_frames(slice(end, None))
