"""One ModelSpec for each model family."""

from typing import Any

from .hunyuan import Hunyuan15Spec, HunyuanSpec
from .ltx import Ltx2Spec, LtxSpec
from .minimax import MiniMaxSpec
from .spec import ModelSpec
from .wan import VaceSpec, Wan5BSpec, WanSpec

# By the exact name of ComfyUI's BaseModel class: subclasses condition their frames differently.
MODEL_SPECS: dict[str, type[ModelSpec]] = {
    "WAN21": WanSpec,
    "WAN22": Wan5BSpec,
    "WAN21_Vace": VaceSpec,
    "LTXV": LtxSpec,
    "LTXAV": Ltx2Spec,
    "HunyuanVideo": HunyuanSpec,
    "HunyuanVideoI2V": HunyuanSpec,
    "HunyuanVideo15": Hunyuan15Spec,
    "MiniMaxH3": MiniMaxSpec,
}


def get_model_spec(model: Any, vae: Any) -> ModelSpec:
    """Raise ValueError for an unsupported MODEL, or a VAE that does not fit it."""
    spec_class = MODEL_SPECS.get(type(model.model).__name__)
    if spec_class is None or not (spec := spec_class(model.model)).is_supported:
        raise ValueError(
            f"model is a {type(model.model.model_config).__name__}, which Temporal-ID does not "
            "support. Use Wan 2.1 or 2.2 (text, image, VACE, Phantom or Bernini), LTX-Video, "
            "LTX-2, HunyuanVideo or MiniMax H3."
        )
    if vae.latent_channels != spec.channel_count or not vae.temporal_compression_decode():
        raise ValueError(
            f"vae does not fit this model, which needs a video VAE of {spec.channel_count} "
            f"channels. This one has {vae.latent_channels}."
        )
    return spec
