"""The FreeInit loop: sample, reinitialize the noise from the result, and sample again."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..video.seeds import hash_seed
from .filters import compute_fft, compute_inverse_fft
from .schedule import FLOW_SCHEDULE, NoiseCoefficients, NoiseSchedule, compute_pass_sigmas
from .settings import FreeInitSettings

# (noise, latent, sigmas, seed, is_draft) to the clean result. It adds the noise to the latent at
# sigmas[0]. A draft has long steps, for which a backend should use a second-order solver.
type RunPass = Callable[[Tensor, Tensor, Tensor, int, bool], Tensor]


def sample_in_passes(
    settings: FreeInitSettings,
    run_pass: RunPass,
    noise: Tensor,
    latent: Tensor,
    sigmas: Tensor,
    seed: int,
    *,
    noise_schedule: NoiseSchedule = FLOW_SCHEDULE,
    mask: Tensor | None = None,
    view_as_video: Callable[[Tensor], Tensor] = lambda latent: latent,
) -> Tensor:
    """Return the last pass's result. All tensors are in the model's latent space.

    Where `mask` is 0, the original noise is kept. `view_as_video` returns a view [batch, channel,
    time, y, x] of a latent; anything outside that view, such as audio, gets fresh noise.
    """
    first_sigmas, *later_sigmas = compute_pass_sigmas(settings, sigmas, noise_schedule)
    if later_sigmas:
        check_finite(noise, "noise")
        check_finite(latent, "latent")
    draft_count = len(later_sigmas) if settings.coarse_to_fine else 0
    result = run_pass(noise, latent, first_sigmas, seed, draft_count > 0)
    for pass_index, schedule in enumerate(later_sigmas, 1):
        check_finite(result, f"The result of FreeInit's pass {pass_index}")
        original_noise, result, input_latent = (
            x.to(noise.device, torch.float32) for x in (noise, result, latent)
        )
        coefficients = noise_schedule.get_coefficients(float(schedule[0]))
        # If the first pass started from the input latent, the high band's signal stays that latent.
        uses_result = schedule[0] < sigmas[0] or (settings.whole_signal and not input_latent.any())
        base = result if uses_result else input_latent
        next_noise = generate_pass_noise(original_noise, pass_index)
        view_as_video(next_noise)[:] = reinitialize_noise(
            view_as_video(result),
            view_as_video(original_noise),
            view_as_video(next_noise),
            view_as_video(base),
            coefficients,
            settings,
        )
        next_noise += coefficients.signal * (base - input_latent)
        if mask is not None:
            next_noise = next_noise.where(mask.to(noise.device) > 0, original_noise)
        # With the same seed, an ancestral sampler would add the same noise again.
        pass_seed, is_draft = hash_seed((seed, pass_index)), pass_index < draft_count
        result = run_pass(next_noise.to(noise.dtype), latent, schedule, pass_seed, is_draft)
    return result


def reinitialize_noise(
    result: Tensor,
    original_noise: Tensor,
    fresh_noise: Tensor,
    base: Tensor,
    coefficients: NoiseCoefficients,
    settings: FreeInitSettings,
) -> Tensor:
    """Return the noise to add to `base`, which keeps its own high band.

    The sum has the low band of `result` and `original_noise`, and the high band of `fresh_noise`.
    """
    mix, zero = settings.filter.mix, torch.zeros_like(result)
    signal = coefficients.signal * mix(result, base)
    low_noise = mix(coefficients.noise * original_noise, zero)
    high_noise = mix(zero, fresh_noise, settings.preserve_variance)
    if settings.limit_contrast:
        return add_as_independent(signal, low_noise) + high_noise - coefficients.signal * base
    return signal + low_noise + high_noise - coefficients.signal * base


def add_as_independent(signal: Tensor, noise: Tensor) -> Tensor:
    """Return the sum, with `signal` attenuated at each frequency to the power of independent terms.

    A result is in phase with the noise that it was sampled from. Their plain sum has more power
    than any training input, and contrast would rise with every pass. A latent's low band spans few
    of its channel dimensions, so scaling the whole sum would leave most of that excess in them.
    """
    signal_bins, noise_bins = compute_fft(signal), compute_fft(noise)
    signal_power = _compute_inner_product(signal_bins, signal_bins).clamp(min=1e-12)
    ratio = _compute_inner_product(signal_bins, noise_bins).clamp(min=0) / signal_power
    # The positive root of |gain × signal + noise|² = |signal|² + |noise|².
    gain = 1 / (ratio + (ratio.square() + 1).sqrt())
    return compute_inverse_fft(signal_bins * gain, signal.shape) + noise


def _compute_inner_product(bins: Tensor, other_bins: Tensor) -> Tensor:
    """Return its real part, over the channels of each bin."""
    return (bins * other_bins.conj()).real.sum(1, keepdim=True)


def generate_pass_noise(original_noise: Tensor, pass_index: int) -> Tensor:
    """Seed each batch item from its own noise, so that it does not depend on the batch."""
    items = []
    for item in original_noise:
        # Only signs are hashed, because the low bits of seeded noise differ between processors.
        signs = item.flatten()[:: item.numel() // 256 + 1] > 0
        generator = torch.Generator().manual_seed(hash_seed((signs.tolist(), pass_index)))
        items.append(torch.randn(item.shape, generator=generator))
    return torch.stack(items).to(original_noise.device)


def check_finite(tensor: Tensor, name: str) -> None:
    if count := int(tensor.isfinite().logical_not().sum()):
        raise ValueError(
            f"{name} has {count} NaN or infinite values, which an FFT would spread to all others. "
            "Check the model or VAE that made it; fp16 may have overflowed."
        )
