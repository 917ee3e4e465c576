"""The totem model: a Wan of four blocks with no text, a lossless VAE, and only the flow loss."""

import random
from pathlib import Path

import torch
import torch.nn.functional as F
from diffusers import WanTransformer3DModel
from einops import rearrange, repeat
from safetensors.torch import load_file
from torch import Tensor

from temporal_id.cli.diffusers_backend.models import WanModel, build_transformer_model
from temporal_id.demo.config import DEVICE
from temporal_id.demo.vae import LATENT_CHANNELS, TIME_STRIDE

from ..demo_model.trainer import train_model
from ..demo_model.transformer import build_transformer, compile_for_training, get_muon_layers
from .world import GRID_SIZE, render_clips, sample_colors, sample_totem_poses

CELL_PIXELS = 4
IMAGE_SIZE = GRID_SIZE * CELL_PIXELS
LATENT_FRAMES, CLIP_COUNT = 6, 20_000
BATCH_SIZE = {"cpu": 16, "cuda": 128}
LATENT_SCALE = 3.5
NULL_PROMPT = torch.zeros(1, 1, 1)


def to_latents(clips: Tensor) -> Tensor:
    scaled = LATENT_SCALE * (clips - 0.5)
    latents = rearrange(scaled, "n t c (y i) (x j) -> n (c i j) t y x", i=2, j=2)
    return F.pad(latents, (0, 0, 0, 0, 0, 0, 0, LATENT_CHANNELS - latents.shape[1]))


def to_frames(cells: Tensor) -> Tensor:
    return repeat(cells, "t c y x -> t (y i) (x j) c", i=CELL_PIXELS, j=CELL_PIXELS)


def to_cells(frames: Tensor) -> Tensor:
    return F.avg_pool2d(rearrange(frames, "t y x c -> t c y x"), CELL_PIXELS)


class LosslessVae:
    """Encodes the cells of every fourth frame, and decodes each latent to four equal frames."""

    def encode(self, frames: Tensor) -> Tensor:
        return to_latents(to_cells(frames[::TIME_STRIDE])[None])

    def decode(self, latents: Tensor) -> Tensor:
        cells = rearrange(latents[0, :12], "(c i j) t y x -> t c (y i) (x j)", i=2, j=2)
        frames = to_frames(cells / LATENT_SCALE + 0.5).clamp(0, 1)
        return frames.repeat_interleave(TIME_STRIDE, dim=0)[TIME_STRIDE - 1 :]


def build_totem_transformer() -> WanTransformer3DModel:
    return build_transformer(num_layers=4, ffn_dim=384, text_dim=1)


def compute_flow_loss(model: WanTransformer3DModel, clean: Tensor, prompts: Tensor) -> Tensor:
    """Return the flow-matching loss on the latents `clean`, at stratified logit-normal sigmas."""
    with clean.device:
        jitter = torch.rand(len(clean)).clamp(1e-3, 1 - 1e-3)
        quantiles = (torch.arange(len(clean)) + jitter) / len(clean)
    sigma = (1.7 + 1.3 * torch.special.ndtri(quantiles)).sigmoid()
    noise = torch.randn_like(clean)
    noised = clean.lerp(noise, sigma.view(-1, 1, 1, 1, 1))
    return F.mse_loss(model(noised, 1000 * sigma, prompts).sample.float(), noise - clean)


def train_totem_model(steps: int, checkpoint: Path) -> dict[str, Tensor]:
    """Train up to `steps`, resuming from `checkpoint`, and return the weights."""
    torch.manual_seed(0)
    model, rng = build_totem_transformer(), random.Random("totems")
    batch_size = BATCH_SIZE[DEVICE]
    poses = torch.stack([sample_totem_poses(LATENT_FRAMES, rng) for _ in range(CLIP_COUNT)])
    poses, prompts = poses.to(DEVICE), NULL_PROMPT.to(DEVICE).expand(batch_size, -1, -1)

    def compute_loss(_: random.Random) -> Tensor:
        with torch.device(DEVICE), torch.autocast(DEVICE, enabled=False):
            colors = sample_colors(batch_size)
            indices = torch.randint(CLIP_COUNT, (batch_size,))
            clean = to_latents(render_clips(colors, poses[indices]))
        return compute_flow_loss(model, clean, prompts)

    with compile_for_training(model, DEVICE):
        train_model(model, compute_loss, steps, 2e-3, checkpoint, get_muon_layers(model))
    return model.state_dict()


def load_totem_model(weights_path: Path) -> WanModel:
    transformer = build_totem_transformer()
    transformer.load_state_dict(load_file(weights_path))
    return build_transformer_model(transformer, LosslessVae(), lambda _: NULL_PROMPT)
