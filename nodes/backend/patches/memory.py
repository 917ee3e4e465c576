"""The memory as a patch of a MODEL or a guider: it selects tokens, captures K/V and reads them."""

import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

import comfy.utils
import torch
from torch import Tensor

from ....core.attention.layout import AttentionHooks, AttentionInputs, MergeOutput, TokenLayout
from ....core.memory.bank import MemoryBank
from ....core.memory.cast import CharacterAnchors
from ....core.memory.kv_cache import (
    AnchorKVCache,
    BuildHooks,
    WindowMemory,
    check_schedule_reads,
    check_was_read,
)
from ....core.memory.selection import AnchorSelector, SelectedTokens, rank_anchors
from ....core.memory.settings import MemorySettings
from .. import compat
from ..compat import Cond, Options
from ..models import get_model_spec
from ..models.spec import ModelSpec
from ..sampling.prompts import TEXT_KEYS
from .attention import BYPASS_MESSAGE, add_attention_hooks

KEY = "temporal_id_memory"
# For estimating VRAM before the model is loaded: no supported model has wider heads.
MAX_HEAD_DIM = 128
# The memory's output, and the inputs that a quantizing kernel would otherwise free early.
QUERY_BUFFER_COUNT = 4
# The conditioning keys that the capture pass keeps. The others have the window's shape.
CAPTURE_KEYS = TEXT_KEYS | {"guidance", "frame_rate", "clip_vision_output"}


def check_has_no_memory(model_options: Options) -> None:
    if compat.get_sample_wrapper(model_options, KEY):
        raise ValueError(
            "model has already been through Apply Memory, and is being given a bank again. "
            "Remove that Apply Memory node, or disconnect this bank."
        )


def apply_memory(
    model: Any, vae: Any, bank: MemoryBank, strength: float, settings: MemorySettings
) -> Any:
    """Return a clone of `model` that reads `bank` under any sampler."""
    settings = settings.resolve(get_model_spec(model, vae).memory_defaults)
    patched = model.clone()
    if strength == 0:
        return patched
    check_has_no_memory(patched.model_options)

    def sample(executor: Any, *args: Any, **kwargs: Any) -> Any:
        # Built for each run, as later nodes may have changed the weights or the prompt.
        guider, sigmas = executor.class_obj, args[3]
        spec = get_model_spec(guider.model_patcher, vae)
        positive = compat.get_positive(compat.get_conds(guider))
        patch = MemoryPatch(spec, build_selector(spec, vae), strength, settings, positive)
        # One part of a split schedule may lie outside the range that reads; a whole one may not.
        is_whole_schedule = sigmas[0] > 0.99 and sigmas[-1] < 0.01
        if is_whole_schedule:
            check_schedule_reads(settings, [sigmas.tolist()])
        result = patch.sample([CharacterAnchors("", rank_anchors(bank))], executor, *args, **kwargs)
        if is_whole_schedule:
            check_was_read([patch.kv_cache])
        return result

    compat.add_sample_wrapper(patched.model_options, KEY, sample)
    return patched


def build_selector(spec: ModelSpec, vae: Any) -> AnchorSelector:
    return AnchorSelector(
        lambda image: spec.model.latent_format.process_in(vae.encode(image).float()),
        vae.spacial_compression_encode(),
        spec.patch_size,
    )


class MemoryPatch:
    """One model's memory. It captures anchors under the conditioning `positive`."""

    def __init__(
        self,
        spec: ModelSpec,
        selector: AnchorSelector,
        strength: float,
        settings: MemorySettings,
        positive: Cond,
    ) -> None:
        self._spec, self._selector, self._positive = spec, selector, positive
        self.kv_cache = AnchorKVCache(settings, strength, len(spec.block_slots))

    def install(self, guider: Any, characters: Sequence[CharacterAnchors]) -> None:
        """Make a copied guider read the anchors of `characters`."""
        compat.add_sample_wrapper(guider.model_options, KEY, partial(self.sample, characters))

    def sample(
        self, characters: Sequence[CharacterAnchors], executor: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """A sample wrapper. The VAE encodes the anchors here, before the model is loaded."""
        spec, kv_cache, guider = self._spec, self.kv_cache, executor.class_obj
        shapes = kwargs["latent_shapes"]
        positive = compat.get_positive(compat.get_conds(guider))
        reference_count, _ = spec.count_extra_frames(positive, shapes[0])
        token_share = kv_cache.settings.token_share
        selected = self._selector.select_tokens(characters, shapes[0], token_share)
        router = self._selector.get_router(characters, shapes[0])
        # Each GPU has its own thread and copy of the model. The first to arrive captures.
        memories: dict[torch.device, WindowMemory] = {}
        lock, first_call = threading.Lock(), _FirstCallCheck(kv_cache.blocks)

        def add_memory(
            model: Any, x: Tensor, sigma: Tensor, inputs: Cond, options: Options
        ) -> Options | None:
            model_spec = type(spec)(model)
            layout = _build_video_layout(model_spec, x, inputs, options, reference_count)
            capture = partial(
                run_capture_pass, model_spec, self._positive, shapes, x.device, options
            )
            schedule = options["sample_sigmas"].tolist()
            frames = _list_context_frames(layout, options, reference_count)
            with lock:
                if x.device not in memories:
                    memories[x.device] = WindowMemory(kv_cache, selected, x.device, router)
                memory = memories[x.device]
                hooks = memory.build_hooks(float(sigma.max()), schedule, layout, capture, frames)
                hooks = first_call.instrument(hooks)
            return add_attention_hooks(options, model_spec, layout, hooks) if hooks else None

        compat.patch_model_calls(guider, KEY, add_memory, first_call.check)
        compat.reserve_memory(guider, KEY, self._estimate_bytes(selected, shapes[0]))
        try:
            with compat.disable_allocation_compiler():
                return executor(*args, **kwargs)
        finally:
            memories.clear()

    def _estimate_bytes(self, selected: SelectedTokens, shape: torch.Size) -> int:
        """Return the VRAM for the K/V of every block that reads, and for one block's read."""
        spec = self._spec
        kv_count = 2 * len(self.kv_cache.blocks) * sum(map(len, selected.values()))
        query_count = shape[0] * shape[2:].numel() // spec.patch_size**2
        token_bytes = spec.head_count * MAX_HEAD_DIM * spec.model.get_dtype_inference().itemsize
        return (kv_count + QUERY_BUFFER_COUNT * query_count) * token_bytes


class _FirstCallCheck:
    """Stops a run at its first model call, if that call bypasses a block that should read.

    In a later call, a missing block may be one that a cache skipped.
    """

    def __init__(self, blocks: range) -> None:
        self._blocks, self._missing_blocks = blocks, set(blocks)
        self._thread_id: int | None = None

    def instrument(self, hooks: AttentionHooks) -> AttentionHooks:
        if self._thread_id is not None:
            return hooks
        self._thread_id = threading.get_ident()

        def record_call(block: int, inputs: AttentionInputs) -> MergeOutput | None:
            self._missing_blocks.discard(block)
            return hooks[block](inputs) if hooks else None

        return {block: partial(record_call, block) for block in self._blocks}

    def check(self) -> None:
        if self._missing_blocks and self._thread_id == threading.get_ident():
            raise RuntimeError(BYPASS_MESSAGE)


def _build_video_layout(
    spec: ModelSpec, x: Tensor, inputs: Cond, options: Options, reference_count: int
) -> TokenLayout:
    """Locate the tokens that read: the video's, without its reference and guide frames."""
    # Context windows hand the model part of the latent, and part of its guides.
    shape = inputs.get("latent_shapes", [x.shape])[0]
    layout = spec.build_layout(shape, inputs, options)
    if (indices := compat.get_context_indices(options)) is not None:
        reference_count = sum(index < reference_count for index in indices)
    _, guide_count = spec.count_extra_frames(inputs, shape)
    return layout._replace(
        start=layout.start + reference_count * layout.frame_tokens,
        times=layout.times[reference_count : len(layout.times) - guide_count],
    )


def _list_context_frames(
    layout: TokenLayout, options: Options, reference_count: int
) -> list[int] | None:
    """Under context windows, return the index in the video of each of `layout`'s frames."""
    if (indices := compat.get_context_indices(options)) is None:
        return None
    frames = [index - reference_count for index in indices if index >= reference_count]
    # ComfyUI's causal_window_fix prepends the preceding frame, which it does not list.
    preceding = [max(indices[0] - reference_count - 1, 0)] * (len(layout.times) - len(frames))
    return (preceding + frames)[: len(layout.times)]


def run_capture_pass(
    spec: ModelSpec,
    positive: Cond,
    shapes: list[torch.Size],
    device: torch.device,
    options: Options,
    latent: Tensor,
    clean_latent: Tensor,
    sigma: float,
    build_hooks: BuildHooks,
) -> None:
    """Run the model on one anchor, under the window's prompt. `shapes` are the window's."""
    model, x = spec.model, latent.to(device)
    cond = {key: positive[key] for key in CAPTURE_KEYS & positive.keys()}
    cond |= spec.build_anchor_conditioning(model.latent_format.process_out(clean_latent))
    if spec.audio and len(shapes) > 1:
        # One audio latent of silence, at the image's noise level.
        audio_shape = [1, *shapes[1][1:]]
        audio_shape[spec.audio.time_axis] = 1
        audio_noise = sigma * torch.randn(audio_shape, generator=torch.Generator().manual_seed(0))
        x, cond["latent_shapes"] = comfy.utils.pack_latents([x, audio_noise.to(device)])
    elif spec.audio:
        cond["latent_shapes"] = [x.shape]
    inputs = compat.encode_conditioning(model, cond, x)

    # These options have no wrappers, so no cache node can skip or store a capture.
    sigmas = torch.tensor([sigma, 0.0], device=device)
    capture_options = {
        "sigmas": sigmas[:1],
        "sample_sigmas": sigmas,
        "rope_options": options.get("rope_options"),
    }
    layout = spec.build_layout(latent.shape, inputs, capture_options)
    capture_options = add_attention_hooks(capture_options, spec, layout, build_hooks(layout))
    with torch.compiler.set_stance("force_eager"):
        model.apply_model(x, sigmas[:1], transformer_options=capture_options, **inputs)
