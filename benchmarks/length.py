"""Compare peak RAM and time per window between a video and one that is ten times as long.

A stub replaces the model, so that only the pack's own work is measured: decoding, the bank and
H.264 encoding. Each length runs in its own process.
"""

import argparse
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import psutil

from temporal_id.core.image_ops import center_crop_and_resize
from temporal_id.core.wan import FPS
from temporal_id.demo.config import WINDOW_FRAMES
from temporal_id.demo.world.references import render_reference_image
from temporal_id.tests.harness import run_node, start_comfyui

from .graphs import SAMPLER_INPUTS, build_bank, load_demo_models
from .identity.runner import build_trial_schedule, create_worker_pool
from .measurement import Row, print_table


def measure_video(window_count: int, height: int, width: int) -> dict[str, str]:
    process, peak_bytes, start_times = psutil.Process(), 0, []

    def poll_memory() -> None:
        nonlocal peak_bytes
        while True:
            peak_bytes = max(peak_bytes, process.memory_info().rss)
            time.sleep(0.01)

    def record_window(step: int, total: int, preview: object, **_: object) -> None:
        if preview:
            start_times.append(time.process_time())

    with tempfile.TemporaryDirectory() as directory:
        comfy = start_comfyui(Path(directory))
        (model, clip, vae, _), image = load_demo_models(), render_reference_image(0)
        resized = center_crop_and_resize(image, height, width)
        denoised = model.model.process_latent_in(vae.encode(resized[None]))
        model.set_model_unet_function_wrapper(lambda _, call: denoised.expand_as(call["input"]))
        bank = build_bank(image)
        empty_latent = run_node(
            "EmptyHunyuanLatentVideo", width=width, height=height, length=WINDOW_FRAMES
        )[0]
        comfy.utils.set_progress_bar_global_hook(record_window)
        threading.Thread(target=poll_memory, daemon=True).start()
        latent = run_node(
            "Sampler",
            model=model,
            positive=run_node("CLIPTextEncode", clip=clip, text="")[0],
            latent_image=empty_latent,
            steps=1,
            vae=vae,
            seconds=build_trial_schedule(window_count).frame_count / FPS,
            bank=bank,
            strength=0.0,
            **SAMPLER_INPUTS,
        )[1]
    durations = [end - start for start, end in pairwise(start_times)]
    third = max(1, len(durations) // 3)
    return {
        "Peak RAM (MB)": f"{peak_bytes / 1e6:.0f}",
        "LATENT (MB)": f"{latent['samples'].nbytes / 1e6:.0f}",
        "CPU s per window, first third": f"{statistics.median(durations[:third]):.2f}",
        "Last third": f"{statistics.median(durations[-third:]):.2f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--windows", type=int, default=4, help="in the shorter video")
    parser.add_argument("--size", type=int, nargs=2, default=[320, 512], help="height and width")
    args = parser.parse_args()

    def generate_rows() -> Iterator[Row]:
        for window_count in (args.windows, 10 * args.windows):
            with create_worker_pool(1) as pool:
                cells = pool.submit(measure_video, window_count, *args.size).result()
            yield str(window_count), cells

    print_table("Windows", generate_rows())


if __name__ == "__main__":
    main()
