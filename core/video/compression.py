"""A video VAE's temporal compression: which frame counts it can encode."""

import math
from typing import NamedTuple


class TemporalCompression(NamedTuple):
    """A first chunk and then any number of strides, or a single image. The default is 4n+1."""

    stride: int = 4
    first_chunk_frames: int = 1
    latents_per_stride: int = 1
    first_chunk_latents: int = 1

    def count_latents(self, frame_count: int) -> int:
        """Return the smallest number of latent frames that holds `frame_count` frames."""
        if frame_count <= 1:
            return frame_count
        stride_count = max(0, math.ceil((frame_count - self.first_chunk_frames) / self.stride))
        return self.first_chunk_latents + stride_count * self.latents_per_stride

    def count_frames(self, latent_count: int) -> int:
        if latent_count < self.first_chunk_latents:
            return 1
        stride_count = (latent_count - self.first_chunk_latents) // self.latents_per_stride
        return self.first_chunk_frames + stride_count * self.stride

    def round_up(self, frame_count: int) -> int:
        return self.count_frames(self.count_latents(frame_count))

    def round_down(self, frame_count: int) -> int:
        if frame_count < self.first_chunk_frames:
            return 1
        return frame_count - (frame_count - self.first_chunk_frames) % self.stride
