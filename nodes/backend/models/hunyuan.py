"""HunyuanVideo 1 and 1.5."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ....core.attention.layout import TokenLayout, get_token_grid
from ....core.attention.rope import RotaryEmbedding
from ..compat import BlockSlot, Cond, Options
from ..sampling.conditioning import MaskedLatent, WindowConditioning
from .spec import ModelSpec, build_concat_keys, get_concat_latent


def _build_start_image(window: WindowConditioning) -> MaskedLatent:
    latents = torch.zeros(window.shape)
    if window.first_frame_latent is not None:
        latents[:, :, :1] = window.first_frame_latent
    return MaskedLatent.from_prefix(latents, int(window.first_frame_latent is not None))


class HunyuanSpec(ModelSpec):
    @property
    def block_slots(self) -> list[BlockSlot]:
        kinds = "double_block", "single_block"
        return [(k, i) for k in kinds for i in range(len(getattr(self.transformer, f"{k}s")))]

    def get_attention_layer(self, block_index: int) -> Any:
        kind, index = self.block_slots[block_index]
        return getattr(self.transformer, f"{kind}s")[index]

    def build_layout(self, shape: Sequence[int], inputs: Cond, options: Options) -> TokenLayout:
        params, (rows, columns) = self.transformer.params, get_token_grid(shape, self.patch_size)
        rope = RotaryEmbedding.from_base([width // 2 for width in params.axes_dim], params.theta)
        start = -shape[2] * rows * columns
        return TokenLayout(
            range(shape[2]), rows, range(columns), rope, sum(params.axes_dim), start=start
        )

    def build_anchor_conditioning(self, latent: Tensor) -> Cond:
        return build_concat_keys(MaskedLatent.from_prefix(latent, 1))

    def build_conditioning(self, cond: Cond, window: WindowConditioning) -> Cond:
        if (concat := get_concat_latent(cond)) is not None:
            concat = window.slice_masked(concat, lambda: _build_start_image(window))
            return cond | build_concat_keys(concat)
        if window.uses_start_frame:
            return cond
        if window.prefix_frames is None:
            cond = cond | {"guiding_frame_index": None}
        # Without concat_mask, the noise mask would mark the blank concatenated frames as fixed.
        return cond | {"concat_mask": torch.ones(1, 1, *window.shape[2:])}


class Hunyuan15Spec(HunyuanSpec):
    patch_size = 1
