"""Compare identity error after a cut to another scene with that after a plain window boundary."""

import argparse
import tempfile
from pathlib import Path

import torch

from temporal_id.core.wan import FPS
from temporal_id.demo.config import STEPS, WINDOW_FRAMES
from temporal_id.demo.world.renderer import SCENES
from temporal_id.tests.harness import run_node, start_comfyui

from .demo_model.classifier import load_classifier
from .graphs import generate_with_memory, load_demo_models
from .identity.metrics import (
    Metrics,
    compute_identity_metrics,
    compute_motion_metrics,
    print_results,
)
from .identity.trials import ACTION, Case


def run_trial(case: Case, *, has_cuts: bool) -> Metrics:
    """Generate one window-long shot for each scene, and score all shots but the first."""
    scenes = [case.scene, *(scene for scene in SCENES if scene != case.scene)]
    lines = []
    for index, scene in enumerate(scenes):
        prompt = f"cut to {ACTION} {scene}" if has_cuts else case.prompt
        lines.append(f"{index * WINDOW_FRAMES / FPS}: {prompt}")
    clip = load_demo_models().clip
    prompts = run_node("PromptSchedule", clip=[clip], character=[""], shots=["\n".join(lines)])[0]
    frames = generate_with_memory(case, len(scenes) * WINDOW_FRAMES, STEPS, prompts)
    prediction = load_classifier().classify_frames(frames[WINDOW_FRAMES:])
    errors = compute_identity_metrics(prediction, case.character, case.yaw, slice(None))
    metrics = {name: errors[name] for name in ("error", "colors", "marks")}
    return metrics | compute_motion_metrics(prediction)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--characters", type=int, default=32)
    cases = [Case.from_seed(seed) for seed in range(parser.parse_args().characters)]
    with tempfile.TemporaryDirectory() as directory:
        start_comfyui(Path(directory))
        without_cuts = [run_trial(case, has_cuts=False) for case in cases]
        with_cuts = [run_trial(case, has_cuts=True) for case in cases]
    print_results({"no cuts": without_cuts, "cuts": with_cuts})


if __name__ == "__main__":
    main()
