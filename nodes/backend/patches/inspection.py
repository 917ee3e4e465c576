"""Finds MODEL patches that hold a video or an audio track of their own."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import comfy.sd
from comfy.model_patcher import ModelPatcher
from torch import Tensor, nn

from ..compat import TIMED_PATCHES, list_patch_containers
from ..sampling.conditioning import WindowConditioning

# From the options, through `patches_replace`, to a tensor in a list on a patch's helper object.
MAX_DEPTH = 8


def find_timed_patches(guider: Any, window: WindowConditioning) -> list[str]:
    """Name each patch that is known to depend on time, or that holds a window's worth of frames.

    CFG functions are not searched, as they keep latents from earlier runs as state.
    """
    known, unknown = [], []
    for owner, value in _walk_values(list_patch_containers(guider), "", MAX_DEPTH, set()):
        if type(value).__name__ in TIMED_PATCHES:
            known.append(TIMED_PATCHES[type(value).__name__])
        elif isinstance(value, Tensor) and _is_video(value, window):
            unknown.append(f"the model patch {owner}, with a video of shape {list(value.shape)}")
    return known + unknown


def _is_video(tensor: Tensor, window: WindowConditioning) -> bool:
    """Whether `tensor` is an IMAGE batch or a video latent that is at least one window long."""
    if tensor.ndim == 4:
        return len(tensor) >= window.frame_count and 3 in (tensor.shape[1], tensor.shape[3])
    is_latent = tensor.ndim == 5 and len(tensor) == 1 and min(tensor.shape[3:]) > 1
    return is_latent and tensor.shape[2] >= window.shape[2]


def _walk_values(value: Any, owner: str, depth: int, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """Yield what `value` refers to, each with the name of the code or key that holds it."""
    is_model = isinstance(value, nn.Module | ModelPatcher | comfy.sd.VAE | comfy.sd.CLIP)
    if not depth or is_model or id(value) in seen or inspect.ismodule(value):
        return
    seen.add(id(value))
    yield owner, value
    children: list[tuple[str, Any]] = []
    if isinstance(value, dict):
        children = [(key if isinstance(key, str) else owner, x) for key, x in value.items()]
    elif isinstance(value, list | tuple):
        children = [(owner, item) for item in value]
    elif isinstance(value, partial):
        children = [(owner, x) for x in (value.func, *value.args, *value.keywords.values())]
    elif inspect.ismethod(value):
        children = [(owner, value.__self__), (owner, value.__func__)]
    elif inspect.isfunction(value):
        captured = [*(value.__defaults__ or ()), *_read_closure(value)]
        children = [(value.__qualname__, item) for item in captured]
    elif not isinstance(value, Tensor | type):
        children = [(type(value).__name__, x) for x in getattr(value, "__dict__", {}).values()]
    for name, child in children:
        yield from _walk_values(child, name, depth - 1, seen)


def _read_closure(function: Any) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        # A variable that was never assigned has an empty cell.
        with suppress(ValueError):
            yield cell.cell_contents
