"""Checks that a LATENT was made for the model's family, before ComfyUI reshapes an empty one."""

from typing import Any

from ....core.video.compression import TemporalCompression
from ..layouts import split_streams
from ..models.hunyuan import Hunyuan15Spec, HunyuanSpec
from ..models.ltx import LtxSpec
from ..models.minimax import MiniMaxSpec
from ..models.spec import ModelSpec
from ..models.wan import Wan5BSpec, WanSpec

# The key of a MODEL's attachment that replaces its family's entry in `LATENT_SOURCES`.
LATENT_SOURCE_KEY = "temporal_id_latent_source"
# A spec without an entry has that of its base class.
LATENT_SOURCES: dict[type, str] = {
    ModelSpec: "the model's own empty-latent node",
    WanSpec: "Empty Hunyuan Video 1.0 Latent, or the latent of the Wan node that gives positive",
    Wan5BSpec: "Wan22ImageToVideoLatent",
    HunyuanSpec: "Empty Hunyuan Video 1.0 Latent",
    Hunyuan15Spec: "Empty Hunyuan Video 1.5 Latent",
    LtxSpec: "Empty LTXV Latent Video",
    MiniMaxSpec: "Empty MiniMax H3 AV Latent, or the latent of the H3 node that gives positive",
}
# HunyuanVideo 1.0 and 1.5, whose latents have the default temporal compression.
HUNYUAN_CHANNEL_COUNTS = 16, 32


def check_latent_format(spec: ModelSpec, model: Any, latent: dict[str, Any]) -> None:
    """Raise ValueError for an image's latent or another family's, and name the right node."""
    video = split_streams(latent["samples"])[0]
    if video.ndim != 5:
        problem = f"is not a video latent: its shape is {list(video.shape)}"
    elif video.shape[1] != spec.channel_count and not _is_convertible(spec, latent):
        problem = f"has {video.shape[1]} channels, but this model's have {spec.channel_count}"
    else:
        return
    family_source = next(LATENT_SOURCES[x] for x in type(spec).__mro__ if x in LATENT_SOURCES)
    source = model.get_attachment(LATENT_SOURCE_KEY) or family_source
    raise ValueError(f"latent_image {problem}. Connect {source}.")


def _is_convertible(spec: ModelSpec, latent: dict[str, Any]) -> bool:
    """Whether ComfyUI's conversion of an empty latent keeps its size and its frame count."""
    video, *audio = split_streams(latent["samples"])
    return (
        "downscale_ratio_spacial" in latent
        and video.shape[1] in HUNYUAN_CHANNEL_COUNTS
        and spec.compression == TemporalCompression()
        and not (audio or video.any())
    )
