"""Measure identity with two characters in one frame, on the two-totem model.

`benchmarks.totems.pairs` trains the weights. That model seldom draws two whole figures, so by
default the background and the collars of a true clip are given. They set the figures' positions
and yaws but none of their colors, which the model inpaints. With `--free`, only the first frame is
given. Except in the trial `tracked`, each bank is one frozen reference, and the world's exact
estimator stands in for the tracker.
"""

import argparse
import json
import random
import tempfile
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from temporal_id.cli.diffusers_backend.backend import DiffusersBackend, Job
from temporal_id.cli.diffusers_backend.models import SamplingConfig, WanModel
from temporal_id.cli.encoders import load_encoder
from temporal_id.core.identity.detection import Appearance, Detection
from temporal_id.core.identity.encoder import Identity
from temporal_id.core.memory.bank import Anchor, Subject
from temporal_id.core.memory.cast import Character, CharacterAnchors
from temporal_id.core.memory.settings import MemorySettings
from temporal_id.core.pipeline import WindowRequest, generate_video
from temporal_id.core.video.latents import Latents
from temporal_id.demo.config import WINDOW_FRAMES
from temporal_id.demo.text import TEXT_DIM
from temporal_id.demo.vae import TIME_STRIDE
from temporal_id.tests.harness import run_node

from .graphs import SAMPLER_INPUTS
from .identity.metrics import Metrics, print_results
from .identity.runner import build_trial_schedule, create_worker_pool
from .peers import CONTEXT_SETTINGS, load_comfyui_models
from .totems.model import LATENT_FRAMES, LosslessVae, to_cells, to_latents
from .totems.pair_metrics import (
    MAX_MATCH_ERROR,
    PairCharacter,
    find_figures,
    match_figures,
    render_mask,
    score_cast,
)
from .totems.pairs import PROMPTS, load_pair_model, render_pairs, sample_pair_poses
from .totems.world import FOREGROUND

TRIALS = {
    "ground-truth": "the world's own frames",
    "one": "one character alone",
    "routed": "a cast of two, with masks from the previous window",
    "no-masks": "a cast of two, routed by the votes alone",
    "shared-bank": "both references in one bank",
    "context-windows": "ComfyUI's context windows with no memory",
    "tracked": "a cast of two, with the product's tracker and growing banks",
}

load_model, load_cached_encoder = cache(load_pair_model), cache(load_encoder)


class Scene(NamedTuple):
    """A true clip's `cells` [frame, rgb, y, x], and a latent `mask` that is 0 where it is given."""

    cells: Tensor
    mask: Tensor


class SceneBackend(DiffusersBackend):
    """Fixes the given part of `scene`, and reads `characters` if there are any.

    Each of `located` that the previous window shows gives its character a mask.
    """

    def __init__(
        self,
        model: WanModel,
        job: Job,
        scene: Scene,
        characters: Sequence[CharacterAnchors] = (),
        located: Sequence[PairCharacter] = (),
    ) -> None:
        super().__init__(model, job)
        self._scene, self._characters, self._located = scene, characters, located
        self._frames = slice(0)

    def denoise(self, request: WindowRequest) -> Latents:
        start = request.window.start // TIME_STRIDE
        self._frames = slice(start, start + LATENT_FRAMES)
        characters = list(self._characters or request.characters)
        if self._located and request.overlap_frames is not None:
            figures = find_figures(to_cells(request.overlap_frames)[-1], self._located)
            for index, figure in match_figures(figures).items():
                if figure.errors[index] <= MAX_MATCH_ERROR:
                    characters[index] = characters[index]._replace(mask=render_mask(figure.pose))
        return super().denoise(request._replace(characters=tuple(characters)))

    def _build_conditioning(self, overlap_frames: Tensor | None) -> tuple[Tensor, Tensor, None]:
        latent, mask, _ = super()._build_conditioning(overlap_frames)
        given = to_latents(self._scene.cells[None, self._frames])
        scene_mask = self._scene.mask[:, :, self._frames]
        return latent.lerp(given, mask * (1 - scene_mask)), mask * scene_mask, None


def build_scene(args: argparse.Namespace, cast: Sequence[PairCharacter], seed: int) -> Scene:
    """Return a clip that begins with the figures apart."""
    rng, colors = random.Random(seed), torch.stack([character.colors for character in cast])
    latent_count = build_trial_schedule(args.windows).frame_count // TIME_STRIDE + 1
    while True:
        poses = sample_pair_poses(latent_count, rng)[: len(cast)]
        cells = render_pairs(colors[None], poses[None])[0]
        if len(find_figures(cells[0], cast)) == len(cast):
            break
    recolored = colors.clone()
    recolored[:, FOREGROUND] += 1
    has_color = (render_pairs(recolored[None], poses[None])[0] - cells).amax(1) > 1e-4
    mask = F.max_pool2d(has_color.float(), 2)[None, None]
    if args.free:
        mask[:, :, 0], mask[:, :, 1:] = 0, 1
    return Scene(cells, mask)


def build_anchor(character: PairCharacter) -> Anchor:
    """Return the reference without embeddings, which only the tracker reads."""
    pixels, empty = (255 * character.image).round().byte(), torch.empty(0)
    detection = Detection(pixels, character.mask, empty, Appearance(empty, empty, empty))
    return Anchor(detection.remove_background())


def generate_with_memory(
    args: argparse.Namespace, trial: str, cast: Sequence[PairCharacter], scene: Scene, seed: int
) -> Tensor:
    height, width = cast[0].mask.shape
    config = SamplingConfig(height, width, WINDOW_FRAMES, args.steps, cfg=1.0)
    settings = MemorySettings(**args.settings)
    job = Job(PROMPTS[len(cast) - 1], config, seed=seed, settings=settings)
    tracked_cast, characters, anchors = [], [], tuple(map(build_anchor, cast))
    if trial == "tracked":
        for index, character in enumerate(cast):
            images, masks = [character.image], [character.mask.float()]
            identity = Identity.from_images(load_cached_encoder(), images, masks)
            tracked_cast.append(Character(str(index), Subject.from_identity(identity)))
    elif trial == "shared-bank":
        characters = [CharacterAnchors("", anchors)]
    else:
        characters = [CharacterAnchors(str(index), (x,)) for index, x in enumerate(anchors)]
    located = cast if trial == "routed" else ()
    backend = SceneBackend(load_model(args.weights), job, scene, characters, located)
    chunks = generate_video(backend, build_trial_schedule(args.windows), tuple(tracked_cast))
    return torch.cat([chunk.frames for chunk in chunks])


def generate_by_context_windows(
    args: argparse.Namespace, directory: Path, scene: Scene, seed: int
) -> Tensor:
    """The first frame is given whole, as nothing else shows the characters."""
    model, vae = load_comfyui_models(args.weights, directory)
    (model,) = run_node(
        "ContextWindowsManual", model=model, context_length=LATENT_FRAMES, dim=2, **CONTEXT_SETTINGS
    )
    frames = LosslessVae().decode(to_latents(scene.cells[None]))
    latent = {"samples": vae.encode(frames), "noise_mask": scene.mask.clone()}
    latent["noise_mask"][:, :, 0] = 0
    prompt = [[torch.ones(1, 1, TEXT_DIM), {}]]
    inputs: dict[str, Any] = {"positive": prompt, "negative": prompt, "latent_image": latent}
    inputs |= {"model": model, "seed": seed, "steps": args.steps}
    (result,) = run_node("KSampler", **inputs | SAMPLER_INPUTS)
    return vae.decode(result["samples"])[0]


@torch.inference_mode()
def run_trial(args: argparse.Namespace, directory: Path, trial: str, seed: int) -> Metrics:
    cast = [PairCharacter.from_seed(2 * seed + index) for index in range(2)]
    cast = [cast[seed % 2]] if trial == "one" else cast
    scene = build_scene(args, cast, seed)
    if trial == "ground-truth":
        cells = scene.cells
    elif trial == "context-windows":
        cells = to_cells(generate_by_context_windows(args, directory, scene, seed)[::TIME_STRIDE])
    else:
        cells = to_cells(generate_with_memory(args, trial, cast, scene, seed)[::TIME_STRIDE])
    # Some trials are given the first frame.
    return score_cast(cells[1:], cast)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", type=Path, default=Path("checkpoints/pairs.safetensors"))
    parser.add_argument("--videos", type=int, default=24, help="videos per trial")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--windows", type=int, default=3, help="windows per video")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--free", action="store_true", help="give only the first frame")
    parser.add_argument("--settings", type=json.loads, default={}, help="MemorySettings, as JSON")
    descriptions = "; ".join(f"{name}: {text}" for name, text in TRIALS.items())
    parser.add_argument("--trials", nargs="+", choices=TRIALS, default=TRIALS, help=descriptions)
    parser.add_argument("--workers", type=int, default=2, help="single-threaded processes")
    args = parser.parse_args()
    if not args.weights.is_file():
        parser.error(f"{args.weights} does not exist. Run `python -m benchmarks.totems.pairs`.")

    seeds, results = range(args.first_seed, args.first_seed + args.videos), {}
    with tempfile.TemporaryDirectory() as directory, create_worker_pool(args.workers) as pool:
        for trial in args.trials:
            results[trial] = list(pool.map(partial(run_trial, args, Path(directory), trial), seeds))
    print_results(results)


if __name__ == "__main__":
    main()
