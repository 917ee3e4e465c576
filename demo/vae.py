"""A small causal video autoencoder with Wan's geometry: 16 channels, 8x in space, 4n+1 frames.

Latent `i` encodes frame `4i`. The three frames before it are interpolated by optical flow.
Submodule attribute names are the keys of `weights/vae.safetensors`.
"""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

LATENT_CHANNELS = 16
SPATIAL_STRIDE = 8
TIME_STRIDE = 4
# The first three latent channels are each cell's normalized mean color, which gives previews.
COLOR_SCALE = 5.0
COLOR_MEAN = 0.6
# Per channel: color (3), head mask and offsets (3), yaw (2), glasses and mole (2), jewels (6).
# At this scale the layout is decided above sigma 0.9, as it is in Wan's much larger frames.
LATENT_SCALE = torch.tensor([2.5] * 3 + [4.0] * 3 + [10.0] * 2 + [2.5] * 2 + [1.8] * 6).view(
    -1, 1, 1
)


def conv3x3(in_channels: int, out_channels: int, stride: int = 1, dilation: int = 1) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, 3, stride, padding=dilation, dilation=dilation)


class ResidualBlock(nn.Sequential):
    def __init__(self, channels: int, dilation: int = 1) -> None:
        super().__init__(
            nn.SiLU(),
            conv3x3(channels, channels, dilation=dilation),
            nn.SiLU(),
            nn.Conv2d(channels, channels, 1),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def compute_mean_colors(images: Tensor) -> Tensor:
    return F.avg_pool2d(images - COLOR_MEAN, SPATIAL_STRIDE) * COLOR_SCALE


class Encoder(nn.Module):
    """Maps images [n, rgb, y, x] in 0..1 to latents, before `LATENT_SCALE`."""

    def __init__(self) -> None:
        super().__init__()
        self.codes = nn.Sequential(
            nn.Conv2d(3, 32, 6, stride=4, padding=1),
            nn.SiLU(),
            nn.Conv2d(32, 64, 4, stride=2, padding=1),
            *(ResidualBlock(64, dilation) for dilation in (1, 2, 1, 2, 1, 2, 1)),
            nn.Conv2d(64, LATENT_CHANNELS - 3, 1),
        )

    def forward(self, images: Tensor) -> Tensor:
        codes = self.codes((images - COLOR_MEAN) * COLOR_SCALE)
        return torch.cat([compute_mean_colors(images), codes], dim=1)


class Decoder(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(
            conv3x3(LATENT_CHANNELS, 96),
            *(ResidualBlock(96, dilation) for dilation in (1, 2, 1, 2, 1, 1)),
            nn.Conv2d(96, 48 * 4, 1),
            nn.PixelShuffle(2),
            ResidualBlock(48),
            ResidualBlock(48),
            nn.SiLU(),
            conv3x3(48, 3 * 16),
            nn.PixelShuffle(4),
        )

    def forward(self, latents: Tensor) -> Tensor:
        return super().forward(latents).float() / 2 + COLOR_MEAN


def _warp_images(images: Tensor, flow: Tensor) -> Tensor:
    height, width = images.shape[-2:]
    y = torch.arange(height, device=flow.device) + 0.5
    x = torch.arange(width, device=flow.device) + 0.5
    grid = torch.stack([(x + flow[:, 0]) / width, (y[:, None] + flow[:, 1]) / height], dim=-1)
    return F.grid_sample(images, 2 * grid - 1, padding_mode="border", align_corners=False)


class FrameInterpolator(nn.Module):
    """Predicts the three frames [n, 3, rgb, y, x] between two keyframes."""

    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(nn.Conv2d(6, 32, 6, stride=4, padding=1), nn.SiLU())
        self.coarse = nn.Sequential(
            conv3x3(32, 56, stride=2),
            *(ResidualBlock(56, dilation) for dilation in (1, 2, 3, 1)),
            nn.Conv2d(56, 32 * 4, 1),
            nn.PixelShuffle(2),
        )
        # Five channels for each frame: a flow to either keyframe, and a blend logit.
        self.motion = nn.Sequential(
            ResidualBlock(32), nn.SiLU(), conv3x3(32, (TIME_STRIDE - 1) * 5)
        )

    def forward(self, before: Tensor, after: Tensor) -> Tensor:
        fine = self.fine(COLOR_SCALE * torch.cat([before - COLOR_MEAN, after - before], dim=1))
        motion = self.motion(fine + self.coarse(fine)).float()
        motion = 4 * F.interpolate(motion, size=before.shape[-2:], mode="bilinear")
        frames = []
        for frame_motion in motion.chunk(TIME_STRIDE - 1, dim=1):
            backward_flow, forward_flow, blend_logit = frame_motion.split([2, 2, 1], dim=1)
            from_before = _warp_images(before, backward_flow)
            from_after = _warp_images(after, forward_flow)
            frames.append(from_before.lerp(from_after, blend_logit.sigmoid()))
        return torch.stack(frames, dim=1)


class DemoVae(nn.Module):
    """Frames are [frame, y, x, rgb] in 0..1; latents are [1, channel, time, y, x]."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = Encoder()
        self.decoder = Decoder()
        self.inbetweener = FrameInterpolator()

    def encode(self, frames: Tensor) -> Tensor:
        latents = self.encoder(rearrange(frames[::TIME_STRIDE], "t y x c -> t c y x"))
        return rearrange(latents * LATENT_SCALE, "t c y x -> 1 c t y x")

    def decode(self, latents: Tensor) -> Tensor:
        latents = rearrange(latents, "1 c t y x -> t c y x") / LATENT_SCALE
        frames = self.decoder(latents).clamp(0, 1)
        if len(frames) > 1:
            interpolated = self.inbetweener(frames[:-1], frames[1:])
            groups = torch.cat([interpolated, frames[1:, None]], dim=1)
            frames = torch.cat([frames[:1], groups.flatten(0, 1)])
        return rearrange(frames, "t c y x -> t y x c")
