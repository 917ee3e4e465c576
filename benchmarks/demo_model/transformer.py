"""Trains the demo's Wan by flow matching, on single windows and images, without the memory."""

import copy
import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from diffusers import WanTransformer3DModel
from einops import rearrange
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from temporal_id.core.wan import PATCH
from temporal_id.demo.config import TRANSFORMER
from temporal_id.demo.text import ANY_ACTION, ANY_SCENE, TEXT_DIM, VOCABULARY, embed_tokens
from temporal_id.demo.vae import LATENT_CHANNELS, LATENT_SCALE, SPATIAL_STRIDE, TIME_STRIDE, DemoVae
from temporal_id.demo.world.animation import HEIGHT, WIDTH
from temporal_id.demo.world.character import CLASS_COUNTS
from temporal_id.demo.world.renderer import HEAD_RADIUS

from .dataset import Clips, compiled_render, sample_clips
from .latent_codes import compute_label_posterior, compute_part_coverage
from .precision import mixed_precision
from .trainer import save_atomically, train_model

CLIP_LATENT_FRAMES = 10
CLIP_COUNT = {"cpu": 20_000, "cuda": 80_000}
ENCODING_BATCH_SIZE = {"cpu": 40, "cuda": 2000}
# (latent frames, batch size), sampled uniformly. As for Wan, some batches are single images.
BATCH_SHAPES = [(6, 14)] * 8 + [(9, 9), (1, 40)]
BATCH_MULTIPLIER = {"cpu": 1, "cuda": 32}
TOKEN_DROPOUT = 0.1
PROBE_WEIGHT = 0.12
# Colors, position, yaw and marks. The pose has a high variance, and would dominate the loss.
CHANNEL_WEIGHTS = torch.tensor([3.0] * 3 + [1.0] * 3 + [0.2] * 2 + [8.0] * 2 + [20.0] * 6)

DIFFUSERS_TO_WAN_KEYS = {
    "condition_embedder.time_embedder.linear_1": "time_embedding.0",
    "condition_embedder.time_embedder.linear_2": "time_embedding.2",
    "condition_embedder.text_embedder.linear_1": "text_embedding.0",
    "condition_embedder.text_embedder.linear_2": "text_embedding.2",
    "condition_embedder.time_proj": "time_projection.1",
    ".scale_shift_table": ".modulation",
    "scale_shift_table": "head.modulation",
    "proj_out": "head.head",
    "attn1": "self_attn",
    "attn2": "cross_attn",
    "to_out.0": "o",
    "to_": "",
    "ffn.net.0.proj": "ffn.0",
    "ffn.net.2": "ffn.2",
    "norm2": "norm3",
}


def build_transformer(**overrides: int) -> WanTransformer3DModel:
    """Build it with one text channel per vocabulary entry. `export_wan_weights` pads them."""
    model = WanTransformer3DModel(**TRANSFORMER | {"text_dim": len(VOCABULARY)} | overrides)
    for layer in (model.proj_out, model.condition_embedder.time_proj):
        nn.init.zeros_(layer.weight)
    for block in model.blocks:
        # Wan's residual gates start near zero, which converges too slowly for a short run.
        block.scale_shift_table.data[:, [2, 5]] += 0.5
    return model


def export_wan_weights(model: WanTransformer3DModel) -> dict[str, Tensor]:
    """Return the state dict in the format of Wan's own checkpoints, which both hosts load."""
    weights = {}
    for key, weight in model.state_dict().items():
        for old, new in DIFFUSERS_TO_WAN_KEYS.items():
            key = key.replace(old, new)
        weights[key] = weight
    text = weights["text_embedding.0.weight"]
    return weights | {"text_embedding.0.weight": F.pad(text, (0, TEXT_DIM - text.shape[1]))}


def get_muon_layers(model: WanTransformer3DModel) -> list[nn.Module]:
    return [layer for block in model.blocks for layer in (block.attn1, block.ffn)]


def use_math_attention() -> AbstractContextManager[object]:
    """On a CPU at this token count, bf16 matmuls are four times as fast as the fused kernel."""
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
    return sdpa_kernel(SDPBackend.MATH)


@contextmanager
def compile_for_training(model: WanTransformer3DModel, device: str) -> Iterator[None]:
    """Compile the blocks of `model`, and keep it on `device` until the context exits."""
    for block in model.to(device).blocks:
        # On a CPU, the pattern matcher would replace math attention with the fused kernel.
        block.forward = torch.compile(
            block.forward, dynamic=False, options={"pattern_matcher": device != "cpu"}
        )
    with use_math_attention() if device == "cpu" else nullcontext():
        yield
    model.cpu()


class LatentDataset(NamedTuple):
    """`latents` and their `coverage` maps are [clip, channel, time, y, x]."""

    clips: Clips
    latents: Tensor
    coverage: Tensor


@torch.no_grad()
def load_latent_dataset(vae: DemoVae, cache_directory: Path, device: str = "cpu") -> LatentDataset:
    """Return the training set, which is rendered and encoded on the first call."""
    rng = random.Random("takes")
    clips = sample_clips(CLIP_COUNT[device], CLIP_LATENT_FRAMES, rng, stride=TIME_STRIDE)
    clips = Clips(*(field.to(device) for field in clips))
    path = cache_directory / f"latents-{device}.pt"
    if not path.exists():
        encoder = torch.compile(copy.deepcopy(vae.encoder).to(device), dynamic=False)
        fields = [field.split(ENCODING_BATCH_SIZE[device]) for field in clips.flatten_frames()]
        parts = []
        for batch in zip(*fields, strict=True):
            with mixed_precision(device):
                latents = LATENT_SCALE.to(device) * encoder(compiled_render(*batch).frames)
            parts.append(torch.cat([latents, compute_part_coverage(*batch)], dim=1).half())
        encoded = rearrange(torch.cat(parts), "(n t) c y x -> n c t y x", t=CLIP_LATENT_FRAMES)
        save_atomically(encoded, path)
    return LatentDataset(clips, *torch.load(path, weights_only=True).split(LATENT_CHANNELS, dim=1))


class LinearProbe(nn.Module):
    """Auxiliary losses on the head's tokens: yaw from the middle block, and labels from the last.

    Frames agree on a character only if tokens attend across frames, which a small network learns
    slowly from the flow loss alone. The probe is not exported.
    """

    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.label_head = nn.Sequential(
            nn.LayerNorm(hidden_size), nn.Linear(hidden_size, sum(CLASS_COUNTS))
        )
        self.yaw_head = nn.Sequential(nn.LayerNorm(hidden_size), nn.Linear(hidden_size, 2))

    def forward(
        self, middle: Tensor, last: Tensor, probabilities: list[Tensor], poses: Tensor
    ) -> Tensor:
        """Return the loss for the hidden states [clip, token, channel] of those two blocks."""
        x, y, yaw = poses[:, :, None, None].unbind(-1)
        stride = PATCH * SPATIAL_STRIDE
        rows = torch.arange(stride / 2, HEIGHT, stride, device=x.device)
        columns = torch.arange(stride / 2, WIDTH, stride, device=x.device)
        head_mask = torch.hypot(columns - x, rows[:, None] - y).flatten(1) < 1.15 * HEAD_RADIUS
        label_logits = self.label_head(last).float().split(list(CLASS_COUNTS), dim=2)
        log_likelihood = torch.cat([logits.log_softmax(2) for logits in label_logits], dim=2)
        label_loss = (-log_likelihood * torch.cat(probabilities, dim=1)[:, None]).sum(2)
        yaw = yaw.expand(-1, -1, len(rows), len(columns)).flatten(1)
        yaw_loss = (self.yaw_head(middle) - torch.stack([yaw.sin(), yaw.cos()], 2)).square().mean(2)
        return ((20 * yaw_loss + label_loss) * head_mask).sum() / head_mask.sum()


def _sample_sigmas(count: int) -> Tensor:
    """Stratified and logit-normal around the sigmas that decide layout, with a low-noise tail."""
    uniform = (torch.randperm(count) + torch.rand(count)) / count
    logit_normal = (2.5 + 1.05 * torch.special.ndtri(uniform)).sigmoid()
    # The target is divided by sigma.
    return torch.where(torch.rand(count) < 0.94, logit_normal, uniform**2).clamp(min=1e-3)


def train_transformer(
    model: WanTransformer3DModel, vae: DemoVae, steps: int, checkpoint: Path, device: str
) -> None:
    clips, latents, coverage_maps = load_latent_dataset(vae, checkpoint.parent, device)
    prompts, channel_weights = clips.get_token_ids(), CHANNEL_WEIGHTS.to(device)
    null_prompt = prompts.new_tensor([VOCABULARY.index(ANY_SCENE), VOCABULARY.index(ANY_ACTION)])

    torch.manual_seed(0)
    probe, hidden_states = LinearProbe(model.proj_out.in_features), list[Tensor]()
    hooks = [
        model.blocks[index].register_forward_hook(lambda _, __, x: hidden_states.append(x))
        for index in (len(model.blocks) // 2, -1)
    ]

    def compute_loss(rng: random.Random) -> Tensor:
        length, count = rng.choice(BATCH_SHAPES)
        count *= BATCH_MULTIPLIER[device]
        start = rng.randint(0, CLIP_LATENT_FRAMES - length)
        with torch.device(device):
            indices, sigmas = torch.randint(len(latents), (count,)), _sample_sigmas(count)
            is_dropped = torch.rand(count, 2) < TOKEN_DROPOUT
        tokens = torch.where(is_dropped, null_prompt, prompts[indices])
        span, sigma = slice(start, start + length), sigmas.view(-1, 1, 1, 1, 1)
        clean, coverage = (x[indices, :, span].float() for x in (latents, coverage_maps))
        noise, text = torch.randn_like(clean), embed_tokens(tokens, len(VOCABULARY))
        velocity = model(clean.lerp(noise, sigma), 1000 * sigmas, text).sample
        with torch.autocast(device, enabled=False):
            labels = clips.labels[indices]
            posterior = compute_label_posterior(clean, noise, sigmas, labels, coverage)
        probe_loss = probe(*hidden_states, posterior.probabilities, clips.poses[indices, span])
        hidden_states.clear()
        error = velocity.float() - (noise - clean) - (clean - posterior.mean_latents) / sigma
        flow_loss = (channel_weights * error.square().mean((0, 2, 3, 4))).mean()
        return flow_loss + PROBE_WEIGHT * probe_loss

    with compile_for_training(model, device):
        modules = nn.ModuleList([model, probe.to(device)])
        train_model(modules, compute_loss, steps, 2e-3, checkpoint, get_muon_layers(model))
    for hook in hooks:
        hook.remove()
