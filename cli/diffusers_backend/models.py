"""Loads Wan checkpoints, and the demo's, as diffusers pipelines."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import torch
from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers
from einops import rearrange
from safetensors.torch import load_file
from torch import Tensor

from ...core.identity.naming import compute_model_name
from ...core.wan import FPS, PATCH
from ...demo import config as demo_config
from ...demo import text, weights
from ...demo.config import DEVICE
from ...demo.vae import DemoVae
from ...demo.world.animation import HEIGHT, WIDTH
from ..encoders import get_device

DEMO = "demo"
PIPELINES = ("WanPipeline", "WanImageToVideoPipeline")
# An estimate of a window's peak, which is in the float32 VAE decoder: 11 GB at 832x480.
ACTIVATION_BYTES_PER_PIXEL = 28_000


class WanVae:
    """diffusers' VAE, between frames in 0..1 and the normalized latents that the model takes."""

    def __init__(self, vae: Any) -> None:
        self._vae, self.encoder = vae, vae.encoder
        self._mean, self._std = (
            torch.tensor(x).view(-1, 1, 1, 1)
            for x in (vae.config.latents_mean, vae.config.latents_std)
        )

    def encode(self, frames: Tensor) -> Tensor:
        video = rearrange(2 * frames - 1, "t y x c -> 1 c t y x").to(get_device(), self._vae.dtype)
        latents = self._vae.encode(video).latent_dist.mode().float().cpu()
        return (latents - self._mean) / self._std

    def decode(self, latents: Tensor) -> Tensor:
        latents = (latents.cpu() * self._std + self._mean).to(get_device(), self._vae.dtype)
        video = self._vae.decode(latents).sample.float().cpu()
        return rearrange(video / 2 + 0.5, "1 c t y x -> t y x c").clamp(0, 1)


class SamplingConfig(NamedTuple):
    """How each window is sampled. The defaults are Wan 2.1's at 480p."""

    height: int = 480
    width: int = 832
    window: int = 81
    steps: int = 30
    cfg: float = 5.0
    fps: float = FPS


DEMO_SAMPLING_CONFIG = SamplingConfig(
    HEIGHT, WIDTH, demo_config.WINDOW_FRAMES, demo_config.STEPS, cfg=1.0
)


@dataclass(frozen=True)
class WanModel:
    pipeline: Any
    vae: WanVae | DemoVae
    encode_prompt: Callable[[str], Tensor]

    @property
    def experts(self) -> list[Any]:
        experts = self.pipeline.transformer, self.pipeline.transformer_2
        return [expert for expert in experts if expert is not None]

    @property
    def needs_start_image(self) -> bool:
        return isinstance(self.pipeline, diffusers.WanImageToVideoPipeline)

    @property
    def spatial_stride(self) -> int:
        return self.pipeline.vae_scale_factor_spatial

    @property
    def vae_name(self) -> str:
        """A name derived from the VAE's weights, so it is equal for models that share a VAE."""
        return compute_model_name("vae", next(self.vae.encoder.parameters()))

    def get_latent_shape(self, latent_count: int, height: int, width: int) -> torch.Size:
        stride = self.spatial_stride
        if height % (PATCH * stride) or width % (PATCH * stride) or min(height, width) <= 0:
            raise ValueError(
                f"The size is {width}x{height}, but this model needs multiples of {PATCH * stride}."
            )
        channels = self.experts[0].config.out_channels
        return torch.Size([1, channels, latent_count, height // stride, width // stride])


def _load_model_index(name: str) -> dict[str, Any]:
    if Path(name).is_file():
        raise ValueError(
            f"{name} is a single file, with no VAE or text encoder. Use a diffusers directory or "
            "repository, such as Wan-AI/Wan2.1-T2V-1.3B-Diffusers, or use the file in ComfyUI."
        )
    index = diffusers.DiffusionPipeline.load_config(name)
    if (class_name := index["_class_name"]) not in PIPELINES:
        raise ValueError(f"{name} is a {class_name}. Only {' and '.join(PIPELINES)} are supported.")
    return index


def get_default_sampling_config(name: str) -> SamplingConfig:
    """Return the defaults without loading weights, so that invalid arguments fail quickly."""
    if name == DEMO:
        return DEMO_SAMPLING_CONFIG
    # Only Wan 2.2 5B has a timestep for each token.
    if _load_model_index(name).get("expand_timesteps"):
        return SamplingConfig(704, 1280, 121, fps=24)
    return SamplingConfig()


def fits_in_memory(pipeline: Any, pixel_count: int, free_bytes: int) -> bool:
    """Whether all of `pipeline`'s weights fit beside the activations of frames of that size."""
    modules = (x for x in pipeline.components.values() if isinstance(x, torch.nn.Module))
    weight_bytes = sum(weight.nbytes for module in modules for weight in module.parameters())
    return weight_bytes + ACTIVATION_BYTES_PER_PIXEL * pixel_count <= free_bytes


def load_model(name: str, pixel_count: int | None = None) -> WanModel:
    """Load the demo model, or a diffusers-format Wan from a directory or the Hugging Face Hub.

    The weights stay on a CUDA device if they fit beside frames of `pixel_count` pixels.
    """
    if name == DEMO:
        return load_demo()
    class_name = _load_model_index(name)["_class_name"]
    on_cpu = get_device().type == "cpu"
    dtypes = {"default": torch.float32 if on_cpu else torch.bfloat16, "vae": torch.float32}
    pipeline = getattr(diffusers, class_name).from_pretrained(name, dtype=dtypes)
    pipeline.set_progress_bar_config(disable=True)
    is_cuda = get_device().type == "cuda"
    if (
        is_cuda
        and pixel_count
        and fits_in_memory(pipeline, pixel_count, torch.cuda.mem_get_info()[0])
    ):
        pipeline.to(get_device())
    elif not on_cpu:
        pipeline.enable_model_cpu_offload()

    def encode_prompt(prompt: str) -> Tensor:
        # 512 is the length that Wan was trained with; `encode_prompt` alone defaults to less.
        return pipeline.encode_prompt(
            prompt, do_classifier_free_guidance=False, max_sequence_length=512
        )[0]

    return WanModel(pipeline, WanVae(pipeline.vae), encode_prompt)


def build_transformer_model(
    transformer: Any, vae: Any, encode_prompt: Callable[[str], Tensor], device: str = DEVICE
) -> WanModel:
    """Wrap `transformer` in a pipeline that has the demo model's scheduler."""
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=demo_config.SHIFT)
    pipeline = diffusers.WanPipeline(None, None, None, scheduler, transformer.eval()).to(device)
    pipeline.set_progress_bar_config(disable=True)
    return WanModel(pipeline, vae, lambda prompt: encode_prompt(prompt).to(device))


def load_demo(device: str = DEVICE) -> WanModel:
    transformer = diffusers.WanTransformer3DModel(**demo_config.TRANSFORMER)
    transformer.load_state_dict(
        convert_wan_transformer_to_diffusers(load_file(weights.TRANSFORMER_FILE))
    )
    return build_transformer_model(transformer, weights.load_vae(), text.encode_prompt, device)
