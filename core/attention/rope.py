"""Rotary position embedding (RoPE): moving rotated tokens in time and across the frame."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor


class Rotation(NamedTuple):
    """Multiplies each pair of a token's channels, as a complex number, by `cos` + i `sin`.

    `cos` is [head or 1, ..., channel], with 1 in unpaired channels. `sin` has one for each pair.
    """

    cos: Tensor
    sin: Tensor
    is_split_half: bool

    def apply(self, tokens: Tensor) -> Tensor:
        """`tokens` is [batch, head, ..., channel]. The result is the only tensor allocated."""
        count = self.sin.shape[-1]
        real, imaginary = slice(0, 2 * count, 2), slice(1, 2 * count, 2)
        if self.is_split_half:
            real, imaginary = slice(0, count), slice(count, 2 * count)
        rotated = tokens * self.cos
        rotated[..., real].addcmul_(tokens[..., imaginary], self.sin, value=-1)
        rotated[..., imaginary].addcmul_(tokens[..., real], self.sin)
        return rotated

    def select(self, heads: slice, frames: slice = slice(None)) -> Self:
        """Slice the first two axes. A table that all heads share keeps its one head."""
        index = heads if len(self.cos) > 1 else slice(None), frames
        return self._replace(cos=self.cos[index], sin=self.sin[index])

    def to(self, device: torch.device, dtype: torch.dtype) -> Self:
        return self._replace(cos=self.cos.to(device, dtype), sin=self.sin.to(device, dtype))


@dataclass(frozen=True)
class RotaryEmbedding:
    """`frequencies` [(time, y, x), head or 1, pair] are radians per unit of position.

    They cover a head's first channels. A pair is two adjacent channels, or with `is_split_half`,
    channels `i` and `i + pair_count`.
    """

    frequencies: Tensor
    is_split_half: bool = False

    @classmethod
    def from_base(cls, pair_counts: Sequence[int], base: float) -> Self:
        """Give time, y and x their `pair_counts` of geometric frequencies, in that order."""
        by_axis = [base ** -(torch.arange(count) / count) for count in pair_counts]
        return cls(torch.block_diag(*by_axis)[:, None])

    def build_rotation(
        self, times: Tensor, columns: Tensor, head_dim: int, time_deviation: float = 0.0
    ) -> Rotation:
        """Return the rotation that adds `times` and `columns`, which broadcast, to positions.

        With a `time_deviation`, it gives the mean over Gaussian shifts in time around that.
        """
        times, columns = torch.broadcast_tensors(times, columns)
        temporal, _, horizontal = self.frequencies.unflatten(1, (-1, *[1] * times.ndim))
        angles = times[..., None] * temporal + columns[..., None] * horizontal
        magnitudes = (-((time_deviation * temporal) ** 2) / 2).exp()
        cos, sin = magnitudes * angles.cos(), magnitudes * angles.sin()
        cos = cos.tile(2) if self.is_split_half else cos.repeat_interleave(2, dim=-1)
        cos = F.pad(cos, (0, head_dim - cos.shape[-1]), value=1.0)
        return Rotation(cos, sin, self.is_split_half)
