"""Measure what the memory read adds to a Wan block at 832x480 and 81 frames, with random weights.

The bank is full: one reference and two written anchors fill the token budget. The read is timed
alone, as a block's time varies by about as much as the read costs. A CPU's times are CPU times.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial

import torch
from diffusers import WanTransformer3DModel
from torch._subclasses import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker

from temporal_id.cli.diffusers_backend.attention import add_attention_hooks
from temporal_id.core.attention.layout import AttentionHook, AttentionInputs
from temporal_id.core.attention.read import KeyGroup, build_query_rotation, compute_memory_attention
from temporal_id.core.memory.selection import MIN_ANCHORS, compute_token_budget
from temporal_id.core.memory.settings import MemorySettings
from temporal_id.core.wan import build_wan_layout, get_wan_memory_defaults
from temporal_id.demo.config import DEVICE

from .measurement import Row, measure_time, print_table
from .shapes import FRAME_TOKENS, HEAD_DIM, LATENT_SHAPE, MODEL_SIZES, TEXT_TOKENS, ModelSize

SETTINGS = MemorySettings()

randn = partial(torch.randn, device=DEVICE, dtype=torch.bfloat16)


def build_read_hook(size: ModelSize, latent_frames: int, top_k: int) -> AttentionHook:
    token_count = compute_token_budget(latent_frames * FRAME_TOKENS, SETTINGS.token_share)
    groups = []
    for anchor_count in (1, MIN_ANCHORS - 1):
        kv = randn(2, size.head_count, anchor_count * (token_count // MIN_ANCHORS), HEAD_DIM)
        groups.append(KeyGroup(kv[0], kv[1], bias=0.0))
    layout = build_wan_layout((latent_frames, *LATENT_SHAPE[1:]), HEAD_DIM)
    rotation = build_query_rotation(layout, SETTINGS.age, SETTINGS.spread)
    rotation = rotation.to(torch.device(DEVICE), torch.float32 if top_k else torch.bfloat16)
    return partial(compute_memory_attention, groups, layout, rotation, top_k)


def build_block_call(
    size: ModelSize, latent_frames: int, hook: AttentionHook | None = None
) -> Callable[[], object]:
    """Return a function that runs one transformer block, with `hook` if it is given."""
    with torch.device(DEVICE):
        model = WanTransformer3DModel(
            num_attention_heads=size.head_count, ffn_dim=size.ffn_dim, num_layers=1
        )
    block, shape = model.blocks[0], torch.Size([1, 16, latent_frames, *LATENT_SHAPE[1:]])
    for weight in block.parameters():
        weight.data = weight.data.to(DEVICE, torch.bfloat16)
    rope = [x.to(DEVICE) for x in model.rope(torch.empty(shape))]
    hidden_states = randn(1, latent_frames * FRAME_TOKENS, size.hidden_size)
    text, modulation = randn(1, TEXT_TOKENS, size.hidden_size), randn(1, 6, size.hidden_size)

    def run_block() -> object:
        with add_attention_hooks(model, {0: hook} if hook else {}):
            return block(hidden_states, text, modulation, rope)

    return run_block


def build_read_call(size: ModelSize, latent_frames: int, top_k: int) -> Callable[[], object]:
    """Return a function that runs only the read and its merge."""
    hook = build_read_hook(size, latent_frames, top_k)
    shape = 4, 1, latent_frames * FRAME_TOKENS, size.head_count, HEAD_DIM
    query, key, value, user_output = randn(shape).transpose(2, 3)

    def run_read() -> object:
        merge = hook(AttentionInputs(query, key, value))
        assert merge
        return merge(user_output)

    return run_read


def measure_peak_bytes(size: ModelSize, latent_frames: int, *, has_memory: bool) -> int:
    """Return the block's peak tensor memory. On a CPU it is traced with fake tensors."""

    def build_call() -> Callable[[], object]:
        hook = build_read_hook(size, latent_frames, SETTINGS.top_k) if has_memory else None
        return build_block_call(size, latent_frames, hook)

    if DEVICE == "cuda":
        run_block = build_call()
        baseline = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        run_block()
        return torch.cuda.max_memory_allocated() - baseline
    with FakeTensorMode(allow_non_fake_inputs=True):
        run_block = build_call()
        with (tracker := MemTracker()):
            run_block()
    return max(usage["Total"] for usage in tracker.get_tracker_snapshot("peak").values())


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=15 if DEVICE == "cuda" else 3)
    parser.add_argument("--size", choices=MODEL_SIZES, default="1.3B")
    parser.add_argument("--latent-frames", type=int, default=LATENT_SHAPE[0], help="per window")
    args = parser.parse_args()
    size, latent_frames = MODEL_SIZES[args.size], args.latent_frames

    def measure_ms(function: Callable[[], object]) -> float:
        timing = measure_time(function, args.repeats)
        return 1e3 * (timing.wall_seconds if DEVICE == "cuda" else timing.cpu_seconds)

    baseline_mb = measure_peak_bytes(size, latent_frames, has_memory=False) / 1e6
    read_mb = measure_peak_bytes(size, latent_frames, has_memory=True) / 1e6
    print(f"Peak memory in a block: {baseline_mb:.0f} MB, and {read_mb:.0f} MB with the read")
    block_ms = measure_ms(build_block_call(size, latent_frames))
    capture_ms = MIN_ANCHORS * measure_ms(build_block_call(size, 1))
    read_blocks = len(get_wan_memory_defaults(size.block_count).get_block_range(size.block_count))
    print(f"{DEVICE}, bf16: {block_ms:.1f} ms per block, {latent_frames * FRAME_TOKENS} tokens")
    print(f"{read_blocks} of {size.block_count} blocks read; capture takes {capture_ms:.1f} ms")

    def generate_rows() -> Iterator[Row]:
        for top_k in (0, 16):
            read_ms = measure_ms(build_read_call(size, latent_frames, top_k))
            mean_ms = read_ms * read_blocks / size.block_count
            cells = {
                "Read (ms)": f"{read_ms:.1f}",
                "Of a block": f"{read_ms / block_ms:.1%}",
                "Of all blocks": f"{mean_ms / block_ms:.1%}",
                "With capture, 20 steps": f"{(mean_ms + capture_ms / 20) / block_ms:.1%}",
                "4 steps": f"{(mean_ms + capture_ms / 4) / block_ms:.1%}",
            }
            yield str(top_k), cells

    print_table("top_k", generate_rows())


if __name__ == "__main__":
    main()
