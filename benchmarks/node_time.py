"""Measure the CPU time of every node and command, on a small input and a large one.

Sampling uses the demo model at 4 steps. A command's time includes its imports and model loading.
"""

import argparse
import asyncio
import importlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torchvision.utils import save_image

from temporal_id import comfy_entrypoint
from temporal_id.core.image_ops import center_crop_and_resize
from temporal_id.core.video.writer import open_video_writer
from temporal_id.core.wan import FPS
from temporal_id.demo.config import WINDOW_FRAMES
from temporal_id.demo.world.animation import HEIGHT, WIDTH
from temporal_id.tests.harness import PATH, run_node, start_comfyui
from temporal_id.tests.server.conftest import Server

from .demo_model.dataset import write_training_videos
from .demo_model.recognizer import train_recognizer
from .graphs import ENCODER_INPUTS, SAMPLER_INPUTS, build_bank, load_demo_models
from .identity.trials import Case

PROJECT_DIRECTORY = Path(__file__).resolve().parents[1]
ENTRY_POINT = "from temporal_id.cli.main import main; main()"
ADAPTER_NAME = "demo (for the Demo Model)"
STEPS = 4
CASE = Case.from_seed(1)

timed_node_ids: set[str] = set()


def print_row(name: str, label: str, seconds: float) -> None:
    print(f"| {name} | {label} | {seconds:.2f} |", flush=True)


def time_node(node_id: str, label: str, /, **inputs: Any) -> Any:
    """Run a node, print its table row, and return its outputs."""
    start_time = time.process_time()
    outputs = run_node(node_id, **inputs)
    print_row(node_id, label, time.process_time() - start_time)
    timed_node_ids.add(f"TemporalID{node_id}")
    return outputs


def time_command(directory: Path, label: str, *arguments: object) -> None:
    """Run `temporal-id` in `directory`, and print its table row."""
    start = os.times()
    command = [sys.executable, "-c", ENTRY_POINT, *map(str, arguments)]
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=False)
    if result.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{result.stderr}")
    end = os.times()
    seconds = end.children_user + end.children_system - start.children_user - start.children_system
    print_row(f"`{arguments[0]}`", label, seconds)


def resize_frames(frames: Tensor, height: int, width: int) -> Tensor:
    return torch.stack([center_crop_and_resize(frame, height, width) for frame in frames])


def write_video(directory: Path, seconds: int, height: int, width: int) -> Path:
    path = directory / f"{seconds}s.mp4"
    if not path.exists():
        with open_video_writer(path, FPS, height, width) as write_frames:
            for chunk in CASE.render_video(seconds * FPS).split(32):
                write_frames(resize_frames(chunk, height, width))
    return path


def load_video(path: Path) -> Any:
    return importlib.import_module("comfy_api.latest").InputImpl.VideoFromFile(str(path))


def time_bank_nodes(_: Path) -> None:
    model, _, vae, *_ = time_node("DemoModel", "")
    encoder = time_node("LoadEncoder", "DINOv2-small, DETR and SAM 2", **ENCODER_INPUTS)[0]
    image = CASE.render_image(CASE.scene)[None]
    identity = time_node("Encode", "one of 128×80", encoder=[encoder], images=[image])[0]
    images = resize_frames(image, 5000, 8000)
    time_node("Encode", "one of 8000×5000", encoder=[encoder], images=[images])
    images = resize_frames(CASE.render_video(8), 480, 832)
    large_identity = time_node("Encode", "8 of 832×480", encoder=[encoder], images=[images])[0]
    for label, source in {"1 anchor": identity, "8 anchors": large_identity}.items():
        bank = time_node("MemoryBank", label, identity=source)[0]
        time_node("EditBank", f"{label}, merged", bank=bank, other_bank=bank)
        time_node("BankImages", label, bank=bank)
        time_node("SaveBank", label, bank=bank, filename_prefix=label)
        bank_name = f"output/{label}_00001_.safetensors"
        time_node("LoadBank", label, encoder=encoder, bank_name=bank_name)
        time_node("ApplyMemory", label, model=model, vae=vae, bank=bank)
        time_node("ApplyAdapter", label, model=model, identity=source, adapter_name=ADAPTER_NAME)
        time_node("Character", label, bank=bank, name="anna")


def time_tracking_nodes(directory: Path) -> None:
    bank, frames = build_bank(CASE.render_image(CASE.scene)), CASE.render_video(121)
    time_node("WriteMemory", "21 frames of 128×80", bank=bank, images=frames[:21])
    images = resize_frames(frames, 720, 1280)
    time_node("WriteMemory", "121 frames of 1280×720", bank=bank, images=images)
    time_node("Report", "21 frames of 128×80", bank=bank, images=frames[:21])
    video = load_video(write_video(directory, 10, 480, 832))
    time_node("Report", "10 s of 832×480", bank=bank, video=video)
    time_node("Footage", "10 s of 832×480", extend=video)


def time_prompt_nodes(_directory: Path) -> None:
    clip = load_demo_models().clip
    for count in (3, 500):
        shots = "\n".join(f"{5 * index}s: walks, shot {index}" for index in range(count))
        time_node("PromptSchedule", f"{count} shots", clip=[clip], character=[""], shots=[shots])
    prompts = time_node("Shot", "the first", clip=clip, prompt="walks")[0]
    for _ in range(498):
        prompts = run_node("Shot", clip=clip, prompt="walks", prompts=prompts)[0]
    time_node("Shot", "the 500th", clip=clip, prompt="walks", prompts=prompts)


def time_freeinit_nodes(_: Path) -> None:
    model, low_pass = load_demo_models().model, time_node("FrequencyFilter", "")[0]
    time_node("FreeInit", "", model=model, filter=low_pass)
    for shape in ((6, 10, 16), (241, 90, 160)):
        latent = {"samples": torch.randn(1, 16, *shape)}
        label = "latents of " + "×".join(map(str, shape))
        time_node("FrequencyMix", label, low=latent, high=latent, filter=low_pass)
        time_node("SignalToNoise", label, model=model, latent=latent)


def time_sampling_nodes(_: Path) -> None:
    model, clip, vae, _ = load_demo_models()
    prompt = run_node("CLIPTextEncode", clip=clip, text=CASE.prompt)[0]
    size: dict[str, Any] = {"width": WIDTH, "height": HEIGHT, "length": WINDOW_FRAMES}
    job = {
        "latent_image": run_node("EmptyHunyuanLatentVideo", **size)[0],
        "vae": vae,
        "bank": build_bank(CASE.render_image(CASE.scene)),
        "settings": time_node("MemorySettings", "")[0],
    }
    ksampler = {"model": model, "positive": prompt, "steps": STEPS} | SAMPLER_INPUTS
    stage = {
        "noise": run_node("RandomNoise")[0],
        "guider": run_node("BasicGuider", model=model, conditioning=prompt)[0],
        "sampler": run_node("KSamplerSelect", sampler_name="euler")[0],
        "sigmas": run_node("BasicScheduler", model=model, scheduler="simple", steps=STEPS)[0],
    }
    time_node("Stage", "", **stage)
    time_node("SamplerCustom", "1 s of 128×80", **job, **stage, seconds=1, resume=False)
    for seconds in (1, 10):
        label = f"{seconds} s of 128×80"
        latent = time_node("Sampler", label, **job, **ksampler, seconds=seconds, resume=False)[1]
        time_node("Decode", label, samples=latent, vae=vae)
    time_node("Calibrate", "1 clip of 128×80", **job, **ksampler, clips=1)


def time_generation_commands(directory: Path) -> None:
    reference_path = directory / "reference.png"
    save_image(CASE.render_image(CASE.scene).permute(2, 0, 1), reference_path)
    reference = "--reference", reference_path
    generation = "demo", *reference, "--prompt", CASE.prompt, "--steps", STEPS
    time_command(directory, "", "--help")
    time_command(directory, "1 s", "demo", "--seconds", 1)
    for seconds in (1, 10):
        time_command(directory, f"{seconds} s", "generate", *generation, "--seconds", seconds)
    time_command(directory, "1 video of 3 s", "benchmark", *generation, "--videos=1", "--seconds=3")
    for seconds, height, width in ((1, HEIGHT, WIDTH), (10, 480, 832)):
        path = write_video(directory, seconds, height, width)
        time_command(directory, f"{seconds} s of {width}×{height}", "report", path, *reference)


def time_train_command(directory: Path) -> None:
    write_training_videos(directory / "videos", 3, 15)
    with torch.inference_mode(False):
        train_recognizer(2, directory / "recognizer.onnx")
    options = "--recogniser recognizer.onnx --window 5 --width 32 --priming 2 --steps 4 --batch 4"
    arguments = "train", "demo", "videos", "-oadapter.safetensors", *options.split()
    time_command(directory, "4 steps on 3 videos", *arguments)


def time_queue_command(directory: Path) -> None:
    """The server's own time is not counted."""
    (directory / "custom_nodes").mkdir()
    (directory / "custom_nodes" / "pack").symlink_to(PROJECT_DIRECTORY)
    server = Server(PATH, directory, directory).start()
    try:
        for count in (1, 1000):
            rows = (f"0s: walks,{seed}" for seed in range(count))
            (directory / "jobs.csv").write_text("\n".join(["prompt,seed", *rows]), encoding="utf-8")
            arguments = PROJECT_DIRECTORY / "workflows/demo.json", "jobs.csv", "--check"
            label = f"`--check`, rows: {count}"
            time_command(directory, label, "queue", *arguments, "--server", server.url)
    finally:
        server.kill()


GROUPS = {
    "banks": time_bank_nodes,
    "tracking": time_tracking_nodes,
    "prompts": time_prompt_nodes,
    "freeinit": time_freeinit_nodes,
    "sampling": time_sampling_nodes,
    "generation-commands": time_generation_commands,
    "train-command": time_train_command,
    "queue-command": time_queue_command,
}


@torch.inference_mode()
def main(directory: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=list(GROUPS))
    group_names = parser.parse_args().only
    start_comfyui(directory).utils.set_progress_bar_enabled(False)
    importlib.import_module("folder_paths").set_output_directory(str(directory))
    # The first call registers the nodes, which must not be timed.
    run_node("FrequencyFilter")
    print("| Node or command | Input | CPU seconds |\n|---|---|---|")
    for name in group_names:
        GROUPS[name](directory)
    node_classes = asyncio.run(comfy_entrypoint().get_node_list())
    untimed_ids = {cls.GET_SCHEMA().node_id for cls in node_classes} - timed_node_ids
    if untimed_ids and set(group_names) == GROUPS.keys():
        sys.exit(f"These nodes were not timed: {', '.join(sorted(untimed_ids))}.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
