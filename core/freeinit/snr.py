"""The signal-to-noise ratio of each frequency band, along a model's noise schedule."""

import math
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ..plots import Series, plot_lines
from .filters import FFT_AXES
from .schedule import NoiseSchedule

BAND_EDGES = (0, 0.125, 0.25, 0.5, 0.75, math.inf)
TABLE_TIMESTEPS = (0.25, 0.5, 0.75, 0.9, 1.0)
# Below this SNR, signal is under a tenth of a band's power, and pure noise is a valid start.
GAP_THRESHOLD_DB = -9.5


class SignalToNoise(NamedTuple):
    """Each band's SNR in dB at each of `sigmas`, which are in ascending order."""

    sigmas: Tensor
    bands: dict[str, Tensor]

    def plot_bands(self) -> Tensor:
        timesteps = (100 * torch.linspace(0, 1, len(self.sigmas))).tolist()
        series = [Series(band, timesteps, snr.tolist()) for band, snr in self.bands.items()]
        x_label = "timestep, % (sampling starts at 100)"
        return plot_lines(series, "SNR of each frequency band", x_label, "dB", reference_lines=[0])

    def format_table(self) -> str:
        columns = [round(t * (len(self.sigmas) - 1)) for t in TABLE_TIMESTEPS]
        rows = {"timestep": [f"{t:.0%}" for t in TABLE_TIMESTEPS]}
        rows["sigma"] = [f"{sigma:.4g}" for sigma in self.sigmas[columns]]
        for band, decibels in self.bands.items():
            rows[band] = [f"{value:.1f} dB" for value in decibels[columns]]
        lines = []
        for name, cells in rows.items():
            lines.append(f"| {name:13} |" + "".join(f" {cell:>8} |" for cell in cells))
        lines.insert(1, f"|{'-' * 15}|" + f"{'-' * 9}:|" * len(columns))
        return "\n".join(lines)

    def format_summary(self) -> str:
        leaks = []
        for band, decibels in self.bands.items():
            if decibels[-1] > GAP_THRESHOLD_DB:
                signal_fraction = 1 - 1 / (1 + 10 ** (float(decibels[-1]) / 10))
                leaks.append(f"{signal_fraction:.0%} of the power in band '{band}'")
        if not leaks:
            return (
                "No initialization gap: at the highest sigma, this latent is under 10% of the "
                "power in every band. The model expects pure noise, and does not need FreeInit."
            )
        return (
            "This model has an initialization gap. At the highest sigma, this latent is still "
            f"{', '.join(leaks)}. Sampling starts without that signal, and FreeInit can restore it."
        )


def compute_band_powers(video: Tensor) -> dict[str, Tensor]:
    """Eq. 2 and 3: the mean power of each non-empty band, where unit noise has 1."""
    power = torch.fft.fftn(video.float(), dim=FFT_AXES, norm="ortho").abs().square().mean((0, 1))
    axes = torch.meshgrid(*(2 * torch.fft.fftfreq(n) for n in power.shape), indexing="ij")
    radius = torch.stack(axes).norm(dim=0)
    bands = {"mean": radius == 0}
    for low, high in pairwise(BAND_EDGES):
        name = f"{low} to {high}" if high < math.inf else f"above {low}"
        bands[name] = (low < radius) & (radius <= high)
    return {name: power.cpu()[bins].mean() for name, bins in bands.items() if bins.any()}


def compute_snr(video: Tensor, sigmas: Tensor, noise_schedule: NoiseSchedule) -> SignalToNoise:
    """Eq. 1, 4 and 5, with the noise's expected power instead of one sample's."""
    signal, noise = torch.tensor(
        [noise_schedule.get_coefficients(sigma) for sigma in sigmas.tolist()]
    ).T
    powers = compute_band_powers(video)
    bands = {name: 10 * ((signal / noise).square() * x).log10() for name, x in powers.items()}
    return SignalToNoise(sigmas, bands)
