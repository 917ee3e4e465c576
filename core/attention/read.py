"""The memory read (Eq. 3), beside the user's own attention kernel.

The memory shares one softmax with the window. That merge needs the window's log-sum-exp, which fast
kernels do not return, so it is estimated from the query's own frame:

    lse_window = logsumexp(q · K_own_frame) + log(frame_count)
    output = lerp(user_output, memory_output, sigmoid(lse_memory - lse_window))

The memory's weight is proportional to frame_count too, so that term cancels.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from .kernels import AttentionOutput, compute_attention_with_lse, get_chunk_size
from .layout import AttentionInputs, MergeOutput, TokenLayout
from .rope import Rotation

# A finite floor for a bias of -inf, so that a query that may read no group gives no NaN.
MIN_BIAS = -1e4


class KeyGroup(NamedTuple):
    """Memory `keys` and `values` [head, token, channel] at RoPE time 0, which share a logit bias.

    `bias` is one number, or a tensor with one for each video token. Added to a group's log-sum-exp,
    it needs no attention mask, which the fastest kernels do not take.
    """

    keys: Tensor
    values: Tensor
    bias: float | Tensor


def build_query_rotation(layout: TokenLayout, age: float, spread: float) -> Rotation:
    """Return the queries' RoPE table for the read, [head or 1, frame, 1, column, channel].

    It places every frame `age` latent frames after the memory. It moves each column `spread` of
    the way to 0, as the capture pass moves the keys, which shrinks their horizontal offsets.
    """
    times, columns = layout.get_position_ids()
    time_offsets = (age * layout.step - times).view(-1, 1, 1)
    return layout.rope.build_rotation(time_offsets, -spread * columns, layout.head_dim)


def compute_memory_attention(
    groups: Sequence[KeyGroup],
    layout: TokenLayout,
    rotation: Rotation,
    top_k: int,
    inputs: AttentionInputs,
) -> MergeOutput:
    """Read the memory for the video's queries, and return the merge with the user's output.

    All arguments are already on the queries' device: nothing here copies or synchronizes.
    """
    query, key, heads = inputs.query, inputs.key, inputs.heads
    batch, head_count, token_count, head_dim = query.shape
    start, frame_count = layout.start % key.shape[2], len(layout.times)
    video = slice(start, start + frame_count * layout.frame_tokens)
    uses_top_k = 0 < top_k < sum(group.keys.shape[1] for group in groups)

    # Token-major, as the hosts' outputs are. Other tokens keep the user's output.
    output = torch.empty_permuted(query.shape, (0, 2, 1, 3), dtype=query.dtype, device=query.device)
    output[:, :, : video.start] = output[:, :, video.stop :] = 0
    window_weight = query.new_ones(batch, head_count, token_count, 1)

    chunk_size = get_chunk_size(query.device, batch * head_count * layout.frame_tokens * head_dim)
    for first in range(0, frame_count, chunk_size):
        frames = slice(first, min(first + chunk_size, frame_count))
        video_tokens = slice(frames.start * layout.frame_tokens, frames.stop * layout.frame_tokens)
        tokens = slice(start + video_tokens.start, start + video_tokens.stop)
        frame_lse = _compute_frame_lse(query[:, :, tokens], key[:, :, tokens], layout.frame_tokens)

        grid = query[:, :, tokens].unflatten(2, (-1, layout.rows, len(layout.columns)))
        # Rounding would change which keys are the top k.
        rotated = rotation.select(heads, frames).apply(grid.float() if uses_top_k else grid)
        chunk_groups = [_slice_group(group, heads, video_tokens) for group in groups]
        if uses_top_k:
            memory = _compute_topk_attention(rotated.flatten(2, 4), chunk_groups, top_k)
        else:
            memory = _compute_dense_attention(rotated.flatten(2, 4).to(query.dtype), chunk_groups)
        output[:, :, tokens] = memory.output
        window_weight[:, :, tokens, 0] = (frame_lse - memory.logsumexp).sigmoid()
    return partial(_merge_outputs, output, window_weight)


def _merge_outputs(memory_output: Tensor, window_weight: Tensor, user_output: Tensor) -> Tensor:
    """In place on the memory's output, as a caching patch may return its own tensor again."""
    dtype = user_output.dtype
    return memory_output.to(dtype).lerp_(user_output, window_weight.to(dtype))


def _slice_group(group: KeyGroup, heads: slice, video_tokens: slice) -> KeyGroup:
    bias = group.bias
    if isinstance(bias, Tensor):
        bias = bias[video_tokens].clamp(min=MIN_BIAS)
    return KeyGroup(group.keys[heads], group.values[heads], bias)


def _compute_frame_lse(query: Tensor, key: Tensor, frame_tokens: int) -> Tensor:
    """Return each query's log-sum-exp over its own frame: one call, with frames as the batch."""
    batch = len(query)
    query, key = (rearrange(x, "b h (f n) d -> (b f) h n d", n=frame_tokens) for x in (query, key))
    logsumexp = compute_attention_with_lse(query, key, key).logsumexp
    return rearrange(logsumexp, "(b f) h n -> b h (f n)", b=batch)


def _compute_dense_attention(query: Tensor, groups: Sequence[KeyGroup]) -> AttentionOutput:
    result = None
    for group in groups:
        keys, values = (x.to(query.dtype).repeat(len(query), 1, 1, 1) for x in group[:2])
        output, logsumexp = compute_attention_with_lse(query, keys, values)
        logsumexp = logsumexp + group.bias
        if result is not None:
            weight = (logsumexp - result.logsumexp).sigmoid()[..., None]
            output = result.output.lerp(output, weight.to(output.dtype))
            logsumexp = torch.logaddexp(result.logsumexp, logsumexp)
        result = AttentionOutput(output, logsumexp)
    assert result is not None
    return result


def _compute_topk_attention(
    query: Tensor, groups: Sequence[KeyGroup], top_k: int
) -> AttentionOutput:
    """Eq. 3 in float32. The bias comes first, so that a faded anchor displaces no reference."""
    batch, head_count, query_count, head_dim = query.shape
    keys = [group.keys.float() * head_dim**-0.5 for group in groups]
    values = torch.cat([group.values for group in groups], dim=1).float()
    head_offsets = values.shape[1] * torch.arange(head_count, device=query.device).view(-1, 1, 1)
    outputs, logsumexps = [], []
    chunk_size = get_chunk_size(query.device, batch * head_count * values.shape[1])
    for start in range(0, query_count, chunk_size):
        chunk, parts = slice(start, start + chunk_size), []
        for group_keys, (_, _, bias) in zip(keys, groups, strict=True):
            chunk_bias = bias[chunk, None] if isinstance(bias, Tensor) else bias
            parts.append((query[:, :, chunk] @ group_keys.mT).add_(chunk_bias))
        scores, indices = torch.cat(parts, dim=-1).topk(top_k, sorted=False)
        output = F.embedding_bag(
            (indices + head_offsets).flatten(0, 2),
            values.flatten(0, 1),
            per_sample_weights=scores.softmax(-1).flatten(0, 2),
            mode="sum",
        )
        outputs.append(output.view(batch, head_count, -1, head_dim))
        logsumexps.append(scores.logsumexp(-1))
    return AttentionOutput(torch.cat(outputs, dim=2), torch.cat(logsumexps, dim=2))
