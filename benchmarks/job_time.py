"""Time whole jobs in ComfyUI, from an empty latent to an MP4 file. `benchmarks.gpu` runs this.

Random weights generate no subject, so the bank starts full and only the first window captures K/V.
On a GPU times are wall times, and on a CPU they are CPU times.
"""

import argparse
import importlib
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any

import torch

from temporal_id.core.memory.bank import DEFAULT_BUDGET, Anchor, Subject
from temporal_id.demo.config import DEVICE
from temporal_id.demo.world.references import render_reference_image
from temporal_id.tests.harness import run_node

from .measurement import Row, print_table
from .random_models import LOADERS, Family, build_prompt, load_encoder


def read_clock() -> float:
    if DEVICE == "cpu":
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


def build_full_bank() -> Subject:
    """Return one reference and written anchors, with subjects that fill the token budget."""
    images = torch.stack([render_reference_image(seed) for seed in range(4)])
    mask = torch.zeros(images.shape[:3])
    mask[:, 8:-8, 24:-24] = 1
    identity = run_node("Encode", encoder=[load_encoder()], images=[images], mask=[mask])[0]
    subject = Subject.from_identity(identity)
    reference, *others = subject.bank.detections
    written = [Anchor(others[index % len(others)], 1.0) for index in range(DEFAULT_BUDGET - 1)]
    return subject._replace(bank=replace(subject.bank, anchors=(Anchor(reference), *written)))


class JobTimer:
    """Runs one model's jobs, and times each of its calls."""

    def __init__(self, family: Family, args: argparse.Namespace, path: Path) -> None:
        self._family, self._args, self._path = family, args, path
        self._subject, self._prompt = build_full_bank(), build_prompt()
        self._call_seconds: list[float] = []

    def generate_rows(self, override: Callable[..., Any] | None) -> Iterator[Row]:
        family, args = self._family, self._args
        model = family.model.clone()
        model.set_model_unet_function_wrapper(self._time_call)
        if override:
            model.set_model_optimized_attention(override)
        windowed_model = run_node(family.context_node, model=model)[0]
        window_seconds = family.window_length / family.fps
        # Loads the weights and selects the kernels. The second window encodes an overlap.
        self._run_long_sampler(model, window_seconds + 0.5, step_count=2)

        jobs = {
            "KSampler, one window": partial(self._run_ksampler, model, window_seconds),
            "Long Video Sampler, one window": partial(
                self._run_long_sampler, model, window_seconds
            ),
            "Context windows": partial(self._run_ksampler, windowed_model, args.seconds),
            "Long Video Sampler": partial(self._run_long_sampler, model, args.seconds),
        }
        for label, run_job in jobs.items():
            self._call_seconds.clear()
            start_time = read_clock()
            video = run_job(args.steps)
            video.save_to(str(self._path))
            seconds, duration = read_clock() - start_time, video.get_duration()
            cells = {
                "Video (s)": f"{duration:.2f}",
                "Model calls": str(len(self._call_seconds)),
                "In the model (s)": f"{sum(self._call_seconds):.2f}",
                "Total (s)": f"{seconds:.2f}",
                "Per delivered second (s)": f"{seconds / duration:.3f}",
            }
            yield label, cells

    def _time_call(self, apply_model: Any, call: dict[str, Any]) -> Any:
        start_time = read_clock()
        output = apply_model(call["input"], call["timestep"], **call["c"])
        self._call_seconds.append(read_clock() - start_time)
        return output

    def _build_inputs(self, model: Any, frame_count: int, step_count: int) -> dict[str, Any]:
        size = {"width": self._args.width, "height": self._args.height, "length": frame_count}
        return {
            "model": model,
            "positive": self._prompt,
            "negative": self._prompt,
            "latent_image": run_node(self._family.latent_node, **size)[0],
            "steps": step_count,
            "cfg": self._args.cfg,
            "sampler_name": "euler",
            "scheduler": "simple",
        }

    def _run_ksampler(self, model: Any, seconds: float, step_count: int) -> Any:
        family = self._family
        inputs = self._build_inputs(model, round(seconds * family.fps), step_count)
        latent = run_node("KSampler", **inputs)[0]
        images, audio = run_node("VAEDecode", vae=family.vae, samples=latent)[0], None
        if family.audio_vae:
            decode_audio = importlib.import_module("comfy_extras.nodes_audio").vae_decode_audio
            audio = decode_audio(family.audio_vae, latent)
        api = importlib.import_module("comfy_api.latest")
        components = api.Types.VideoComponents(images, Fraction(family.fps), audio)
        return api.InputImpl.VideoFromComponents(components)

    def _run_long_sampler(self, model: Any, seconds: float, step_count: int) -> Any:
        family = self._family
        inputs = self._build_inputs(model, family.window_length, step_count)
        inputs |= {"vae": family.vae, "audio_vae": family.audio_vae, "bank": self._subject}
        return run_node("Sampler", **inputs, seconds=seconds, resume=False)[0]


@torch.inference_mode()
def time_jobs(model_name: str, backend: str, args: argparse.Namespace) -> None:
    """Print a table for `backend` as ComfyUI's own attention, and one for it as an override."""
    attention = importlib.import_module("comfy.ldm.modules.attention")
    is_dynamic = importlib.import_module("comfy.memory_management").aimdo_enabled
    device_name = torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU"
    print(f"{device_name}, PyTorch {torch.__version__}, dynamic VRAM: {is_dynamic}")
    family = LOADERS[model_name](is_small=args.small)
    print(f"{args.width}x{args.height}, {family.model.model.get_dtype_inference()}", flush=True)
    directory = importlib.import_module("folder_paths").get_temp_directory()
    timer = JobTimer(family, args, Path(directory, "video.mp4"))
    function = attention.get_attention_function(backend)
    if "flag" in args.selection and function is attention.optimized_attention:
        print_table(f"{model_name}, {backend}", timer.generate_rows(None))
    if "override" in args.selection:
        print_table(f"{model_name}, {backend} override", timer.generate_rows(function))
