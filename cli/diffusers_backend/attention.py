"""Runs the memory's hooks around a diffusers Wan transformer's self-attention."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...core.attention.layout import AttentionHook, AttentionHooks, AttentionInputs, TokenLayout
from ...core.memory.kv_cache import BuildHooks, WindowMemory
from ...core.wan import TIME_STRIDE, build_wan_layout


class _AttentionHookMode(TorchFunctionMode):
    """Intercepts only the attention kernel. Projections, norms and RoPE remain diffusers'."""

    def __init__(self, hook: AttentionHook) -> None:
        super().__init__()
        self._hook = hook

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is not F.scaled_dot_product_attention:
            return func(*args, **kwargs)
        inputs = dict(zip(("query", "key", "value"), args, strict=False)) | kwargs
        # Under autocast the norms give float32, and a fused kernel takes one dtype.
        query, key, value = (inputs[x].to(inputs["value"].dtype) for x in ("query", "key", "value"))
        merge = self._hook(AttentionInputs(query, key, value))
        output = func(*args, **kwargs)
        return merge(output) if merge else output


@contextmanager
def add_attention_hooks(transformer: Any, hooks: AttentionHooks) -> Iterator[None]:
    def run_processor(
        index: int, processor: Callable[..., Tensor], *args: Any, **kwargs: Any
    ) -> Tensor:
        with _AttentionHookMode(hooks[index]):
            return processor(*args, **kwargs)

    with ExitStack() as stack:
        for index in hooks:
            layer = transformer.blocks[index].attn1
            stack.callback(layer.set_processor, layer.processor)
            layer.set_processor(partial(run_processor, index, layer.processor))
        yield


def build_layout(transformer: Any, latent_shape: Sequence[int]) -> TokenLayout:
    return build_wan_layout(latent_shape, transformer.config.attention_head_dim)


def run_capture_pass(
    transformer: Any,
    text: Tensor,
    image_embedding: Tensor | None,
    latent: Tensor,
    clean_latent: Tensor,
    sigma: float,
    build_hooks: BuildHooks,
) -> None:
    """Run the model without its hooks on one anchor, with the device and dtype of `text`."""
    if transformer.config.in_channels != latent.shape[1]:
        # An image-to-video model gets the anchor as its start frame too.
        mask = torch.ones_like(clean_latent[:, :TIME_STRIDE])
        latent = torch.cat([latent, mask, clean_latent], dim=1)
    timestep = torch.tensor([1000 * sigma], device=text.device)
    with add_attention_hooks(transformer, build_hooks(build_layout(transformer, latent.shape))):
        transformer.forward(latent.to(text), timestep, text, image_embedding)


@contextmanager
def apply_memory(
    transformer: Any, memory: WindowMemory, schedule: Sequence[float], text: Tensor
) -> Iterator[None]:
    """Make every call of `transformer` read `memory`, which is captured with `text`."""
    call_stack = ExitStack()

    def install_hooks(_: nn.Module, _args: Any, kwargs: dict[str, Any]) -> None:
        latents, sigma = kwargs["hidden_states"], float(kwargs["timestep"].max()) / 1000
        image_embedding = kwargs.get("encoder_hidden_states_image")
        capture = partial(run_capture_pass, transformer, text.to(latents), image_embedding)
        layout = build_layout(transformer, latents.shape)
        hooks = memory.build_hooks(sigma, schedule, layout, capture)
        call_stack.enter_context(add_attention_hooks(transformer, hooks))

    with (
        call_stack,
        # Prepended, so that anchors are captured before an adapter's hook activates it.
        transformer.register_forward_pre_hook(install_hooks, prepend=True, with_kwargs=True),
        transformer.register_forward_hook(lambda *_: call_stack.close(), always_call=True),
    ):
        yield
