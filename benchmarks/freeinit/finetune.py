"""Fine-tune the demo model to Stable Diffusion's noise schedule, whose terminal SNR is above 0."""

import argparse
import logging
import random
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from temporal_id.demo.weights import load_vae

from ..demo_model.trainer import train_model
from ..demo_model.transformer import CLIP_LATENT_FRAMES, load_latent_dataset, use_math_attention
from .models import (
    FINETUNED_FILE_NAME,
    LATENT_FRAMES,
    LATENT_STD,
    SD_SIGMAS,
    denoise_sd,
    load_transformer,
)

BATCH_SIZE = 14


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("checkpoints"))
    parser.add_argument("--steps", type=int, default=800)
    args = parser.parse_args()
    logging.basicConfig(level=logging.INFO)
    args.work.mkdir(parents=True, exist_ok=True)

    clips, latents, _ = load_latent_dataset(load_vae(), args.work)
    model, token_ids = load_transformer(), clips.get_token_ids()

    def compute_v_loss(rng: random.Random) -> Tensor:
        indices = torch.randint(len(latents), (BATCH_SIZE,))
        start = rng.randint(0, CLIP_LATENT_FRAMES - LATENT_FRAMES)
        clean = latents[indices, :, start : start + LATENT_FRAMES].float() / LATENT_STD
        sigma = SD_SIGMAS[torch.randint(len(SD_SIGMAS), (BATCH_SIZE,))]
        noised = clean + sigma.view(-1, 1, 1, 1, 1) * torch.randn_like(clean)
        errors = (denoise_sd(model, noised, sigma, token_ids[indices]) - clean).square()
        return (errors.flatten(1).mean(1) * (1 + sigma**-2)).mean()

    with use_math_attention():
        train_model(model, compute_v_loss, args.steps, 3e-4, args.work / "finetune.pt")
    save_file(model.state_dict(), args.work / FINETUNED_FILE_NAME)


if __name__ == "__main__":
    main()
