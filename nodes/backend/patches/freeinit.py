"""Runs FreeInit's passes around one of ComfyUI's sampling runs, or around several."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import comfy.model_management
import comfy.model_sampling
import comfy.utils
from comfy.k_diffusion.sampling import sample_dpmpp_2m, sample_euler
from torch import Tensor
from tqdm import tqdm

from ....core.freeinit import loop, schedule
from ....core.freeinit.settings import FreeInitSettings
from .. import compat, layouts

KEY = "temporal_id_freeinit"
# As a flow sigma. Some schedules end at the model's smallest sigma instead of 0.
MAX_FINAL_SIGMA = 0.05
PARTIAL_RUN_HINT = (
    "Sample all the steps in one node. For Wan 2.2's two experts, use Long Video Sampler: "
    "connect FreeInit's output to model, and the second expert to low_noise_model."
)


def apply_freeinit(model: Any, settings: FreeInitSettings) -> Any:
    patched = model.clone()
    remove_freeinit(patched.model_options)
    if settings.passes > 1:
        compat.add_sample_wrapper(patched.model_options, KEY, partial(_wrap_sampling, settings))
    return patched


def get_freeinit_settings(model_options: compat.Options) -> FreeInitSettings | None:
    wrapper = compat.get_sample_wrapper(model_options, KEY)
    return wrapper.args[0] if wrapper else None


def remove_freeinit(model_options: compat.Options) -> None:
    """Remove the patch from options that the caller owns."""
    compat.remove_sample_wrapper(model_options, KEY)


def get_noise_schedule(model: Any) -> schedule.NoiseSchedule:
    sampling = model.get_model_object("model_sampling")
    is_flow = isinstance(sampling, comfy.model_sampling.CONST)
    return schedule.NoiseSchedule(
        is_flow, float(sampling.sigma_max), getattr(sampling, "noise_scale", 1)
    )


def get_trained_sigmas(model: Any) -> Tensor:
    """Return the model's training schedule, in ascending order."""
    return model.get_model_object("model_sampling").sigmas.float().cpu()


def compute_pass_sigmas(settings: FreeInitSettings, model: Any, sigmas: Tensor) -> list[Tensor]:
    """Return the sigmas of each pass that `sample_in_passes` runs."""
    return schedule.compute_pass_sigmas(settings, sigmas, get_noise_schedule(model))


def get_draft_sampler(sampler: Any, sigmas: Tensor) -> Any:
    """Replace Euler with DPM++ 2M, which has less error on a draft's long steps at equal cost."""
    is_euler = getattr(sampler, "sampler_function", None) is sample_euler
    # DPM++ 2M would divide by 0 at a repeated sigma.
    if not is_euler or sampler.extra_options or (sigmas.diff() >= 0).any():
        return sampler
    sampler = copy.copy(sampler)
    sampler.sampler_function = sample_dpmpp_2m
    return sampler


def sample_in_passes(
    settings: FreeInitSettings,
    model: Any,
    run_pass: Callable[[Any, Any, Tensor, int, bool], Any],
    noise: Any,
    latent: Any,
    sigmas: Tensor,
    seed: int,
    mask: Any = None,
) -> Any:
    """Call `run_pass(noise, latent, sigmas, seed, is_draft)` with `guider.sample`'s layouts."""
    shapes = [stream.shape for stream in layouts.split_streams(latent)]

    def pack_streams(samples: Any) -> Tensor:
        return comfy.utils.pack_latents(samples.unbind())[0] if len(shapes) > 1 else samples

    def unpack_streams(packed: Tensor) -> Any:
        return layouts.nest_streams(comfy.utils.unpack_latents(packed, shapes))

    def run_packed(noise: Tensor, sigmas: Tensor, seed: int, is_draft: bool) -> Tensor:
        return pack_streams(run_pass(unpack_streams(noise), latent, sigmas, seed, is_draft))

    if mask is not None:
        masks = list(map(comfy.utils.reshape_mask, layouts.split_streams(mask), shapes))
        masks += [masks[0].new_ones(shape) for shape in shapes[len(masks) :]]
        mask = pack_streams(layouts.nest_streams(masks))
    result = _sample_packed(
        settings,
        model,
        run_packed,
        pack_streams(noise),
        pack_streams(latent),
        sigmas,
        seed,
        mask,
        shapes,
    )
    return unpack_streams(result)


def _sample_packed(
    settings: FreeInitSettings,
    model: Any,
    run_pass: Callable[[Tensor, Tensor, int, bool], Tensor],
    noise: Tensor,
    latent: Tensor,
    sigmas: Tensor,
    seed: int,
    mask: Tensor | None,
    shapes: Sequence[Sequence[int]],
) -> Tensor:
    """Run the loop on packed latents in the VAE's latent space."""
    noise_schedule, result = get_noise_schedule(model), latent
    is_batch_time = layouts.has_time_as_batch(settings.batch_axis, model)

    def view_as_video(packed: Tensor) -> Tensor:
        return layouts.view_as_video(layouts.get_first_stream(packed, shapes), is_batch_time)

    def run_in_model_space(
        noise: Tensor, _: Tensor, sigmas: Tensor, seed: int, is_draft: bool
    ) -> Tensor:
        nonlocal result
        comfy.model_management.throw_exception_if_processing_interrupted()
        result = run_pass(noise, sigmas, seed, is_draft)
        return compat.convert_to_model_space(model.model, result, shapes)

    if noise_schedule.to_flow_sigma(final_sigma := float(sigmas[-1])) > MAX_FINAL_SIGMA:
        raise ValueError(
            f"FreeInit needs a clean result, but sigmas end at {final_sigma:.3g}. "
            + PARTIAL_RUN_HINT
        )
    if not view_as_video(noise).any():
        raise ValueError(f"FreeInit needs initial noise, but none is added. {PARTIAL_RUN_HINT}")
    # ComfyUI does not convert an empty latent.
    if latent.any():
        latent = compat.convert_to_model_space(model.model, latent, shapes)
    loop.sample_in_passes(
        settings,
        run_in_model_space,
        noise,
        latent,
        sigmas,
        seed,
        noise_schedule=noise_schedule,
        mask=mask,
        view_as_video=view_as_video,
    )
    return result


def _wrap_sampling(
    settings: FreeInitSettings,
    executor: Any,
    noise: Tensor,
    latent: Tensor,
    sampler: Any,
    sigmas: Tensor,
    mask: Tensor | None,
    callback: Callable[[int, Tensor, Tensor, int], object] | None,
    disable_pbar: bool,
    seed: int | None,
    **comfy_options: Any,
) -> Tensor:
    """An OUTER_SAMPLE wrapper. ComfyUI's own keyword arguments are returned to it unchanged."""
    guider = executor.class_obj
    model, restore_conds = guider.model_patcher, compat.build_conds_restorer(guider)
    step_count = sum(len(schedule) - 1 for schedule in compute_pass_sigmas(settings, model, sigmas))
    end_step = 0

    def run_pass(noise: Tensor, sigmas: Tensor, seed: int, is_draft: bool) -> Tensor:
        nonlocal end_step
        first_step, end_step = end_step, end_step + len(sigmas) - 1

        def report_step(step: int, denoised: Tensor, x: Tensor, _: int) -> None:
            # An adaptive sampler may count more steps than there are sigmas.
            step = min(first_step + step, end_step - 1)
            bar.update(step + 1 - bar.n)
            if callback is not None:
                callback(step, denoised, x, step_count)

        restore_conds()
        solver = get_draft_sampler(sampler, sigmas) if is_draft else sampler
        return executor(
            noise, latent, solver, sigmas, mask, report_step, True, seed, **comfy_options
        )

    shapes = comfy_options["latent_shapes"]
    with tqdm(total=step_count, desc="FreeInit", disable=disable_pbar) as bar:
        return _sample_packed(
            settings, model, run_pass, noise, latent, sigmas, seed or 0, mask, shapes
        )
