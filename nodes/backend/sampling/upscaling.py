"""The latent upscalers of LTX and MiniMax H3, between two stages."""

from typing import Any

from comfy.ldm.lightricks.latent_upsampler import LatentUpsampler
from comfy.ldm.minimax.latent_upscaler import MiniMaxH3LatentUpscaler
from comfy_extras.nodes_lt_upsampler import LTXVLatentUpsampler
from comfy_extras.nodes_minimax_h3 import MiniMaxH3LatentUpscaleWithModel
from torch import Tensor

from ..compat import get_conds, get_positive
from ..models.ltx import LtxSpec
from ..models.minimax import MiniMaxSpec
from ..models.spec import ModelSpec
from .conditioning import get_pixel_size
from .stages import Stage

# The factor in ComfyUI's H3 templates.
H3_DEFAULT_SCALE = 1.5
H3_SIZE_MULTIPLE = 32


def _get_h3_size(stage: Stage, size: tuple[int, int], vae: Any) -> tuple[int, int]:
    """Return the stage's height and width, else its keyframes' size, else the default scale."""
    height, width = size
    if not stage.height and not stage.width:
        for keyframe in get_positive(get_conds(stage.guider)).get("minimax_keyframes") or ():
            latent = keyframe.get("latent")
            if latent is not None and get_pixel_size(vae, latent.shape)[1] > width:
                return get_pixel_size(vae, latent.shape)
    scale = stage.width / width or stage.height / height or H3_DEFAULT_SCALE
    height, width = (
        H3_SIZE_MULTIPLE * max(1, round(side / H3_SIZE_MULTIPLE))
        for side in (stage.height or scale * height, stage.width or scale * width)
    )
    return height, width


def upscale_latents(video: Tensor, stage: Stage, spec: ModelSpec, vae: Any) -> Tensor:
    """Return `video` at the size at which `stage` samples."""
    model, latent = stage.upscale_model, {"samples": video}
    if model is None:
        return video
    if isinstance(spec, MiniMaxSpec) and isinstance(model.model, MiniMaxH3LatentUpscaler):
        height, width = _get_h3_size(stage, get_pixel_size(vae, video.shape), vae)
        result = MiniMaxH3LatentUpscaleWithModel.execute(model, latent, width, height)
        return result[0]["samples"].cpu()
    if not isinstance(spec, LtxSpec) or not isinstance(model.model, LatentUpsampler):
        raise ValueError(
            f"upscale_model is a {type(model.model).__name__}, which does not fit this model. Use "
            "an LTX spatial upscaler with LTX, or the H3 latent upscaler with MiniMax H3."
        )
    upscaled = LTXVLatentUpsampler.execute(latent, model, vae)[0]["samples"].cpu()
    if upscaled.shape[2] != video.shape[2]:
        raise ValueError("upscale_model changes the number of frames. Use a spatial upscaler.")
    height, width = get_pixel_size(vae, upscaled.shape)
    if stage.width not in (0, width) or stage.height not in (0, height):
        raise ValueError(
            f"The stage's width and height are {stage.width} and {stage.height}, but this LTX "
            f"upscaler gives {width}x{height}. Set both to 0."
        )
    return upscaled
