"""Test the paper's claims on a Gaussian video prior, with ComfyUI's samplers."""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from temporal_id.core.freeinit.filters import FrequencyFilter, Kind
from temporal_id.core.freeinit.settings import FreeInitSettings
from temporal_id.core.freeinit.snr import compute_snr
from temporal_id.tests.harness import start_comfyui

from ..measurement import Row, print_table

# AnimateDiff's latent at 256x256.
SHAPE, STEPS = (4, 16, 32, 32), 20
FULL_PASSES = FreeInitSettings(coarse_to_fine=False)
PUBLISHED = FULL_PASSES.with_published_renoising()


def score_videos(videos: Tensor) -> dict[str, str]:
    frames = videos.transpose(1, 2).flatten(2)
    low_band = FrequencyFilter("ideal").mix(videos, torch.zeros_like(videos))
    values = {
        "consistency": F.cosine_similarity(frames[:, :1], frames[:, 1:], dim=2).mean(),
        "motion": frames.diff(dim=1).std(),
        "brightness": videos.mean((2, 3, 4)).std(),
        "low-band contrast": low_band.std(),
        "contrast": videos.std(),
    }
    return {name: f"{value:.3f}" for name, value in values.items()}


def print_report(video_count: int) -> None:
    # These import ComfyUI, which must be started first.
    import comfy.sample

    from temporal_id.nodes.backend.patches import freeinit

    from .gaussian import load_prior, sample_prior

    noise = torch.randn(video_count, *SHAPE, generator=torch.Generator().manual_seed(0))
    ground_truth, model, prompt = sample_prior(noise), load_prior(), [[torch.zeros(1, 1, 1), {}]]

    def sample(
        settings: FreeInitSettings,
        sampler: str = "dpmpp_2m",
        model: Any = model,
        input_latent: Any = 0,
    ) -> dict[str, str]:
        patched, latent = (
            freeinit.apply_freeinit(model, settings),
            torch.zeros_like(noise) + input_latent,
        )
        scheduler = "simple" if model.model.is_flow else "karras"
        arguments = patched, noise, STEPS, 1.0, sampler, scheduler, prompt, prompt, latent
        return score_videos(comfy.sample.sample(*arguments, disable_pbar=True, seed=1))

    def sweep_passes() -> Iterator[Row]:
        yield "the prior", score_videos(ground_truth)
        yield (
            "started as in training",
            sample(replace(FULL_PASSES, passes=1), input_latent=ground_truth.roll(1, 0)),
        )
        yield "1", sample(replace(FULL_PASSES, passes=1))
        for name, settings in {"": FULL_PASSES, ", as published": PUBLISHED}.items():
            for passes in (2, 3, 5, 10):
                yield f"{passes}{name}", sample(replace(settings, passes=passes))
        yield "10, low band only", sample(replace(FULL_PASSES, passes=10, whole_signal=False))
        yield "3, coarse to fine (the defaults)", sample(FreeInitSettings())

    def sweep_filters() -> Iterator[Row]:
        filters = [FrequencyFilter(kind) for kind in get_args(Kind)]
        filters += [FrequencyFilter("gaussian", cutoff, cutoff) for cutoff in (0.125, 0.5)]
        for name, settings in {"": FULL_PASSES, ", as published": PUBLISHED}.items():
            for low_pass in filters:
                label = f"{low_pass.kind} {low_pass.spatial_cutoff}{name}"
                yield label, sample(replace(settings, filter=low_pass, passes=5))

    def sweep_samplers() -> Iterator[Row]:
        cases = [(name, name, model) for name in ("euler", "uni_pc", "euler_ancestral")]
        for label, name, prior in [*cases, ("dpmpp_2m, flow", "dpmpp_2m", load_prior("FLOW"))]:
            for passes in (1, 3):
                yield f"{label}, {passes}", sample(FreeInitSettings(passes=passes), name, prior)

    sigmas, noise_schedule = freeinit.get_trained_sigmas(model), freeinit.get_noise_schedule(model)
    print(compute_snr(ground_truth, sigmas, noise_schedule).format_table())
    print_table("Passes", sweep_passes())
    print_table("Filter, 5 passes", sweep_filters())
    print_table("Sampler, passes", sweep_samplers())


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--videos", type=int, default=16)
    video_count = parser.parse_args().videos
    with TemporaryDirectory() as directory:
        start_comfyui(Path(directory))
        print_report(video_count)


if __name__ == "__main__":
    main()
