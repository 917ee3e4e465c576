"""Video models, VAEs and DINOv2 with random weights, as files that ComfyUI's loaders read."""

import importlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import nn

from temporal_id.demo.config import DEVICE
from temporal_id.tests.harness import run_node

from .shapes import MODEL_SIZES, TEXT_TOKENS, ModelSize

# H3's real depth is 50 blocks and 36 VAE layers. A fifth of each fits a consumer GPU.
H3_BLOCK_COUNT, H3_VAE_LAYER_COUNT = 10, 7
TEXT_DIM = 4096


class Family(NamedTuple):
    """A loaded model, with the ids of the stock nodes that go with it."""

    model: Any
    vae: Any
    audio_vae: Any
    fps: int
    window_length: int
    latent_node: str
    context_node: str


def build_prompt() -> Any:
    return [[torch.randn(1, TEXT_TOKENS, TEXT_DIM), {}]]


def load_wan(*, is_small: bool) -> Family:
    size = ModelSize(5, 1, 256) if is_small else MODEL_SIZES["1.3B"]
    build_model = partial(
        _import_ldm("wan.model").WanModel,
        dim=size.hidden_size,
        ffn_dim=size.ffn_dim,
        num_heads=size.head_count,
        num_layers=size.block_count,
    )
    build_vae = partial(
        _import_ldm("wan.vae").WanVAE,
        dim=4 if is_small else 96,
        z_dim=16,
        temperal_downsample=[False, True, True],
    )
    model, vae = _load_model("wan", build_model), _load_vae("wan", build_vae)
    return Family(model, vae, None, 16, 81, "EmptyHunyuanLatentVideo", "WanContextWindowsManual")


def load_h3(*, is_small: bool) -> Family:
    """The pruned architecture, whose modulation is a small table."""
    config = {"num_layers": H3_BLOCK_COUNT, "adaln_curve_grid": 8, "time_embed_dim": 16}
    if is_small:
        config |= {"hidden_size": 64, "num_attention_heads": 1, "ffn_hidden_size": 64}
        config |= {"num_layers": 4}
    build_model = partial(_import_ldm("minimax.model").MiniMaxH3Model, text_dim=TEXT_DIM, **config)
    build_vae = partial(
        _import_ldm("minimax.vae").MiniMaxH3VideoVAE,
        num_layers=1 if is_small else H3_VAE_LAYER_COUNT,
    )
    model, vae = _load_model("h3", build_model), _load_vae("h3", build_vae)
    audio_vae = _load_vae("h3_audio", _import_ldm("minimax.audio_vae").MiniMaxH3AudioVAE)
    return Family(
        model, vae, audio_vae, 24, 124, "EmptyMiniMaxH3LatentAV", "MiniMaxH3ContextWindows"
    )


LOADERS = {"wan": load_wan, "h3": load_h3}


def load_encoder() -> Any:
    """Return an identity encoder with DINOv2-small's architecture, and no face model."""
    transformers = importlib.import_module("transformers")
    config = transformers.Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518)
    transformers.Dinov2Model(config).save_pretrained(_get_model_path("dinov2", "random"))
    return run_node("LoadEncoder", face_model="none", semantic_model="random")[0]


def _import_ldm(name: str) -> Any:
    return importlib.import_module(f"comfy.ldm.{name}")


def _get_model_path(kind: str, name: str) -> Path:
    """Return a path under ComfyUI's temporary directory, and let its loaders search there."""
    folder_paths = importlib.import_module("folder_paths")
    directory = Path(folder_paths.get_temp_directory(), kind)
    directory.mkdir(parents=True, exist_ok=True)
    folder_paths.add_model_folder_path(kind, str(directory))
    return directory / name


def _load_model(name: str, build: Callable[..., nn.Module]) -> Any:
    path = _get_model_path("diffusion_models", f"random_{name}.safetensors")
    operations = importlib.import_module("comfy.ops").manual_cast
    _write_weights(partial(build, operations=operations), path)
    return run_node("UNETLoader", unet_name=path.name, weight_dtype="default")[0]


def _load_vae(name: str, build: Callable[[], nn.Module]) -> Any:
    path = _get_model_path("vae", f"random_{name}.safetensors")
    _write_weights(build, path)
    return run_node("VAELoader", vae_name=path.name)[0]


def _write_weights(build: Callable[[], nn.Module], path: Path) -> None:
    """Each layer keeps its input's variance, so that activations are finite in half precision."""
    if path.exists():
        return
    with torch.device("meta"):
        shapes = {name: weight.shape for name, weight in build().state_dict().items()}
    generator, weights = torch.Generator(DEVICE).manual_seed(0), {}
    for name, shape in shapes.items():
        weight = torch.randn(shape, generator=generator, device=DEVICE)
        if weight.squeeze().ndim > 1:
            weight /= shape[1:].numel() ** 0.5
        else:
            is_gain = any(x in name for x in ("norm", "gamma", "std")) and "bias" not in name
            weight = 0.05 * weight + is_gain
        weights[name] = weight.bfloat16().cpu()
    save_file(weights, path)
