"""ComfyUI graphs that generate the demo model's videos of one held-out character."""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from temporal_id.core.wan import FPS
from temporal_id.demo.config import WINDOW_FRAMES
from temporal_id.demo.world.animation import HEIGHT, WIDTH
from temporal_id.tests.harness import run_node

from .identity.trials import Case

ENCODER_INPUTS: dict[str, Any] = {
    "face_model": "none",
    "semantic_model": "facebook/dinov2-small (download)",
}
SAMPLER_INPUTS: dict[str, Any] = {"cfg": 1.0, "sampler_name": "euler", "scheduler": "simple"}


class DemoModels(NamedTuple):
    model: Any
    clip: Any
    vae: Any
    encoder: Any


@cache
def load_demo_models() -> DemoModels:
    model, clip, vae, *_ = run_node("DemoModel")
    return DemoModels(model, clip, vae, run_node("LoadEncoder", **ENCODER_INPUTS)[0])


def build_bank(image: Tensor) -> Any:
    """Return the MEMORY_BANK of one reference `image` [y, x, rgb]."""
    identity = run_node("Encode", encoder=[load_demo_models().encoder], images=[image[None]])[0]
    return run_node("MemoryBank", identity=identity)[0]


def build_start_latent(vae: Any, image: Tensor, frame_count: int) -> dict[str, Tensor]:
    """Return a LATENT whose first frame is fixed to `image` [y, x, rgb] by its noise mask."""
    size: dict[str, Any] = {
        "height": image.shape[0],
        "width": image.shape[1],
        "length": frame_count,
    }
    samples = run_node("EmptyHunyuanLatentVideo", **size)[0]["samples"].clone()
    mask = torch.ones_like(samples[:, :1])
    samples[:, :, :1], mask[:, :, :1] = vae.encode(image[None]), 0
    return {"samples": samples, "noise_mask": mask}


def run_long_sampler(inputs: dict[str, Any], vae: Any, frame_count: int) -> Tensor:
    video = run_node("Sampler", **inputs, vae=vae, seconds=frame_count / FPS, resume=False)[0]
    return video.get_components().images


def generate_with_memory(case: Case, frame_count: int, steps: int, prompts: Any = None) -> Tensor:
    """The character comes only from the bank: one image, in an independently sampled scene."""
    model, clip, vae, _ = load_demo_models()
    prompt = run_node("CLIPTextEncode", clip=clip, text=case.prompt)[0]
    size: dict[str, Any] = {"width": WIDTH, "height": HEIGHT, "length": WINDOW_FRAMES}
    inputs = {
        "model": model,
        "positive": prompt,
        "negative": prompt,
        "latent_image": run_node("EmptyHunyuanLatentVideo", **size)[0],
        "seed": case.seed,
        "steps": steps,
        "bank": build_bank(case.render_image(case.reference_scene)),
        "prompts": prompts,
    }
    return run_long_sampler(inputs | SAMPLER_INPUTS, vae, frame_count)
