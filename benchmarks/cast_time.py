"""Measure what a larger cast adds to a Wan step at 832x480 and 81 frames, with random weights.

Every character has a full bank: one reference and two written anchors. The read is timed alone,
through `WindowMemory`, and compared with one block's time. A CPU's times are CPU times.
Every block that reads votes here, so the totals are upper bounds.
"""

import argparse
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from temporal_id.core.attention.layout import AttentionInputs
from temporal_id.core.memory.kv_cache import AnchorKVCache, BuildHooks, WindowMemory
from temporal_id.core.memory.routing import Router
from temporal_id.core.memory.selection import MIN_ANCHORS, AnchorLatent, TokenBudget
from temporal_id.core.wan import build_wan_layout, get_wan_memory_defaults
from temporal_id.demo.config import DEVICE

from .measurement import Row, measure_time, print_table
from .read import SETTINGS, build_block_call, randn
from .shapes import FRAME_TOKENS, HEAD_DIM, LATENT_SHAPE, MODEL_SIZES, WINDOW_TOKENS, ModelSize

CHARACTER_COUNTS = 1, 2, 4
LAYOUT = build_wan_layout(LATENT_SHAPE, HEAD_DIM)


def build_calls(
    size: ModelSize, character_count: int
) -> tuple[Callable[[], object], Callable[[], object]]:
    """Return functions that start a step, and that run one block's read and its merge."""
    selected = {}
    for character in range(character_count):
        budget = TokenBudget(WINDOW_TOKENS, SETTINGS.token_share, MIN_ANCHORS, character_count)
        for index in range(MIN_ANCHORS):
            anchor = AnchorLatent(torch.zeros(1), torch.arange(FRAME_TOKENS), not index, character)
            indices = budget.allocate_tokens(FRAME_TOKENS)
            assert indices is not None
            selected[anchor] = indices
    grid = LATENT_SHAPE[0], LAYOUT.rows, len(LAYOUT.columns)
    router = Router([None] * character_count, grid) if character_count > 1 else None
    memory = WindowMemory(AnchorKVCache(SETTINGS, 1, 1), selected, torch.device(DEVICE), router)
    *inputs, user_output = randn(4, 1, WINDOW_TOKENS, size.head_count, HEAD_DIM).transpose(2, 3)
    sigma, hooks = 0.9, {}

    def run_capture_pass(_: Tensor, __: Tensor, ___: float, build_hooks: BuildHooks) -> None:
        layout = build_wan_layout((1, *LATENT_SHAPE[1:]), HEAD_DIM)
        tensors = randn(3, 1, size.head_count, FRAME_TOKENS, HEAD_DIM)
        build_hooks(layout)[0](AttentionInputs(tensors[0], tensors[1], tensors[2]))

    def start_step() -> None:
        nonlocal sigma
        sigma -= 1e-4
        hooks.update(memory.build_hooks(sigma, [sigma, sigma], LAYOUT, run_capture_pass))

    def run_read() -> object:
        merge = hooks[0](AttentionInputs(inputs[0], inputs[1], inputs[2]))
        assert merge
        return merge(user_output)

    start_step()
    return start_step, run_read


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=15 if DEVICE == "cuda" else 3)
    parser.add_argument("--size", choices=MODEL_SIZES, default="1.3B")
    args = parser.parse_args()
    size = MODEL_SIZES[args.size]
    read_blocks = len(get_wan_memory_defaults(size.block_count).get_block_range(size.block_count))

    def measure_ms(function: Callable[[], object], repeats: int = 1) -> float:
        timing = measure_time(function, repeats)
        return 1e3 * (timing.wall_seconds if DEVICE == "cuda" else timing.cpu_seconds)

    # On a CPU, one call of the block takes a minute, and needs no warm-up.
    block_repeats = args.repeats if DEVICE == "cuda" else 1
    model_ms = size.block_count * measure_ms(build_block_call(size, LATENT_SHAPE[0]), block_repeats)
    anchor_ms = size.block_count * measure_ms(build_block_call(size, 1), args.repeats)
    print(f"{DEVICE}, bf16: {model_ms:.0f} ms per model call, {anchor_ms:.0f} ms per capture")

    def generate_rows() -> Iterator[Row]:
        baselines: dict[str, float] = {}
        for count in CHARACTER_COUNTS:
            start_step, run_read = build_calls(size, count)
            # Each step routes by the votes of the read before it.
            timings = [(measure_ms(run_read), measure_ms(start_step)) for _ in range(args.repeats)]
            read_ms, routing_ms = map(min, zip(*timings, strict=True))
            step_ms = model_ms + read_blocks * read_ms + routing_ms
            capture_ms = count * MIN_ANCHORS * anchor_ms
            totals = {
                "Step": step_ms,
                "With capture, 20 steps": step_ms + capture_ms / 20,
                "4 steps": step_ms + capture_ms / 4,
            }
            baselines = baselines or totals
            cells = {"Read (ms)": f"{read_ms:.1f}", "Routing (ms)": f"{routing_ms:.1f}"}
            yield str(count), cells | {x: f"{totals[x] / baselines[x] - 1:+.1%}" for x in totals}

    print_table("Characters", generate_rows())


if __name__ == "__main__":
    main()
