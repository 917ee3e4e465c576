"""Compare the memory with other long-video methods in ComfyUI, on the totem model.

Every method starts from the same first frame, with the same seed, steps and sampler.
`benchmarks.totems` trains the weights.
"""

import argparse
import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from tqdm import tqdm

from temporal_id.core.cpu import HAS_BF16
from temporal_id.core.video.compression import TemporalCompression
from temporal_id.core.wan import FPS, TIME_STRIDE
from temporal_id.demo.config import STEPS, WINDOW_FRAMES
from temporal_id.demo.text import TEXT_DIM
from temporal_id.tests.harness import run_node, start_comfyui

from .demo_model.transformer import export_wan_weights
from .graphs import SAMPLER_INPUTS, build_bank, build_start_latent, run_long_sampler
from .identity.metrics import Metrics, print_results
from .identity.runner import TrialConfig, build_trial_schedule, create_worker_pool
from .totems.model import LATENT_FRAMES, LosslessVae, load_totem_model, to_cells
from .totems.trials import Totem, run_trial, score_cells

# Returns frames for a totem, KSampler's inputs less the latent, a VAE and a frame count.
type Method = Callable[[Totem, dict[str, Any], Any, int], Tensor]


def generate_by_chaining(
    overlap: int, totem: Totem, inputs: dict[str, Any], vae: Any, frame_count: int
) -> Tensor:
    latent = build_start_latent(vae, totem.image, WINDOW_FRAMES)
    inputs = inputs | {"latent_image": latent, "overlap": overlap, "hold_colour": 0.0}
    return run_long_sampler(inputs, vae, frame_count)


def generate_with_memory(
    totem: Totem, inputs: dict[str, Any], vae: Any, frame_count: int
) -> Tensor:
    latent = build_start_latent(vae, totem.image, WINDOW_FRAMES)
    inputs = inputs | {"latent_image": latent, "bank": build_bank(totem.image)}
    return run_long_sampler(inputs, vae, frame_count)


def generate_by_context_windows(
    settings: dict[str, Any], totem: Totem, inputs: dict[str, Any], vae: Any, frame_count: int
) -> Tensor:
    model = run_node(
        "ContextWindowsManual",
        model=inputs["model"],
        context_length=LATENT_FRAMES,
        dim=2,
        **settings,
    )[0]
    latent = build_start_latent(vae, totem.image, TemporalCompression().round_up(frame_count))
    samples = run_node("KSampler", **inputs | {"model": model, "latent_image": latent})[0]
    return vae.decode(samples["samples"])[0, :frame_count]


# These scored best on another small Wan.
CONTEXT_SETTINGS: dict[str, Any] = {
    "context_overlap": 1,
    "context_schedule": "standard_static",
    "freenoise": True,
    "causal_window_fix": False,
    "latent_retain_index_list": "0",
}
METHODS: dict[str, Method] = {
    "last-frame": partial(generate_by_chaining, 1),
    "chaining": partial(generate_by_chaining, 0),
    "context-windows": partial(generate_by_context_windows, CONTEXT_SETTINGS),
    "memory": generate_with_memory,
}


@cache
def load_comfyui_models(weights_path: Path, directory: Path) -> tuple[Any, Any]:
    """Start ComfyUI in this process, and return the totem model and its VAE."""
    directory = Path(tempfile.mkdtemp(dir=directory))
    comfy, path = start_comfyui(directory, bf16_unet=HAS_BF16), directory / "totems.safetensors"
    comfy.utils.set_progress_bar_enabled(False)
    save_file(export_wan_weights(load_totem_model(weights_path).experts[0]), path)
    # The demo's wrapper adapts any VAE that has Wan's strides.
    vae = run_node("DemoModel")[2]
    vae._vae = LosslessVae()
    return comfy.sd.load_diffusion_model(str(path)), vae


@torch.inference_mode()
def run_method(args: argparse.Namespace, directory: Path, method: Method, seed: int) -> Metrics:
    model, vae = load_comfyui_models(args.weights, directory)
    totem, prompt = Totem.from_seed(seed), [[torch.zeros(1, 1, TEXT_DIM), {}]]
    inputs = {"model": model, "positive": prompt, "negative": prompt} | SAMPLER_INPUTS
    frames = method(totem, inputs | {"seed": seed, "steps": args.steps}, vae, args.seconds * FPS)
    return score_cells(to_cells(frames[::TIME_STRIDE]), totem)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", type=Path, default=Path("checkpoints/totems.safetensors"))
    parser.add_argument("--characters", type=int, default=24, help="videos per method")
    parser.add_argument("--seconds", type=int, default=30)
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--workers", type=int, default=2, help="single-threaded processes")
    args = parser.parse_args()
    if not args.weights.is_file():
        parser.error(f"{args.weights} does not exist. Run `python -m benchmarks.totems` first.")

    seeds, config = range(args.characters), TrialConfig(build_trial_schedule(12))
    results = {"ground-truth": [run_trial(args.weights, "ground-truth", config, x) for x in seeds]}
    with tempfile.TemporaryDirectory() as directory, create_worker_pool(args.workers) as pool:
        for name in args.methods:
            run_seed = partial(run_method, args, Path(directory), METHODS[name])
            results[name] = list(tqdm(pool.map(run_seed, seeds), name, len(seeds)))
    print_results(results)


if __name__ == "__main__":
    main()
