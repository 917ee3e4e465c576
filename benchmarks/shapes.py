"""The tensor shapes of full-size Wan models at 832x480 and 81 frames."""

from typing import NamedTuple

from temporal_id.core.wan import PATCH

HEAD_DIM, TEXT_TOKENS = 128, 512
LATENT_SHAPE = 21, 60, 104
FRAME_TOKENS = LATENT_SHAPE[1] * LATENT_SHAPE[2] // PATCH**2
WINDOW_TOKENS = LATENT_SHAPE[0] * FRAME_TOKENS


class ModelSize(NamedTuple):
    block_count: int
    head_count: int
    ffn_dim: int

    @property
    def hidden_size(self) -> int:
        return self.head_count * HEAD_DIM


MODEL_SIZES = {"1.3B": ModelSize(30, 12, 8960), "14B": ModelSize(40, 40, 13824)}
