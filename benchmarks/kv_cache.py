"""Measure the K/V cache on Wan 14B, for a bank of 32 anchors whose subject fills the frame."""

import torch
from torch import Tensor

from temporal_id.core.attention.layout import AttentionInputs
from temporal_id.core.memory.kv_cache import AnchorKVCache, BuildHooks
from temporal_id.core.memory.selection import MIN_ANCHORS, AnchorLatent, TokenBudget
from temporal_id.core.wan import build_wan_layout, get_wan_memory_defaults

from .shapes import FRAME_TOKENS, HEAD_DIM, LATENT_SHAPE, MODEL_SIZES, WINDOW_TOKENS

ANCHOR_COUNT, EXPERT_COUNT = 32, 2


def main() -> None:
    size = MODEL_SIZES["14B"]
    settings = get_wan_memory_defaults(size.block_count)
    keys = torch.zeros(1, size.head_count, FRAME_TOKENS, HEAD_DIM, dtype=torch.bfloat16)
    layout = build_wan_layout((1, *LATENT_SHAPE[1:]), HEAD_DIM)
    inputs = AttentionInputs(keys, keys, keys)

    def run_capture_pass(
        latent: Tensor, clean: Tensor, sigma: float, build_hooks: BuildHooks
    ) -> None:
        for record_kv in build_hooks(layout).values():
            record_kv(inputs)

    budget = TokenBudget(WINDOW_TOKENS, settings.token_share, ANCHOR_COUNT)
    indices = budget.allocate_tokens(FRAME_TOKENS)
    assert indices is not None
    kv_cache, peak_bytes = AnchorKVCache(settings, 1, size.block_count), 0
    all_tokens = torch.arange(FRAME_TOKENS)
    anchors = [AnchorLatent(torch.zeros(1), all_tokens) for _ in range(ANCHOR_COUNT)]
    # Each window selects other anchors.
    for start in range(0, ANCHOR_COUNT - MIN_ANCHORS + 1, MIN_ANCHORS):
        selected = dict.fromkeys(anchors[start : start + MIN_ANCHORS], indices)
        gathered = kv_cache.gather_kv(selected, 0.5, run_capture_pass)
        peak_bytes = max(peak_bytes, kv_cache.nbytes)
    window_bytes = sum(kv.nbytes for kv in gathered.values())
    print(f"RAM for both experts: {EXPERT_COUNT * peak_bytes / 1e9:.2f} GB")
    print(f"GPU memory for one window's K/V, for one expert: {window_bytes / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
