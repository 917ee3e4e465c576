"""Measure FreeInit on the flow demo model, and on its fine-tune to Stable Diffusion's schedule."""

import argparse
import random
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor
from transformers import Dinov2Model

from temporal_id.core.freeinit.filters import FrequencyFilter
from temporal_id.core.freeinit.loop import sample_in_passes
from temporal_id.core.freeinit.settings import FreeInitSettings
from temporal_id.core.identity.dino import DEFAULT_MODEL
from temporal_id.core.identity.runtime import PIXEL_MEAN, PIXEL_STD, ModelRuntime
from temporal_id.demo.vae import TIME_STRIDE, DemoVae
from temporal_id.demo.weights import load_vae
from temporal_id.demo.world.renderer import render_frames
from temporal_id.tests.harness import start_comfyui

from ..demo_model.classifier import AttributeClassifier, load_classifier
from ..demo_model.dataset import sample_clips
from ..measurement import Row, print_table
from .models import LATENT_FRAMES, DiffusionModel, load_finetuned_model, load_flow_model

DINO_INPUT_SIZE = (98, 154)
SMALL_DRAFT_SIZE = (6, 8)

DEFAULTS = FreeInitSettings()
THREE_FULL = replace(DEFAULTS, coarse_to_fine=False)
SIX_FULL = replace(THREE_FULL, passes=6)
LOW_BAND = replace(DEFAULTS, whole_signal=False)
BASELINE_LABEL, DEFAULTS_LABEL, FULL_LABEL = "1", "3, the defaults", "3 full"
SMALL_DRAFTS_LABEL = "3, low band only, small drafts"

COST_STUDY = {
    BASELINE_LABEL: replace(THREE_FULL, passes=1),
    DEFAULTS_LABEL: DEFAULTS,
    FULL_LABEL: THREE_FULL,
}
STUDIES = {
    "cost": COST_STUDY,
    "tuned": {
        **COST_STUDY,
        "6 full": SIX_FULL,
        "3 full, as published": THREE_FULL.with_published_renoising(),
        "6 full, as published": SIX_FULL.with_published_renoising(),
        "3, low band only": LOW_BAND,
        "3, low band only, linear drafts": replace(LOW_BAND, drafts="linear"),
        SMALL_DRAFTS_LABEL: replace(LOW_BAND, draft_steps=0.8),
    },
    "flow": {
        **COST_STUDY,
        "6 full": SIX_FULL,
        "3, as published": DEFAULTS.with_published_renoising(),
    },
}


class CachingSampler:
    """Samples one batch of prompts and noise. A pass that several settings share runs once."""

    def __init__(
        self, model: DiffusionModel, sampler: Any, token_ids: Tensor, noise: Tensor
    ) -> None:
        # This imports ComfyUI, which must be started first.
        from temporal_id.nodes.backend.patches.freeinit import get_draft_sampler

        self._sampler, self._draft_sampler = sampler, get_draft_sampler(sampler, model.sigmas)
        self._model, self._token_ids, self._noise = model, token_ids, noise
        self._cache: dict[tuple[float, ...], Tensor] = {}

    def sample(self, settings: FreeInitSettings, has_small_drafts: bool) -> tuple[Tensor, float]:
        """Return the latents, and their cost in tokens × steps as a multiple of one pass's."""
        model, noise, size = self._model, self._noise, self._noise.shape[2:]
        costs: list[float] = []

        def run_pass(noise: Tensor, _: Tensor, sigmas: Tensor, __: int, is_draft: bool) -> Tensor:
            if has_small_drafts and len(costs) < settings.passes - 1:
                noise = F.interpolate(noise, (size[0], *SMALL_DRAFT_SIZE), mode="nearest-exact")
            costs.append(noise.numel() * (len(sigmas) - 1))
            key = (*noise[0, 0].flatten().tolist(), *sigmas.tolist())
            if key not in self._cache:
                sampler = self._draft_sampler if is_draft else self._sampler
                self._cache[key] = model.sample(sampler, self._token_ids, noise, sigmas)
            return F.interpolate(self._cache[key], size, mode="trilinear")

        latents = sample_in_passes(
            settings,
            run_pass,
            noise,
            0 * noise,
            model.sigmas,
            0,
            noise_schedule=model.noise_schedule,
        )
        return latents * model.latent_scale, sum(costs) / noise.numel() / (len(model.sigmas) - 1)


@cache
def load_scoring_models() -> tuple[DemoVae, AttributeClassifier, Any]:
    dino = Dinov2Model.from_pretrained(DEFAULT_MODEL, dtype=ModelRuntime().dtype)
    return load_vae(), load_classifier(), dino


def encode_ground_truth(video_count: int, seed: int) -> tuple[Tensor, Tensor]:
    """Return the latents of rendered videos, and their prompts' token ids."""
    vae, _, _ = load_scoring_models()
    clips = sample_clips(video_count, LATENT_FRAMES, random.Random(seed), stride=TIME_STRIDE)
    frames = rearrange(render_frames(*clips.flatten_frames()).frames, "n c y x -> n 1 y x c")
    latents = torch.cat([vae.encode(frame) for frame in frames])
    return rearrange(latents, "(b t) c 1 y x -> b c t y x", b=video_count), clips.get_token_ids()


def score_latents(latents: Tensor) -> dict[str, Tensor]:
    """Return each metric's value for each video, from its keyframes. Some values may be NaN."""
    vae, classifier, dino = load_scoring_models()
    metrics = defaultdict(list)
    for video in latents.split(1):
        frames = torch.cat([vae.decode(latent) for latent in video.split(1, dim=2)])
        images = rearrange(frames, "t y x c -> t c y x")
        images = (F.interpolate(images, DINO_INPUT_SIZE, mode="bicubic") - PIXEL_MEAN) / PIXEL_STD
        features = dino(images.to(dino.dtype)).pooler_output.float()
        prediction = classifier.classify_frames(frames)
        present = prediction.present
        speeds = prediction.poses[:, :2].diff(dim=0).norm(dim=1) / TIME_STRIDE
        centered = rearrange(frames - frames.mean(), "t y x c -> 1 c t y x")
        metrics["DINO"].append(100 * F.cosine_similarity(features[:1], features[1:]).mean())
        metrics["motion"].append(speeds[present[1:] & present[:-1]].mean())
        metrics["presence"].append(present.float().mean())
        metrics["well formed"].append(prediction.well_formed[present].float().mean())
        metrics["brightness"].append(frames.mean())
        metrics["low-band contrast"].append(FrequencyFilter().mix(centered, 0 * centered).std())
        metrics["contrast"].append(frames.std())
        # An empty frame has low contrast, so contrast also rises with presence.
        metrics["contrast with the character"].append(frames[present].std())
    return {name: torch.stack(values) for name, values in metrics.items()}


def format_mean(values: Tensor) -> str:
    """Format the mean and the standard error of the finite `values`."""
    values = values[values.isfinite()]
    return f"{values.mean():.2f} ± {values.std() / len(values) ** 0.5:.2f}"


def format_metrics(metrics: dict[str, Tensor]) -> dict[str, str]:
    cells = {name: f"{values.nanmean():.3f}" for name, values in metrics.items()}
    cells |= {name: format_mean(metrics[name]) for name in ("DINO", "motion")}
    return cells | {"brightness": f"{metrics['brightness'].std():.3f}"}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--work", type=Path, default=Path("checkpoints"), help="as for finetune")
    parser.add_argument("--videos", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    ground_truth, token_ids = encode_ground_truth(args.videos, args.seed)
    model = load_flow_model() if args.study == "flow" else load_finetuned_model(args.work)
    euler = start_comfyui(args.work).samplers.sampler_object("euler")
    noise = torch.randn(ground_truth.shape, generator=torch.manual_seed(args.seed))
    sampler = CachingSampler(model, euler, token_ids, noise)
    dino: dict[str, Tensor] = {}

    def generate_rows() -> Iterator[Row]:
        cells = format_metrics(score_latents(ground_truth))
        yield "ground truth", {"cost": "", **cells, "DINO gain": ""}
        for label, settings in STUDIES[args.study].items():
            latents, cost = sampler.sample(settings, label == SMALL_DRAFTS_LABEL)
            metrics = score_latents(latents)
            dino[label] = metrics["DINO"]
            gain = ""
            if label != BASELINE_LABEL:
                gain = format_mean(dino[label] - dino[BASELINE_LABEL])
            yield label, {"cost": f"{cost:.2f}", **format_metrics(metrics), "DINO gain": gain}

    print_table("Passes", generate_rows())
    gains = torch.stack([dino[DEFAULTS_LABEL], dino[FULL_LABEL]]) - dino[BASELINE_LABEL]
    bootstrap = gains[:, torch.randint(args.videos, (2000, args.videos))].mean(2)
    low, high = (bootstrap[0] / bootstrap[1]).quantile(torch.tensor([0.05, 0.95]))
    ratio = gains[0].mean() / gains[1].mean()
    print(f"\nThe defaults minus three full passes: {format_mean(gains[0] - gains[1])}.")
    print(f"The defaults keep {ratio:.0%} of the gain (90% interval {low:.0%} to {high:.0%}).")


if __name__ == "__main__":
    main()
