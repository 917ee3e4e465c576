"""Trains the demo VAE's encoder, decoder and frame interpolator, and then fine-tunes them."""

import random
from itertools import pairwise
from pathlib import Path

import torch
import torch.nn.functional as F
from diffusers import WanTransformer3DModel
from einops import rearrange
from torch import Tensor, nn

from temporal_id.demo.text import VOCABULARY, embed_tokens
from temporal_id.demo.vae import (
    LATENT_SCALE,
    TIME_STRIDE,
    DemoVae,
    ResidualBlock,
    compute_mean_colors,
)
from temporal_id.demo.world.renderer import RenderOutput

from .dataset import Clips, compiled_render, sample_clips
from .latent_codes import decode_labels, encode_labels
from .precision import mixed_precision
from .trainer import train_model
from .transformer import use_math_attention

BATCH_SIZE = 12
FINETUNE_CLIP_COUNT, FINETUNE_LATENT_FRAMES, FINETUNE_CHUNK_SIZE = 2800, 6, 14


def _get_residual_blocks(network: nn.Module) -> list[nn.Module]:
    return [layer for layer in network.modules() if isinstance(layer, ResidualBlock)]


def _augment_batch(x: Tensor, max_blur: float, max_noise: float) -> Tensor:
    """Blur and noise each sample of `x` [n, channel, y, x] by a random fraction of the maximum."""
    blur_fraction, noise_fraction = torch.rand(2, len(x), 1, 1, 1)
    x = x.lerp(F.avg_pool2d(x, 3, 1, 1, count_include_pad=False), max_blur * blur_fraction)
    x = x + max_noise * noise_fraction * torch.randn_like(x)
    return x.contiguous(memory_format=torch.channels_last)


@torch.compile(dynamic=False)
def _compute_decoder_loss(decoder: nn.Module, latents: Tensor, target: RenderOutput) -> Tensor:
    """Augmentation makes the decoder robust to the transformer's errors. Details weigh most."""
    latents = _augment_batch(latents, max_blur=0.5, max_noise=0.25)
    # An uncertain transformer attenuates the yaw and mark channels.
    gain = 1.15 - 0.75 * torch.rand(len(latents), 1, 1, 1) ** 2
    decoded = decoder(torch.cat([latents[:, :6], gain * latents[:, 6:]], dim=1))
    weight = 0.5 + 2 * target.mask + 4 * F.max_pool2d(target.detail_mask, 3, stride=1, padding=1)
    return (weight * F.smooth_l1_loss(decoded, target.frames, reduction="none", beta=0.05)).mean()


@torch.compile(dynamic=False)
def _compute_encoder_loss(encoder: nn.Module, frames: Tensor, codes: Tensor) -> Tensor:
    encoded = encoder(_augment_batch(frames, max_blur=1.0, max_noise=0.02))[:, 3:]
    return 10 * F.smooth_l1_loss(encoded, codes, beta=0.1)


def train_encoder(vae: DemoVae, steps: int, checkpoint: Path) -> None:
    def compute_loss(rng: random.Random) -> Tensor:
        labels, poses, scenes = sample_clips(BATCH_SIZE, 1, rng).flatten_frames()
        frames = compiled_render(labels, poses, scenes).frames
        return _compute_encoder_loss(vae.encoder, frames, encode_labels(labels, poses))

    train_model(
        vae.encoder, compute_loss, steps, 3e-3, checkpoint, _get_residual_blocks(vae.encoder)
    )


def train_decoder(vae: DemoVae, steps: int, checkpoint: Path) -> None:
    def compute_loss(rng: random.Random) -> Tensor:
        labels, poses, scenes = sample_clips(BATCH_SIZE, 1, rng).flatten_frames()
        target, codes = compiled_render(labels, poses, scenes), encode_labels(labels, poses)
        codes[:, 5:] += 0.15 * torch.randn_like(codes[:, 5:, :1, :1]) * codes[:, :1]
        latents = torch.cat([compute_mean_colors(target.frames), codes], dim=1)
        return _compute_decoder_loss(vae.decoder, latents, target)

    train_model(
        vae.decoder, compute_loss, steps, 3e-3, checkpoint, _get_residual_blocks(vae.decoder)
    )


def train_interpolator(vae: DemoVae, steps: int, checkpoint: Path) -> None:
    def compute_loss(rng: random.Random) -> Tensor:
        clips = sample_clips(6, TIME_STRIDE + 1, rng)
        frames = compiled_render(*clips.flatten_frames()).frames.unflatten(0, (6, -1))
        error = (vae.inbetweener(frames[:, 0], frames[:, -1]) - frames[:, 1:-1]).flatten(0, 1)
        # The pooled term gives the flow a gradient before the edges overlap.
        return error.abs().mean() + F.avg_pool2d(error, 4).abs().mean()

    train_model(vae.inbetweener, compute_loss, steps, 2e-3, checkpoint)


@torch.no_grad()
def _resample_latents(model: WanTransformer3DModel, vae: DemoVae, clips: Clips) -> Tensor:
    """Return each frame's latent before and after partial resampling: [frame, 2, channel, y, x]."""
    clean = vae.encoder(compiled_render(*clips.flatten_frames()).frames).float()
    x = rearrange(LATENT_SCALE * clean, "(n t) c y x -> n c t y x", t=FINETUNE_LATENT_FRAMES)
    start_sigma = 0.76 + 0.15 * torch.rand(len(x), 1, 1, 1, 1)
    x = x.lerp(torch.randn_like(x), start_sigma)
    prompts = embed_tokens(clips.get_token_ids(), len(VOCABULARY))
    for fraction, next_fraction in pairwise((1.0, 0.93, 0.78, 0.0)):
        velocity = model(x, 1000 * fraction * start_sigma.flatten(), prompts).sample
        x = x + (next_fraction - fraction) * start_sigma * velocity
    return torch.stack([clean, rearrange(x, "n c t y x -> (n t) c y x") / LATENT_SCALE], dim=1)


def finetune_vae(
    vae: DemoVae,
    model: WanTransformer3DModel,
    steps: int,
    decoder_checkpoint: Path,
    encoder_checkpoint: Path,
) -> None:
    """Fine-tune the decoder on the transformer's latents, and the encoder on decoded frames.

    The decoder's target is the pose and marks that a resampled latent encodes: the original ones
    would make it blur. It sees one frame at a time, so it cannot supply an identity. The encoder
    needs decoded frames because anchors and overlaps are encoded again.
    """
    torch.manual_seed(0)
    rng = random.Random("mending")
    clips = sample_clips(FINETUNE_CLIP_COUNT, FINETUNE_LATENT_FRAMES, rng, stride=TIME_STRIDE)
    with use_math_attention(), mixed_precision():
        chunks = zip(*(field.split(FINETUNE_CHUNK_SIZE) for field in clips), strict=True)
        latent_pairs = torch.cat([_resample_latents(model, vae, Clips(*x)) for x in chunks])
    labels, poses, scenes = clips.flatten_frames()

    def sample_batch() -> tuple[Tensor, Tensor, RenderOutput]:
        """Return latents, and the exact codes and rendering of the labels that they encode."""
        indices = torch.randint(len(latent_pairs), (BATCH_SIZE,))
        is_resampled = torch.rand(BATCH_SIZE) < 0.8
        latents = latent_pairs[indices, is_resampled.long()]
        with torch.autocast("cpu", enabled=False):
            decoded = decode_labels(latents[:, 3:], labels[indices], poses[indices])
        return latents, encode_labels(*decoded), compiled_render(*decoded, scenes[indices])

    def compute_decoder_loss(_: random.Random) -> Tensor:
        latents, _codes, target = sample_batch()
        return _compute_decoder_loss(vae.decoder, latents, target)

    def compute_encoder_loss(_: random.Random) -> Tensor:
        latents, codes, target = sample_batch()
        with torch.no_grad():
            decoded = vae.decoder(latents[: BATCH_SIZE // 2]).clamp(0, 1)
        frames = torch.cat([decoded, target.frames[BATCH_SIZE // 2 :]])
        return _compute_encoder_loss(vae.encoder, frames, codes)

    blocks = _get_residual_blocks(vae.decoder)
    train_model(vae.decoder, compute_decoder_loss, steps, 1.5e-3, decoder_checkpoint, blocks)
    blocks = _get_residual_blocks(vae.encoder)
    train_model(vae.encoder, compute_encoder_loss, steps // 2, 1.5e-3, encoder_checkpoint, blocks)
