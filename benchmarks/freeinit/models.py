"""The demo model under two noise schedules: its own flow, and Stable Diffusion's by fine-tuning."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from diffusers import WanTransformer3DModel
from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers
from safetensors.torch import load_file
from torch import Tensor

from temporal_id.core.freeinit.schedule import FLOW_SCHEDULE, NoiseSchedule
from temporal_id.demo.config import SHIFT, STEPS
from temporal_id.demo.text import VOCABULARY, embed_tokens
from temporal_id.demo.weights import TRANSFORMER_FILE

from ..demo_model.precision import mixed_precision
from ..demo_model.transformer import build_transformer, use_math_attention

_ALPHAS_CUMPROD = (1 - torch.linspace(0.00085**0.5, 0.012**0.5, 1000) ** 2).cumprod(0)
SD_SIGMAS = ((1 - _ALPHAS_CUMPROD) / _ALPHAS_CUMPROD).sqrt()
# The standard deviation of the demo's latents. Stable Diffusion's have unit variance.
LATENT_STD = 1.58
LATENT_FRAMES, BATCH_SIZE = 6, 16
FINETUNED_FILE_NAME = "stable-diffusion-schedule.safetensors"


class DiffusionModel(NamedTuple):
    """`denoise` takes x, sigma and token ids. Its latents are the VAE's over `latent_scale`."""

    denoise: Callable[[Tensor, Tensor, Tensor], Tensor]
    noise_schedule: NoiseSchedule
    sigmas: Tensor
    latent_scale: float

    def sample(self, sampler: Any, token_ids: Tensor, noise: Tensor, sigmas: Tensor) -> Tensor:
        """Sample in batches with `sampler`, one of ComfyUI's SAMPLER objects."""

        def denoise_in_batches(x: Tensor, sigma: Tensor) -> Tensor:
            with mixed_precision(), use_math_attention():
                batches = [tensor.split(BATCH_SIZE) for tensor in (x, sigma, token_ids)]
                return torch.cat([self.denoise(*batch) for batch in zip(*batches, strict=True)])

        x = noise * sigmas[0] / self.noise_schedule.get_coefficients(float(sigmas[0])).noise
        return sampler.sampler_function(denoise_in_batches, x, sigmas, disable=True)


def load_transformer() -> WanTransformer3DModel:
    """Load the shipped weights, without the text channels that the vocabulary does not use."""
    weights = convert_wan_transformer_to_diffusers(load_file(TRANSFORMER_FILE))
    text_key = "condition_embedder.text_embedder.linear_1.weight"
    model = build_transformer()
    model.load_state_dict(weights | {text_key: weights[text_key][:, : len(VOCABULARY)]})
    for block in model.blocks:
        block.compile(dynamic=False, options={"pattern_matcher": False})
    return model.eval()


def denoise_flow(
    model: WanTransformer3DModel, x: Tensor, sigma: Tensor, token_ids: Tensor
) -> Tensor:
    """Predict z from x = (1 - σ)z + σε, with one σ for each video."""
    velocity = model(x, 1000 * sigma, embed_tokens(token_ids, len(VOCABULARY))).sample
    return x - sigma.view(-1, 1, 1, 1, 1) * velocity.float()


def denoise_sd(model: WanTransformer3DModel, x: Tensor, sigma: Tensor, token_ids: Tensor) -> Tensor:
    """Predict z from x = z + σε, by rescaling x to the flow input that the network expects."""
    flow_sigma = LATENT_STD * sigma / (1 + LATENT_STD * sigma)
    scaled = LATENT_STD * x * (1 - flow_sigma).view(-1, 1, 1, 1, 1)
    return denoise_flow(model, scaled, flow_sigma, token_ids) / LATENT_STD


def load_flow_model() -> DiffusionModel:
    times = torch.linspace(1, 0, STEPS + 1)
    sigmas = SHIFT * times / (1 + (SHIFT - 1) * times)
    return DiffusionModel(partial(denoise_flow, load_transformer()), FLOW_SCHEDULE, sigmas, 1.0)


def load_finetuned_model(directory: Path) -> DiffusionModel:
    model = load_transformer()
    model.load_state_dict(load_file(directory / FINETUNED_FILE_NAME))
    sigmas = F.pad(SD_SIGMAS.flip(0)[:: 1000 // STEPS], (0, 1))
    noise_schedule = NoiseSchedule(False, float(sigmas[0]))
    return DiffusionModel(partial(denoise_sd, model), noise_schedule, sigmas, LATENT_STD)
