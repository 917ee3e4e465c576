"""A model's noise schedule, and the sigmas of each FreeInit pass."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .settings import FreeInitSettings

# One step returns the model's mean video, whose low band carries no layout.
MIN_DRAFT_STEPS = 2
# The noisiest steps determine the low band. With a higher exponent, third-order solvers overshoot.
FRONT_LOADING_EXPONENT = 1.5


class NoiseCoefficients(NamedTuple):
    """A noised latent is signal × z + noise × ε, in units of the sampler's input noise."""

    signal: float
    noise: float


@dataclass(frozen=True)
class NoiseSchedule:
    """A flow model's latent is (1 - σ)z + σ × noise_scale × ε. Any other's is z + σε.

    At `sigma_max` and above, the second kind scales its noise by √(1 + σ²) instead of σ.
    """

    is_flow: bool
    sigma_max: float = math.inf
    noise_scale: float = 1.0

    def get_coefficients(self, sigma: float) -> NoiseCoefficients:
        if self.is_flow:
            return NoiseCoefficients((1 - sigma) / (sigma * self.noise_scale), 1.0)
        scale = math.hypot(1, sigma) if sigma >= self.sigma_max * (1 - 1e-5) else sigma
        return NoiseCoefficients(1 / scale, sigma / scale)

    def to_flow_sigma(self, sigma: float) -> float:
        """Return the flow sigma with the same signal-to-noise ratio."""
        return sigma if self.is_flow else sigma / (1 + sigma)

    def from_flow_sigma(self, flow_sigma: float) -> float:
        return flow_sigma if self.is_flow else flow_sigma / (1 - flow_sigma)


FLOW_SCHEDULE = NoiseSchedule(is_flow=True)


def compute_pass_sigmas(
    settings: FreeInitSettings, sigmas: Tensor, noise_schedule: NoiseSchedule
) -> list[Tensor]:
    """Return each pass's sigmas. After its first, all are in `sigmas`, as distilled models need."""
    later_sigmas = _truncate_sigmas(
        sigmas, noise_schedule.from_flow_sigma(settings.max_start_sigma)
    )
    schedules = [sigmas] + [later_sigmas] * (settings.passes - 1)
    if settings.coarse_to_fine:
        step_count = len(sigmas) - 1
        for index in range(settings.passes - 1):
            if settings.drafts == "linear":  # Eq. 6
                count, exponent = step_count * (index + 1) // settings.passes, 1.0
            else:
                count, exponent = int(step_count * settings.draft_steps), FRONT_LOADING_EXPONENT
            schedules[index] = _subsample_sigmas(schedules[index], count, exponent)
    # Some samplers modify their sigmas in place.
    return [schedule.clone() for schedule in schedules]


def _truncate_sigmas(sigmas: Tensor, max_sigma: float) -> Tensor:
    """`max_sigma` replaces the nearest sigma: a tiny first step destabilizes multistep solvers."""
    if len(sigmas) < 2 or sigmas[0] <= max_sigma:
        return sigmas
    nearest = int((sigmas[:-1] - max_sigma).abs().argmin())
    return torch.cat([sigmas.new_tensor([max_sigma]), sigmas[nearest + 1 :]])


def _subsample_sigmas(sigmas: Tensor, step_count: int, exponent: float) -> Tensor:
    """Keep both ends. An `exponent` above 1 concentrates the other sigmas near the first."""
    last_index = len(sigmas) - 1
    step_count = min(max(step_count, MIN_DRAFT_STEPS), last_index)
    indices = (last_index * torch.linspace(0, 1, step_count + 1) ** exponent).round().long()
    return sigmas[indices.maximum(torch.arange(step_count + 1))]
