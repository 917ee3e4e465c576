"""Reproduce the paper's Table I on the demo model: train three adapters, and score each.

Run it again to resume.
"""

import argparse
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import torch
from tqdm import tqdm

from temporal_id.cli.diffusers_backend.adapter import apply_adapter
from temporal_id.cli.main import main as run_command
from temporal_id.core.adapter.file import load_adapter
from temporal_id.demo.vae import TIME_STRIDE
from temporal_id.demo.weights import ADAPTER_FILE

from .demo_model.classifier import Prediction
from .demo_model.dataset import write_training_videos
from .demo_model.recognizer import train_recognizer
from .demo_model.transformer import use_math_attention
from .identity.metrics import (
    Metric,
    Metrics,
    compute_identity_metrics,
    compute_motion_metrics,
    print_results,
)
from .identity.runner import TrialConfig, build_trial_schedule
from .identity.trials import Case, build_subject, generate_case, load_models

VIDEO_COUNT, CLIP_FRAMES, CLIPS_PER_VIDEO = 600, 13, 3
RECOGNIZER_STEPS = 3000
TRAINING_FLAGS = (
    "--width 128 --priming 300 --rate 5e-3 --shift 16 --memory-share 0.3 "
    "--face-weight 0.3 --face-frames 1 --at-once 8 --keep-activations"
)
ADAPTER_FLAGS = {
    "single": "--single-stream",
    "dual": "",
    "dual-without-vcd": "--consistency-weight 0",
}


class Variant(NamedTuple):
    adapter: str | None
    uses_memory: bool


VARIANTS = {
    "single stream": Variant("single", False),
    "dual stream": Variant("dual", False),
    "memory": Variant(None, True),
    "single + memory": Variant("single", True),
    "dual + memory": Variant("dual", True),
    "dual + memory, no Eq. 5": Variant("dual-without-vcd", True),
}


def train_adapter(directory: Path, name: str, steps: int) -> Path:
    output_path = directory / f"{name}.safetensors"
    recognizer_path, video_directory = directory / "recogniser.onnx", directory / "videos"
    if not recognizer_path.exists():
        write_training_videos(video_directory, VIDEO_COUNT, CLIPS_PER_VIDEO * CLIP_FRAMES)
        train_recognizer(RECOGNIZER_STEPS, recognizer_path)
    arguments = [
        *("train", "demo", str(video_directory)),
        f"--recogniser={recognizer_path}",
        f"--cache={directory}/cache",
        f"-o{output_path}",
        *f"{TRAINING_FLAGS} {ADAPTER_FLAGS[name]} --window {CLIP_FRAMES} --steps {steps}".split(),
    ]
    with use_math_attention():
        run_command(arguments)
    return output_path


def compute_flicker(prediction: Prediction) -> Metric:
    """Return the fraction of labels that change between consecutive latents that both show them."""
    labels, is_visible = (
        prediction.labels[::TIME_STRIDE],
        prediction.label_visibility[::TIME_STRIDE],
    )
    return Metric.from_samples((labels[1:] != labels[:-1])[is_visible[1:] & is_visible[:-1]])


@torch.inference_mode()
def run_trial(
    adapter_paths: dict[str, Path], variant: Variant, config: TrialConfig, case: Case
) -> Metrics:
    models, subject = load_models(), build_subject(case)
    start_time = time.process_time()
    with ExitStack() as stack:
        if variant.adapter:
            adapter = load_adapter(adapter_paths[variant.adapter])
            stack.enter_context(apply_adapter(models.generator.experts, adapter, subject.identity))
        frames = generate_case(config, case, subject if variant.uses_memory else None)
    seconds = Metric(time.process_time() - start_time, config.schedule.window_count)
    prediction = models.classifier.classify_frames(frames)
    errors = compute_identity_metrics(prediction, case.character, case.yaw)
    metrics = {name: errors[name] for name in ("error", "colors", "marks")}
    metrics["flicker"] = compute_flicker(prediction)
    return metrics | compute_motion_metrics(prediction) | {"CPU seconds per window": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("checkpoints/ablation"))
    parser.add_argument("--steps", type=int, default=2500, help="training steps per adapter")
    parser.add_argument("--characters", type=int, default=32)
    parser.add_argument("--windows", type=int, default=3)
    parser.add_argument("--adapters", nargs="+", choices=ADAPTER_FLAGS, default=list(ADAPTER_FLAGS))
    parser.add_argument(
        "--shipped", action="store_true", help="score the demo's own adapter, and train none"
    )
    args = parser.parse_args()
    paths = {"dual": ADAPTER_FILE}
    if not args.shipped:
        paths = {name: train_adapter(args.work, name, args.steps) for name in args.adapters}

    torch.set_num_threads(1)
    config = TrialConfig(build_trial_schedule(args.windows))
    results: dict[str, list[Metrics]] = {}
    # Characters are the outer loop, so that a change in system load affects all variants equally.
    for seed in tqdm(range(args.characters), "generating"):
        for name, variant in VARIANTS.items():
            if variant.adapter in (None, *paths):
                metrics = run_trial(paths, variant, config, Case.from_seed(seed))
                results.setdefault(name, []).append(metrics)
    print_results(results)


if __name__ == "__main__":
    main()
