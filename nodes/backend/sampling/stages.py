"""Stages: each is one guider's part of a window's denoising."""

from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import comfy.samplers
from comfy_extras.nodes_custom_sampler import Noise_RandomNoise
from torch import Tensor

from ..compat import is_empty_noise

MAX_CFG = 100.0
SIGMA_TOLERANCE = 1e-3
# Some schedules end on the model's smallest sigma, and not on 0.
MAX_FINAL_SIGMA = 0.1


class Stage(NamedTuple):
    """With `noise` it re-noises the previous stage's result. Without, it continues that stage."""

    guider: Any
    sampler: Any
    sigmas: Tensor
    noise: Any = None
    upscale_model: Any = None
    start_image: Tensor | None = None
    # The size after upscale_model, in pixels. 0 selects the default.
    width: int = 0
    height: int = 0

    @property
    def model(self) -> Any:
        return self.guider.model_patcher

    @property
    def adds_noise(self) -> bool:
        return self.noise is not None and not is_empty_noise(self.noise)


def _check_stage(stage: Stage, number: int) -> None:
    if not len(stage.sigmas):
        raise ValueError(f"sigmas holds no steps, in stage {number}.")
    if not (stage.sigmas.isfinite().all() and stage.sigmas.max() <= 1 + SIGMA_TOLERANCE):
        raise ValueError(
            f"sigmas reach {float(stage.sigmas.max()):.3g} in stage {number}, but this model's "
            "noise ends at sigma 1. Use a scheduler that takes the model, such as BasicScheduler."
        )
    if (stage.width or stage.height) and stage.upscale_model is None:
        raise ValueError(f"Stage {number} has a width or a height, but no upscale_model.")
    needs_noise = stage.upscale_model is not None or stage.start_image is not None
    if needs_noise and not stage.adds_noise:
        raise ValueError(
            f"Stage {number} has an upscale_model or a start_image, so it starts from a finished "
            "video. Connect its noise."
        )


def _check_pass(stages: list[Stage], last_number: int) -> None:
    # At a low denoise, a high-noise expert has no step.
    if len(stages[-1].sigmas) < 2:
        raise ValueError(f"sigmas holds no steps, in stage {last_number}.")
    for previous, stage in pairwise(stages):
        end, start = float(previous.sigmas[-1]), float(stage.sigmas[0])
        if abs(end - start) > SIGMA_TOLERANCE:
            raise ValueError(
                f"A stage with no noise continues from sigma {end:.3g}, but its sigmas start at "
                f"{start:.3g}. Split one schedule between the stages, or connect its noise."
            )
    if (end := float(stages[-1].sigmas[-1])) > MAX_FINAL_SIGMA:
        raise ValueError(
            f"sigmas stop at {end:.3g}, but each window must be denoised to 0. "
            "Use the whole schedule, or add a Stage with no noise for the rest."
        )


def group_stages(stages: list[Stage]) -> list[list[Stage]]:
    """Group the stages into denoising passes: each stage that adds noise begins one."""
    groups: list[list[Stage]] = []
    for number, stage in enumerate(stages, 1):
        _check_stage(stage, number)
        if not groups or stage.adds_noise:
            groups.append([])
        groups[-1].append(stage)
    for group, last_number in zip(groups, accumulate(map(len, groups)), strict=True):
        _check_pass(group, last_number)
    return groups


def check_cfg(cfg: float, *, has_negative: bool) -> None:
    if not 0 <= cfg <= MAX_CFG:
        raise ValueError(f"cfg is {cfg:g}, but must be from 0 to {MAX_CFG:g}.")
    if not has_negative and cfg != 1:
        raise ValueError(f"cfg is {cfg:g}, which needs a negative. Connect one, or set cfg to 1.")


def build_ksampler_stages(
    *,
    models: list[Any],
    positive: Any,
    negative: Any | None,
    seed: int,
    step_count: int,
    cfg: float,
    sampler_name: str,
    scheduler: str,
    switch_step: int,
    denoise: float = 1.0,
) -> list[Stage]:
    """Return what a KSampler would run, split between two experts if there are two.

    `switch_step` counts the steps of the whole schedule, so `denoise` does not move its sigma.
    """
    check_cfg(cfg, has_negative=negative is not None)
    if not 0 < denoise <= 1:
        raise ValueError(f"denoise is {denoise:g}, but must be above 0 and at most 1.")
    full_sigmas, sigmas = (
        comfy.samplers.KSampler(models[0], step_count, "cpu", sampler_name, scheduler, x).sigmas
        for x in (1.0, denoise)
    )
    schedules = [sigmas]
    if len(models) > 1:
        full_index = switch_step or step_count // 2
        if not 0 < full_index < len(full_sigmas) - 1:
            raise ValueError(
                f"switch_step is {switch_step} of {step_count} steps, which leaves one model "
                "no step."
            )
        index = min(full_index, int((sigmas > full_sigmas[full_index]).sum()))
        schedules = [sigmas[: index + 1], sigmas[index:]]

    stages: list[Stage] = []
    for model, schedule in zip(models, schedules, strict=True):
        guider = comfy.samplers.CFGGuider(model)
        guider.set_conds(positive, negative or positive)
        guider.set_cfg(cfg)
        noise = None if stages else Noise_RandomNoise(seed)
        stages.append(Stage(guider, comfy.samplers.sampler_object(sampler_name), schedule, noise))
    return stages
