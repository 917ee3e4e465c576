"""A Gaussian video prior for ComfyUI. Its exact denoiser isolates initialization error."""

from typing import Any

import comfy.latent_formats
import comfy.model_base
import comfy.model_patcher
import comfy.supported_models_base
import torch
from torch import Tensor

from temporal_id.core.freeinit.filters import compute_fft, compute_frequencies, compute_inverse_fft

# The spectrum is flat below this fraction of the Nyquist frequency.
CORNER_FREQUENCY = 1 / 16
# Motion in latent pixels per frame, and the fraction of the variance that is white noise.
SPEED, WHITE_NOISE_FRACTION = 0.25, 0.1


def compute_power_spectrum(shape: torch.Size) -> Tensor:
    """Return a unit-variance 1/f² spectrum in which, as in footage, fine detail changes faster."""
    temporal, spatial = compute_frequencies(shape)
    spatial_scale = spatial.square() + CORNER_FREQUENCY**2
    temporal_power = 1 / (temporal.square() + SPEED**2 * spatial_scale)
    power = temporal_power / temporal_power.mean(0) / spatial_scale
    return (1 - WHITE_NOISE_FRACTION) * power / compute_inverse_fft(power, shape)[
        0, 0, 0
    ] + WHITE_NOISE_FRACTION


def sample_prior(noise: Tensor) -> Tensor:
    return compute_inverse_fft(
        compute_fft(noise) * compute_power_spectrum(noise.shape).sqrt(), noise.shape
    )


class _Config(comfy.supported_models_base.BASE):
    latent_format = comfy.latent_formats.LatentFormat


class _GaussianPrior(comfy.model_base.BaseModel):
    """Uses Stable Diffusion's schedule or a flow's. An image latent is a video of one frame."""

    def __init__(self, model_type: str) -> None:
        config = _Config({"disable_unet_model_creation": True})
        super().__init__(config, comfy.model_base.ModelType[model_type])
        self.diffusion_model = torch.nn.Linear(1, 1)
        self.diffusion_model.dtype = torch.float32  # type: ignore[assignment]
        self.is_flow = model_type == "FLOW"

    def _apply_model(self, x: Tensor, sigmas: Tensor, *_: Any, **__: Any) -> Tensor:
        video, sigma = x if x.ndim == 5 else x[:, :, None], float(sigmas[0])
        power, signal = compute_power_spectrum(video.shape), 1 - sigma if self.is_flow else 1
        wiener_gain = signal * power / (signal**2 * power + sigma**2)
        return compute_inverse_fft(compute_fft(video).mul_(wiener_gain), video.shape).view_as(x)


def load_prior(model_type: str = "EPS") -> Any:
    cpu = torch.device("cpu")
    return comfy.model_patcher.ModelPatcher(_GaussianPrior(model_type), cpu, cpu)
