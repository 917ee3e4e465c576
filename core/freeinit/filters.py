"""Low-pass filters over videos [batch, channel, time, y, x], centered at every size."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import torch
from torch import Tensor

from ..plots import Series, plot_lines

Kind = Literal["gaussian", "butterworth", "ideal"]
FFT_AXES = (-3, -2, -1)


def compute_frequencies(shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return each FFT bin's temporal [time, 1, 1] and spatial [y, x] fraction of Nyquist."""
    time, height, width = shape[-3:]
    spatial = torch.hypot(torch.fft.fftfreq(height)[:, None], torch.fft.rfftfreq(width))
    return 2 * torch.fft.fftfreq(time).abs()[:, None, None], 2 * spatial


def compute_fft(video: Tensor) -> Tensor:
    """Eq. 2, as a real FFT in float32."""
    return torch.fft.rfftn(video.float(), dim=FFT_AXES)


def compute_inverse_fft(bins: Tensor, shape: Sequence[int]) -> Tensor:
    return torch.fft.irfftn(bins, shape[-3:], FFT_AXES)


@dataclass(frozen=True)
class FrequencyFilter:
    """Cutoffs are fractions of Nyquist. At 0, only the mean along that axis passes."""

    kind: Kind = "gaussian"
    spatial_cutoff: float = 0.25
    temporal_cutoff: float = 0.25
    order: int = 4

    def __post_init__(self) -> None:
        if self.kind not in get_args(Kind):
            raise ValueError(f"kind is {self.kind!r}. Choose from {', '.join(get_args(Kind))}.")
        for name in ("spatial_cutoff", "temporal_cutoff"):
            if not 0 <= (cutoff := getattr(self, name)) <= 1:
                raise ValueError(f"{name} is {cutoff}, but must be from 0 to 1.")
        if not self.order >= 1:
            raise ValueError(f"order is {self.order}, but must be at least 1.")

    def compute_gain(self, temporal: Tensor, spatial: Tensor) -> Tensor:
        # 0/0 is the DC component at a cutoff of 0, which passes.
        squared_radius = (temporal / self.temporal_cutoff).nan_to_num().square()
        squared_radius = squared_radius + (spatial / self.spatial_cutoff).nan_to_num().square()
        if self.kind == "gaussian":
            return (-squared_radius / 2).exp()
        if self.kind == "butterworth":
            return 1 / (1 + squared_radius**self.order)
        # The tolerance includes a bin that lies exactly on the cutoff.
        return (squared_radius <= 1 + 1e-6).float()

    def build_mask(self, shape: Sequence[int]) -> Tensor:
        """Return the gain of each FFT bin, shared by all channels."""
        return self.compute_gain(*compute_frequencies(shape))

    def mix(self, low: Tensor, high: Tensor, preserve_variance: bool = False) -> Tensor:
        """Return the low band of `low` plus the high band of `high`, in float32.

        On independent noise, gains of H and 1 - H lose variance; H and √(1 - H²) preserve it.
        """
        low, high, mask = low.float(), high.float(), self.build_mask(low.shape).to(low.device)
        if preserve_variance:
            bins = compute_fft(low).mul_(mask).addcmul_(compute_fft(high), (1 - mask**2).sqrt())
            return compute_inverse_fft(bins, low.shape)
        return compute_inverse_fft(compute_fft(low - high).mul_(mask), low.shape).add_(high)

    def plot_response(self) -> Tensor:
        sweep, zero = torch.linspace(0, 1, 401), torch.zeros(())
        temporal_label = f"temporal, cutoff {self.temporal_cutoff:g}"
        gains = {f"spatial and {temporal_label}": self.compute_gain(sweep, zero)}
        if self.spatial_cutoff != self.temporal_cutoff:
            gains = {
                f"spatial, cutoff {self.spatial_cutoff:g}": self.compute_gain(zero, sweep),
                temporal_label: self.compute_gain(sweep, zero),
            }
        series = [Series(label, sweep.tolist(), gain.tolist()) for label, gain in gains.items()]
        order = f", order {self.order}" if self.kind == "butterworth" else ""
        title = f"{self.kind.capitalize()} low-pass filter{order}"
        return plot_lines(series, title, "frequency / Nyquist", "gain", y_range=(0, 1.05))
