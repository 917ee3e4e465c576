"""Wan's constants and token layout, which both backends share."""

from collections.abc import Sequence

from .attention.layout import TokenLayout, get_token_grid
from .attention.rope import RotaryEmbedding
from .memory.settings import MemorySettings

FPS = 16
TIME_STRIDE = 4
PATCH = 2
ROPE_BASE = 10_000.0
MIN_FULL_SIZE_BLOCKS = 20


def build_wan_layout(latent_shape: Sequence[int], head_dim: int) -> TokenLayout:
    """Return the layout in which y and x each rotate a third of `head_dim`, and time the rest."""
    rows, columns = get_token_grid(latent_shape, PATCH)
    pair_count = head_dim // 6
    pair_counts = head_dim // 2 - 2 * pair_count, pair_count, pair_count
    rope = RotaryEmbedding.from_base(pair_counts, ROPE_BASE)
    return TokenLayout(range(latent_shape[-3]), rows, range(columns), rope, head_dim)


def get_wan_memory_defaults(block_count: int) -> MemorySettings:
    """Full-size Wan carries identity before its last blocks. The small models need their last."""
    if block_count < MIN_FULL_SIZE_BLOCKS:
        return MemorySettings()
    return MemorySettings(first_block=0.5, last_block=0.85)
