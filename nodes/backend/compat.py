"""Every use of ComfyUI's private API. Check this file first after a ComfyUI update.

The specs in `models/` also read each architecture's own attributes, such as its list of blocks.
"""

import asyncio
import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import comfy.memory_management
import comfy.model_base
import comfy.model_management
import comfy.model_patcher
import comfy.model_prefetch
import comfy.samplers
import comfy_aimdo.model_vbar
import execution
import torch
from comfy.cli_args import args as launch_flags
from comfy.ldm.modules.attention import wrap_attn
from comfy.patcher_extension import (
    WrappersMP,
    add_wrapper_with_key,
    get_wrappers_with_key,
)
from einops import rearrange
from server import PromptServer
from torch import Tensor

# One entry of a CONDITIONING, with its tensor under "cross_attn".
type Cond = dict[str, Any]
type Options = dict[str, Any]
# A transformer block's key in `patches_replace`, such as ("double_block", 3).
type BlockSlot = tuple[str, int]
# Runs a block on its inputs, and returns its outputs.
type RunBlock = Callable[[Options], Options]
# (inputs, run_block): runs the other nodes' patches of a block, which call `run_block`.
type RunPatches = Callable[[Options, RunBlock], Options]
type BlockWrapper = Callable[[RunPatches, RunBlock, Options], Options]

OVERRIDE_KEY = "optimized_attention_override"
# ComfyUI's model patches that hold a video or a track, by class name, with their node's name.
TIMED_PATCHES = {
    "MiniMaxH3FunControlPatch": "Apply MiniMax H3 Fun ControlNet",
    "MultiTalkCrossAttnPatch": "WanInfiniteTalkToVideo",
    "WanUni3CCnetPatch": "WanUni3CControlnetApply",
}


# Guiders


def get_extra_data(prompt_id: str) -> dict[str, Any]:
    """Return the running job's own `extra_data`, which /queue and /history show."""
    running_jobs, _ = PromptServer.instance.prompt_queue.get_current_queue_volatile()
    return next((job[3] for job in running_jobs if job[1] == prompt_id), {})


def get_conds(guider: Any) -> dict[str, list[Cond]]:
    """Return a guider's conditioning by role, such as "positive"."""
    return guider.original_conds


def get_positive(conds: Mapping[str, list[Cond]]) -> Cond:
    return (conds.get("positive") or next(iter(conds.values())))[0]


def copy_guider(guider: Any, conds: dict[str, list[Cond]] | None = None) -> Any:
    """Return a copy whose options are safe to change, as ComfyUI caches and shares the original."""
    guider = copy.copy(guider)
    guider.model_options = comfy.model_patcher.create_model_options_clone(guider.model_options)
    guider.original_conds = conds or guider.original_conds
    return guider


def replace_guider_model(guider: Any, model: Any) -> Any:
    guider = copy.copy(guider)
    guider.model_patcher, guider.model_options = model, model.model_options
    return guider


def build_conds_restorer(guider: Any) -> Callable[[], None]:
    """In a sample wrapper, return a function that undoes a run's in-place encoding of the conds."""
    raw_conds = guider.conds

    def restore_conds() -> None:
        guider.conds = {role: list(map(dict, conds)) for role, conds in raw_conds.items()}

    return restore_conds


def ignores_negative(guider: Any, sampler: Any) -> bool:
    """Whether the negative is certain never to run. CFG++ samplers and wrappers can enable it."""
    function = getattr(sampler, "sampler_function", None)
    options = guider.model_options
    return (
        type(guider) is comfy.samplers.CFGGuider
        and guider.cfg == 1
        and getattr(function, "__module__", "").startswith("comfy.")
        and "cfg_pp" not in getattr(function, "__name__", "")
        and not options.get("disable_cfg1_optimization")
        and "sampler_calc_cond_batch_function" not in options
        and not guider.model_patcher.wrappers
        and not options["transformer_options"].get("wrappers")
    )


def is_empty_noise(noise: Any) -> bool:
    # By name: ComfyUI loads DisableNoise's file under a module name that cannot be imported.
    return type(noise).__name__ == "Noise_EmptyNoise"


# Wrappers and patches


def add_sample_wrapper(model_options: Options, key: str, wrapper: Callable[..., Any]) -> None:
    """Wrap each sampling run, outside the wrappers of cache nodes whatever the node order."""
    add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, key, wrapper, model_options, True)


def get_sample_wrapper(model_options: Options, key: str) -> Any | None:
    wrappers = get_wrappers_with_key(WrappersMP.OUTER_SAMPLE, key, model_options, True)
    return wrappers[0] if wrappers else None


def remove_sample_wrapper(model_options: Options, key: str) -> None:
    wrappers = model_options.get("transformer_options", {}).get("wrappers", {})
    wrappers.get(WrappersMP.OUTER_SAMPLE, {}).pop(key, None)


def patch_model_calls(
    guider: Any,
    key: str,
    patch: Callable[[Any, Tensor, Tensor, Cond, Options], Options | None],
    on_return: Callable[[], None] = lambda: None,
) -> None:
    """In a sample wrapper, let `patch(model, x, sigma, inputs, options)` return new options.

    `model` is the BaseModel that is called, which differs between GPUs. None changes nothing.
    `on_return` is called after each model call.
    """

    def apply_model(executor: Any, x: Tensor, sigma: Tensor, *rest: Any, **inputs: Any) -> Any:
        concat, text, control, options = rest
        patched = patch(executor.class_obj, x, sigma, inputs | {"c_crossattn": text}, options)
        if patched is not None:
            # The compile node guards on this input, so it cannot reuse a graph without the patch.
            options, inputs[key] = patched, True
        result = executor(x, sigma, concat, text, control, options, **inputs)
        on_return()
        return result

    # During a run, the guider's options are its own copy.
    wrappers = guider.model_options["transformer_options"]["wrappers"]
    wrappers.setdefault(WrappersMP.APPLY_MODEL, {})[key] = [apply_model]


def wrap_blocks(options: Options, wrappers: Mapping[BlockSlot, BlockWrapper]) -> Options:
    """Return options that call `wrapper(run_patches, run_block, inputs)` for those blocks."""
    replacements = options.get("patches_replace", {})
    slots = dict(replacements.get("dit", {}))
    for slot, wrapper in wrappers.items():
        slots[slot] = partial(_call_block_wrapper, wrapper, slots.get(slot))
    return options | {"patches_replace": replacements | {"dit": slots}}


# The compile node drops its guards on the options, so a traced block would keep a stale patch.
@torch.compiler.disable  # type: ignore[untyped-decorator]
def _call_block_wrapper(wrapper: Any, earlier_patch: Any, inputs: Options, extras: Options) -> Any:
    def run_patches(inputs: Options, run_block: RunBlock) -> Options:
        if earlier_patch is None:
            return run_block(inputs)
        return earlier_patch(inputs, extras | {"original_block": run_block})

    return wrapper(run_patches, extras["original_block"], inputs)


def list_patch_containers(guider: Any) -> dict[str, Any]:
    """Return, by name, each container in which a node can leave a patch of the model's forward."""
    return {
        "transformer_options": guider.model_options.get("transformer_options"),
        "model_function_wrapper": guider.model_options.get("model_function_wrapper"),
        "wrappers": guider.model_patcher.wrappers,
        "object_patches": guider.model_patcher.object_patches,
    }


def get_context_indices(options: Options) -> list[int] | None:
    """Under context windows, return the indices of the latent frames in this model call."""
    return options["context_window"].index_list if "context_window" in options else None


def reserve_memory(guider: Any, key: str, byte_count: int) -> None:
    """In a sample wrapper, make ComfyUI leave `byte_count` more VRAM free as it loads the model."""

    def prepare_sampling(executor: Any, model: Any, shape: Any, *args: Any, **kwargs: Any) -> Any:
        # ComfyUI's estimate is proportional to the shape's last axis.
        scale = 1 + byte_count / model.model.memory_required(shape)
        return executor(model, [*shape[:-1], math.ceil(scale * shape[-1])], *args, **kwargs)

    wrappers = guider.model_options["transformer_options"]["wrappers"]
    wrappers.setdefault(WrappersMP.PREPARE_SAMPLING, {})[key] = [prepare_sampling]


@contextmanager
def disable_allocation_compiler() -> Iterator[None]:
    """ComfyUI's compiler replays one forward's allocations, and the memory's vary between steps."""
    was_disabled, launch_flags.disable_comfy_compiler = launch_flags.disable_comfy_compiler, True
    try:
        comfy.model_prefetch.cleanup_malloc_graph()
        yield
    finally:
        launch_flags.disable_comfy_compiler = was_disabled


# Attention


class AttentionCall(NamedTuple):
    """An intercepted call of `optimized_attention`. `args` begin with the query, key and value."""

    backend: Callable[..., Tensor]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # Sends the block's later calls straight to the user's attention, and breaks a reference cycle.
    stop_intercepting: Callable[[], None]

    def split_heads(self) -> list[Tensor]:
        """Return the query, key and value as [batch, head, token, channel]."""
        tensors = self.args[:3]
        if tensors[0].ndim == 4:
            return list(tensors)
        head_count = self.args[3] if len(self.args) > 3 else self.kwargs["heads"]
        return [rearrange(x, "b n (h d) -> b h n d", h=head_count) for x in tensors]

    def run(self, layer: Any) -> Tensor:
        """Run what ComfyUI would have run: an override, the checkpoint's kernel, or the backend.

        ComfyUI hides the checkpoint's choice from an override, so it is read from `layer`.
        """
        attention = wrap_attn(self.backend)
        return attention(*self.args, **self.kwargs, preferred_attention=layer.comfy_attention)


def intercept_attention(options: Options, intercept: Callable[[AttentionCall], Tensor]) -> Options:
    """Return a block's options with its attention calls routed to `intercept`."""
    # Seamless Tiling splits a call before any override sees it, so it moves behind `intercept`.
    deferred = {key: options[key] for key in (OVERRIDE_KEY, "torus") if key in options}
    # The chunked override builds no whole queries and keys. The same patch's other one remains.
    hidden_keys = {*deferred, "chunked_attention_override"}
    user_options = {key: value for key, value in options.items() if key not in hidden_keys}
    is_intercepting = True

    def restore_override(call_options: Options) -> Options:
        call_options.pop(OVERRIDE_KEY)
        call_options.update(deferred)
        return call_options

    def stop_intercepting() -> None:
        nonlocal is_intercepting
        is_intercepting = False
        restore_override(block_options)

    def route_attention(backend: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        del kwargs["_inside_attn_wrapper"]
        kwargs["transformer_options"] = restore_override(dict(kwargs["transformer_options"]))
        if not is_intercepting:
            # The block copied its options before its self-attention.
            return wrap_attn(backend)(*args, **kwargs)
        return intercept(AttentionCall(backend, args, kwargs, stop_intercepting))

    block_options = user_options | {OVERRIDE_KEY: route_attention}
    return block_options


# Models


def encode_conditioning(model: Any, cond: Cond, x: Tensor) -> Cond:
    """Return the inputs that a BaseModel's `apply_model` takes for `cond`."""
    encoded = model.extra_conds(**cond, noise=x, device=x.device)
    return {name: value.process_cond(len(x), area=None).cond for name, value in encoded.items()}


def noises_fixed_frames(model: Any) -> bool:
    """Whether a BaseModel sees masked frames at the step's noise level, and not clean."""
    return type(model).scale_latent_inpaint is comfy.model_base.BaseModel.scale_latent_inpaint


def convert_to_model_space(model: Any, packed: Tensor, shapes: Sequence[Sequence[int]]) -> Tensor:
    # MiniMax H3 scales its audio by the shapes that the sampler last left here.
    model.latent_shapes = shapes
    return model.process_latent_in(packed)


def release_dynamic_buffers() -> None:
    """Release what ComfyUI's executor releases after each node, as the sampler runs many models.

    Under dynamic VRAM, a model that stays marked active keeps its page-locked RAM.
    """
    if comfy.memory_management.aimdo_enabled:
        comfy.model_prefetch.cleanup_prefetch_queues()
        comfy.model_management.reset_cast_buffers()
        for patcher in filter(None, comfy.model_management.loaded_models()):
            if patcher.is_dynamic():
                patcher.model.dynamic_pins[patcher.load_device]["active"] = False
        comfy_aimdo.model_vbar.vbars_reset_watermark_limits()
    comfy.model_management.cleanup_ephemeral_models()


def decode_seeded(vae: Any, latents: Tensor) -> Tensor:
    """Return frames [frame, y, x, rgb], and leave every global generator as it was.

    LTX's decoder draws noise from its device's global generator, and a resumed run must draw the
    same. `torch.manual_seed` would reseed every other device too.
    """
    device = vae.device
    state = torch.Generator(device).manual_seed(0).get_state()
    accelerators = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type):
        if accelerators:
            torch.get_device_module(device).set_rng_state(state, device)
        else:
            torch.set_rng_state(state)
        return vae.decode(latents)[0].float()


# Execution


def get_is_changed(dynprompt: Any, node_id: str) -> object:
    """Return a node's IS_CHANGED results for this run, or False if it has no such method."""
    if "is_changed" in (node := dynprompt.get_node(node_id)):
        return node["is_changed"]
    # Under --cache-none nothing has called the method yet. This thread's event loop is running.
    coroutine = execution.IsChangedCache("", dynprompt, None).get(node_id)
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(asyncio.run, coroutine).result()


def split_concatenation(video: Any) -> tuple[list[Any], dict[str, Any] | None]:
    """Return the parts of a VideoFromList, and the AUDIO that replaces their own."""
    return video.videos, video.complete_audio
