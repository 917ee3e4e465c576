"""The demo's model, text encoder and VAE, with the interfaces of ComfyUI's own."""

from typing import Any

import comfy.latent_formats
import comfy.sd
import torch
from torch import Tensor

from ...demo import text, vae, weights
from ...demo.config import WINDOW_FRAMES
from ...demo.world.animation import HEIGHT, WIDTH
from .sampling.latent_format import LATENT_SOURCE_KEY


def load_model() -> Any:
    model = comfy.sd.load_diffusion_model(str(weights.TRANSFORMER_FILE))
    # Configure previews. This latent format is a new instance, which no other model shares.
    latent_format = model.model.latent_format
    latent_format.taesd_decoder_name = None
    scales = vae.COLOR_SCALE * vae.LATENT_SCALE[:, 0]
    latent_format.latent_rgb_factors = (2 * torch.eye(vae.LATENT_CHANNELS, 3) / scales).tolist()
    latent_format.latent_rgb_factors_bias = [2 * vae.COLOR_MEAN - 1] * 3
    model.set_attachments(LATENT_SOURCE_KEY, "Demo Model's latent output")
    return model


def create_empty_latent() -> dict[str, Any]:
    """Return the LATENT of one window, at the size that the model was trained on."""
    size = HEIGHT // vae.SPATIAL_STRIDE, WIDTH // vae.SPATIAL_STRIDE
    frame_count = 1 + (WINDOW_FRAMES - 1) // vae.TIME_STRIDE
    return {"samples": torch.zeros(1, vae.LATENT_CHANNELS, frame_count, *size)}


class DemoClip:
    def tokenize(self, prompt: str) -> list[int]:
        return text.tokenize(prompt)

    def encode_from_tokens_scheduled(self, tokens: list[int]) -> list[Any]:
        return [[text.embed_tokens(torch.tensor([tokens])), {"pooled_output": None}]]


class DemoVaeWrapper:
    """Runs on the CPU, and inverts the latent normalization that ComfyUI applies to Wan models."""

    latent_channels = vae.LATENT_CHANNELS
    device = torch.device("cpu")

    def __init__(self) -> None:
        self._vae = weights.load_vae()
        self._latent_format = comfy.latent_formats.Wan21()

    def encode(self, pixels: Tensor) -> Tensor:
        return self._latent_format.process_out(self._vae.encode(pixels[..., :3].float().cpu()))

    def decode(self, samples: Tensor) -> Tensor:
        latents = self._latent_format.process_in(samples.float().cpu())
        return torch.stack([self._vae.decode(video) for video in latents.split(1)])

    def spacial_compression_encode(self) -> int:
        return vae.SPATIAL_STRIDE

    def temporal_compression_decode(self) -> int:
        return vae.TIME_STRIDE
