"""Finds adapter files in ComfyUI's model directories, and patches a Wan's blocks with one."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import comfy.ldm.wan.model
import comfy.model_patcher
import comfy.ops
import folder_paths
from torch import Tensor, nn

from ....core.adapter.adapter import Adapter, check_strength
from ....core.adapter.conditioning import check_model, compute_identity_tokens, compute_signature
from ....core.identity.encoder import Identity
from .. import compat
from ..compat import Cond, Options, RunBlock, RunPatches

KEY = "temporal_id_adapter"
MODEL_CATEGORY = "temporal_id_adapters"
DEMO = "demo (for the Demo Model)"

folder_paths.add_model_folder_path(
    MODEL_CATEGORY, str(Path(folder_paths.models_dir, "temporal_id", "adapters"))
)


def list_adapter_names() -> list[str]:
    files = folder_paths.get_filename_list(MODEL_CATEGORY)
    return [*(name for name in files if name.lower().endswith(".safetensors")), DEMO]


def get_adapter_path(name: str) -> Path:
    if name == DEMO:
        # Imported here, because the demo package is slow to import.
        from ....demo.weights import ADAPTER_FILE

        return ADAPTER_FILE
    return Path(folder_paths.get_full_path_or_raise(MODEL_CATEGORY, name))


def _check_compatibility(model: Any, adapter: Adapter) -> None:
    base = model.model
    name = f"model, a {type(base.model_config).__name__},"
    if not isinstance(base.diffusion_model, comfy.ldm.wan.model.WanModel):
        raise ValueError(
            f"The adapter was trained for {adapter.config.base_model}, and {name} is not a Wan. "
            "Use a Wan, or remove Apply Adapter."
        )
    signature = compute_signature(block.modulation for block in base.diffusion_model.blocks)
    check_model(adapter, name, signature)
    if compat.get_sample_wrapper(model.model_options, KEY):
        raise ValueError("model has already been through Apply Adapter. Remove one of the two.")


def _use_cast_layers(module: nn.Module) -> None:
    """Replace each linear layer with ComfyUI's, which casts its weights to the input's device.

    The weights may be offloaded, as under --novram, or be on another GPU than the block's.
    """
    for name, child in module.named_children():
        if isinstance(child, nn.Linear):
            layer = comfy.ops.manual_cast.Linear(
                child.in_features, child.out_features, device="meta"
            )
            layer.weight, layer.bias = child.weight, child.bias
            setattr(module, name, layer)
        else:
            _use_cast_layers(child)


def apply_adapter(model: Any, adapter: Adapter, identity: Identity, strength: float) -> Any:
    """Return a clone of `model` that attends to `identity`. This modifies `adapter`."""
    check_strength(strength)
    _check_compatibility(model, adapter)
    tokens, patched = compute_identity_tokens(adapter, identity), model.clone()
    if strength == 0:
        return patched
    # Only the blocks are needed from here on. ComfyUI loads and unloads them with the model.
    del adapter.encoder
    adapter.to(model.model.manual_cast_dtype or model.model.get_dtype())
    _use_cast_layers(adapter.blocks)
    patcher = comfy.model_patcher.ModelPatcher(adapter, model.load_device, model.offload_device)
    patched.set_additional_models(KEY, [patcher])

    def wrap_sampling(executor: Any, *args: Any, **kwargs: Any) -> Any:
        was_used = False

        def run_with_adapter(
            hook: Callable[[Tensor], Tensor],
            run_patches: RunPatches,
            run_block: RunBlock,
            inputs: Options,
        ) -> Options:
            nonlocal was_used
            was_used = True
            outputs = run_patches(inputs, run_block)
            return outputs | {"img": hook(outputs["img"])}

        def add_adapter(
            _model: Any, x: Tensor, _sigma: Tensor, _inputs: Cond, options: Options
        ) -> Options:
            hooks = adapter.build_block_hooks(tokens.to(x.device), strength)
            wrappers = {
                ("double_block", index): partial(run_with_adapter, hook)
                for index, hook in enumerate(hooks)
            }
            return compat.wrap_blocks(options, wrappers)

        compat.patch_model_calls(executor.class_obj, KEY, add_adapter)
        result, sigmas = executor(*args, **kwargs), args[3]
        if len(sigmas) > 1 and not was_used:
            raise RuntimeError(
                "The adapter was never used: this sampler, or another patch, bypasses the model's "
                "blocks. Remove that, or Apply Adapter."
            )
        return result

    compat.add_sample_wrapper(patched.model_options, KEY, wrap_sampling)
    return patched
