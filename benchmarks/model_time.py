"""Compare the model's work for one minute of video with that of ComfyUI's context windows.

Calls are counted in ComfyUI on a small frame. Wan's are weighted by 1.3B's operations at 832x480.
"""

import importlib
import tempfile
from pathlib import Path
from typing import Any

from temporal_id.core.video.compression import TemporalCompression
from temporal_id.core.video.schedule import build_schedule
from temporal_id.core.wan import FPS
from temporal_id.tests.harness import run_node, start_comfyui

from .graphs import SAMPLER_INPUTS
from .measurement import print_table
from .random_models import build_prompt, load_h3
from .shapes import FRAME_TOKENS, LATENT_SHAPE, MODEL_SIZES

SECONDS, WINDOW_LENGTH, STEPS = 60, 81, 20


def count_multiplications(latent_frames: int) -> int:
    """Count those of one block's projections, feed-forward layer and self-attention."""
    tokens, size = latent_frames * FRAME_TOKENS, MODEL_SIZES["1.3B"]
    return tokens * size.hidden_size * (6 * size.hidden_size + 2 * size.ffn_dim + 2 * tokens)


def compare_wan() -> None:
    model, clip, vae, *_ = run_node("DemoModel")
    prompt = run_node("CLIPTextEncode", clip=clip, text="")[0]
    call_costs: list[int] = []

    def record_call(_: Any, call: dict[str, Any]) -> Any:
        call_costs.append(count_multiplications(call["input"].shape[2]))
        return 0 * call["input"]

    def measure_work(node_id: str, frame_count: int, inputs: dict[str, Any]) -> float:
        """Return the work per step, as a multiple of one window's."""
        call_costs.clear()
        latent = run_node("EmptyHunyuanLatentVideo", width=16, height=16, length=frame_count)[0]
        inputs = inputs | {"positive": prompt, "negative": prompt, "latent_image": latent}
        run_node(node_id, steps=STEPS, **inputs, **SAMPLER_INPUTS)
        return sum(call_costs) / STEPS / count_multiplications(LATENT_SHAPE[0])

    model.set_model_unet_function_wrapper(record_call)
    windowed_model = run_node("WanContextWindowsManual", model=model)[0]
    frame_count = TemporalCompression().round_up(SECONDS * FPS)
    baseline = measure_work("KSampler", frame_count, {"model": windowed_model})
    rows = [("Context windows", {"Windows of work": f"{baseline:.1f}", "Speedup": ""})]
    for label, overlap in (("Temporal-ID", 0), ("Temporal-ID, overlap 1", 1)):
        inputs = {"model": model, "vae": vae, "seconds": SECONDS, "resume": False}
        work = measure_work("Sampler", WINDOW_LENGTH, inputs | {"overlap": overlap})
        rows.append(
            (label, {"Windows of work": f"{work:.1f}", "Speedup": f"{baseline / work:.2f}"})
        )
    print_table("Wan", rows)


def compare_h3() -> None:
    """Every call is one whole window. The sampler's count is that of its schedule."""
    family, call_shapes = load_h3(is_small=True), []

    def record_call(_: Any, call: dict[str, Any]) -> Any:
        call_shapes.append(call["input"].shape)
        return 0 * call["input"]

    family.model.set_model_unet_function_wrapper(record_call)
    model, prompt = run_node(family.context_node, model=family.model)[0], build_prompt()
    latent = run_node(family.latent_node, width=32, height=32, length=SECONDS * family.fps)[0]
    inputs = {"model": model, "positive": prompt, "negative": prompt, "latent_image": latent}
    run_node("KSampler", steps=STEPS, **inputs, **SAMPLER_INPUTS)
    baseline = len(call_shapes) / STEPS
    rows = [("Context windows", {"Windows of work": f"{baseline:.1f}", "Speedup": ""})]
    minimax = importlib.import_module("temporal_id.nodes.backend.models.minimax")
    compression = minimax.MiniMaxSpec.compression
    for label, overlap in (("Temporal-ID", 0), ("Temporal-ID, overlap 5", 5)):
        work = build_schedule(
            SECONDS, family.fps, family.window_length, overlap, compression=compression
        ).window_count
        rows.append(
            (label, {"Windows of work": f"{work:.1f}", "Speedup": f"{baseline / work:.2f}"})
        )
    print_table("MiniMax H3", rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        start_comfyui(Path(directory))
        compare_wan()
        compare_h3()
