"""Applies an adapter to a diffusers Wan transformer."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from ...core.adapter.adapter import Adapter, BlockHooks, check_strength
from ...core.adapter.conditioning import (
    check_model,
    compute_identity_tokens,
    compute_signature,
    compute_signature_similarity,
)
from ...core.identity.encoder import Identity


def compute_transformer_signature(transformer: Any) -> Tensor:
    return compute_signature(block.scale_shift_table for block in transformer.blocks)


@contextmanager
def register_block_hooks(transformer: Any, hooks: BlockHooks) -> Iterator[None]:
    """Pass each block's output through its entry in `hooks`, whenever that list is not empty."""

    def run_hook(index: int, _block: Any, _args: Any, hidden: Tensor) -> Tensor:
        return hooks[index](hidden) if hooks else hidden

    with ExitStack() as stack:
        for index, block in enumerate(transformer.blocks):
            stack.enter_context(block.register_forward_hook(partial(run_hook, index)))
        yield


@contextmanager
def apply_adapter(
    experts: Sequence[Any], adapter: Adapter, identity: Identity, strength: float = 1.0
) -> Iterator[None]:
    """Make the expert that `adapter` was trained for attend to `identity`.

    The capture pass calls `forward` directly, which skips these hooks and so the adapter.
    """
    check_strength(strength)
    signatures = {expert: compute_transformer_signature(expert) for expert in experts}
    transformer = max(experts, key=lambda x: compute_signature_similarity(adapter, signatures[x]))
    check_model(adapter, "this model", signatures[transformer])
    tokens = compute_identity_tokens(adapter, identity)
    active_hooks: BlockHooks = []

    def activate_hooks(_: Any, args: Any, kwargs: dict[str, Any]) -> None:
        latents = args[0] if args else kwargs["hidden_states"]
        adapter.blocks.to(latents.device, latents.dtype)
        active_hooks[:] = adapter.build_block_hooks(tokens.to(latents), strength)

    with (
        register_block_hooks(transformer, active_hooks),
        transformer.register_forward_pre_hook(activate_hooks, with_kwargs=True),
        transformer.register_forward_hook(lambda *_: active_hooks.clear(), always_call=True),
    ):
        yield
