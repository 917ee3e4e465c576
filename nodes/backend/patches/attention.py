"""Runs hooks around the self-attention of some blocks, and leaves the user's kernel in place."""

from contextlib import suppress
from functools import partial
from typing import Any

from einops import rearrange
from torch import Tensor, nn

from ....core.attention.layout import AttentionHook, AttentionHooks, AttentionInputs, TokenLayout
from .. import compat
from ..compat import Options, RunBlock, RunPatches
from ..models.spec import ModelSpec

BYPASS_MESSAGE = (
    "The memory is not being read: another patch replaces the model's blocks or their "
    "self-attention. Remove it."
)


def add_attention_hooks(
    options: Options, spec: ModelSpec, layout: TokenLayout, hooks: AttentionHooks
) -> Options:
    """Return a copy of `options` under which each of those blocks calls its hook."""
    slots = spec.block_slots
    wrappers = {
        slots[index]: partial(_run_hooked_block, spec, index, layout, hook)
        for index, hook in hooks.items()
    }
    return compat.wrap_blocks(options, wrappers)


def _run_hooked_block(
    spec: ModelSpec,
    block_index: int,
    layout: TokenLayout,
    hook: AttentionHook,
    run_patches: RunPatches,
    run_block: RunBlock,
    inputs: Options,
) -> Options:
    layer = spec.get_attention_layer(block_index)
    # Nothing labels self-attention, but a block's first calls compute it, until every head is done.
    head_count = spec.head_count if spec.has_self_attention(inputs["transformer_options"]) else 0
    next_head = 0

    def call_hook(query: Tensor, key: Tensor, value: Tensor) -> Any:
        nonlocal next_head
        # If a patch computes self-attention itself, the block's first call is cross-attention.
        if key.shape[2] < max(query.shape[2], layout.frame_tokens * len(layout.times)):
            raise RuntimeError(BYPASS_MESSAGE)
        first_head, next_head = next_head, next_head + query.shape[1]
        return hook(AttentionInputs(query, key, value, first_head))

    def intercept_call(call: compat.AttentionCall) -> Tensor:
        merge = call_hook(*call.split_heads())
        output = call.run(layer)
        if next_head >= head_count:
            call.stop_intercepting()
        if merge is None:
            return output
        if output.ndim == 4:
            return merge(output)
        output = rearrange(output, "b n (h d) -> b h n d", d=layout.head_dim)
        return rearrange(merge(output), "b h n d -> b n (h d)")

    def run_checked_block(block_inputs: Options) -> Options:
        if attention := block_inputs.get("attention"):
            attention = partial(_run_attention_callable, layer, attention, call_hook)
            outputs = run_block(block_inputs | {"attention": attention})
        else:
            options = compat.intercept_attention(
                block_inputs["transformer_options"], intercept_call
            )
            outputs = run_block(block_inputs | {"transformer_options": options})
        if next_head < head_count:
            raise RuntimeError(BYPASS_MESSAGE)
        return outputs

    # A cache may skip a block, but one that runs must read.
    return run_patches(inputs, run_checked_block if head_count else run_block)


class _InputsFound(Exception):  # noqa: N818
    """Ends an attention layer's forward pass once its queries and keys are known."""


def _run_attention_callable(
    layer: Any,
    attention: Any,
    call_hook: Any,
    x: Tensor,
    rope_freqs: Tensor,
    transformer_options: Options,
) -> Tensor:
    """Run a patch's replacement for MiniMax H3's attention layer, such as sparse attention.

    It never builds whole queries and keys, so the layer projects them again for the hook. The merge
    happens at the input of the layer's output projection, which the replacement calls.
    """
    merge, is_merged = None, False

    def intercept_call(call: compat.AttentionCall) -> Tensor:
        nonlocal merge
        merge = call_hook(*call.split_heads())
        call.stop_intercepting()
        raise _InputsFound

    def merge_input(_: nn.Module, args: tuple[Tensor]) -> tuple[Tensor]:
        nonlocal is_merged
        if is_merged or len(args[0]) != len(x):
            raise RuntimeError(BYPASS_MESSAGE)
        is_merged = True
        if merge is None:
            return args
        output = merge(rearrange(args[0], "n (h d) -> 1 h n d", h=layer.heads))
        return (rearrange(output, "1 h n d -> n (h d)"),)

    with suppress(_InputsFound):
        # The class's own forward, as a patch of the instance may split the heads into groups.
        type(layer).forward(layer, x, rope_freqs, compat.intercept_attention({}, intercept_call))
    with layer.out_proj.register_forward_pre_hook(merge_input):
        output = attention(x, rope_freqs=rope_freqs, transformer_options=transformer_options)
    if not is_merged:
        raise RuntimeError(BYPASS_MESSAGE)
    return output
