"""The queries' votes: how much each part of a frame resembles each character's anchors.

Attention mass is a poor vote, as it follows the anchors' RoPE positions more than their content. So
the attention outputs are compared, each less the mean output of the frame:

    affinity = (own_frame_output - mean) · (anchor_output - mean)
"""

from collections.abc import Sequence

import torch
from einops import rearrange
from torch import Tensor

from .kernels import compute_attention_with_lse
from .layout import AttentionInputs, TokenLayout
from .rope import Rotation


def compute_affinities(
    character_kvs: Sequence[Tensor],
    layout: TokenLayout,
    rotation: Rotation,
    stride: int,
    inputs: AttentionInputs,
) -> Tensor:
    """Return [character, frame, y, x] for every `stride`th row and column, summed over the heads.

    Each of `character_kvs` is [(key, value), head, token, channel]. A batch is summed too.
    """
    frame_count, start = len(layout.times), layout.start % inputs.key.shape[2]
    video = slice(start, start + frame_count * layout.frame_tokens)
    rotation = rotation.select(inputs.heads)
    rotation = rotation._replace(
        cos=rotation.cos[..., ::stride, :], sin=rotation.sin[..., ::stride, :]
    )
    totals = []
    for sample in zip(inputs.query, inputs.key, inputs.value, strict=True):
        query, key, value = (x[:, video].unflatten(1, (frame_count, -1)) for x in sample)
        grid = query.unflatten(2, (layout.rows, -1))[:, :, ::stride, ::stride]
        by_frame = (x.transpose(0, 1) for x in (grid.flatten(2, 3), key, value))
        content = rearrange(compute_attention_with_lse(*by_frame).output, "f h n d -> h f n d")
        mean = content.mean(2, keepdim=True, dtype=torch.float32)
        content = content - mean
        # Every head has the same weight, whatever the scale of its values.
        content /= content.square().sum(3, keepdim=True).mean(2, keepdim=True) + 1e-12
        rotated = rotation.apply(grid[None]).flatten(2, 4).to(query.dtype)
        affinities = []
        for kv in character_kvs:
            keys, values = kv[:, None, inputs.heads].to(query.dtype)
            output = compute_attention_with_lse(rotated, keys, values).output[0]
            output = output.unflatten(1, (frame_count, -1)) - mean
            affinities.append(output.mul_(content).sum((0, 3)).view(grid.shape[1:4]))
        totals.append(torch.stack(affinities))
    return torch.stack(totals).sum(0)
