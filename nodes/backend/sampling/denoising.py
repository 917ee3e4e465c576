"""A denoising pass: from noise to a clean window, through one or more experts."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import comfy.model_management
import comfy.utils
import torch
from torch import Tensor

from ..compat import release_dynamic_buffers
from ..layouts import nest_streams, split_streams
from ..patches import freeinit
from .stages import Stage

# Called with the number of steps done, and the model's x0 prediction.
type OnStep = Callable[[int, Any], None]


class DenoisingPass:
    """With `allows_freeinit`, a FreeInit patch on any expert repeats the pass across them all."""

    def __init__(self, stages: list[Stage], *, allows_freeinit: bool) -> None:
        self.stages = stages
        self.sigmas = torch.cat([stages[0].sigmas, *(stage.sigmas[1:] for stage in stages[1:])])
        patches = (freeinit.get_freeinit_settings(stage.guider.model_options) for stage in stages)
        self._freeinit = next(filter(None, patches), None) if allows_freeinit else None

    @property
    def step_count(self) -> int:
        schedules = [self.sigmas]
        if self._freeinit:
            schedules = freeinit.compute_pass_sigmas(
                self._freeinit, self.stages[0].model, self.sigmas
            )
        return sum(len(sigmas) - 1 for sigmas in schedules)

    def sample(self, guiders: list[Any], latent: dict[str, Any], seed: int, on_step: OnStep) -> Any:
        """`guiders` are copies of the stages' guiders, conditioned for this window."""
        mask, done_count = latent.get("noise_mask"), 0
        for guider in guiders:
            freeinit.remove_freeinit(guider.model_options)

        def run_experts(noise: Any, samples: Any, sigmas: Tensor, seed: int, is_draft: bool) -> Any:
            nonlocal done_count
            for position, (index, expert_sigmas) in enumerate(self._split_sigmas(sigmas)):
                comfy.model_management.throw_exception_if_processing_interrupted()
                if position:
                    noise, samples = _prepare_next_expert(noise, samples, latent)
                steps = range(done_count + 1, done_count + len(expert_sigmas))

                def report_step(step: int, denoised: Any, *_: Any, steps: range = steps) -> None:
                    # An adaptive sampler may count more steps than there are sigmas.
                    on_step(steps[min(step, len(steps) - 1)], denoised)

                sampler = self.stages[index].sampler
                if is_draft:
                    sampler = freeinit.get_draft_sampler(sampler, expert_sigmas)
                release_dynamic_buffers()
                result = guiders[index].sample(
                    noise, samples, sampler, expert_sigmas, mask, report_step, True, seed
                )
                samples = nest_streams([stream.cpu() for stream in split_streams(result)])
                done_count = steps[-1]
                release_dynamic_buffers()
            return samples

        noise_source = copy.copy(self.stages[0].noise)
        noise_source.seed = seed
        noise, samples = noise_source.generate_noise(latent), latent["samples"]
        if self._freeinit is None:
            return run_experts(noise, samples, self.sigmas, seed, False)
        model = self.stages[0].model
        return freeinit.sample_in_passes(
            self._freeinit, model, run_experts, noise, samples, self.sigmas, seed, mask
        )

    def _split_sigmas(self, sigmas: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Give each step to the expert whose range holds the sigma on which it starts."""
        start = 0
        for index, next_stage in enumerate([*self.stages[1:], None]):
            end = len(sigmas) - 1
            if next_stage is not None:
                end = int((sigmas[:-1] > next_stage.sigmas[0] + 1e-6).sum())
            if end > start:
                # uni_pc writes to its sigmas.
                yield index, sigmas[start : end + 1].clone()
                start = end


def _prepare_next_expert(noise: Any, samples: Any, latent: dict[str, Any]) -> tuple[Any, Any]:
    """The next expert adds no noise, except where the mask fixes a clean latent that needs it."""
    clean_streams = split_streams(latent["samples"])
    masks = list(map(torch.ones_like, clean_streams))
    if "noise_mask" in latent:
        masks = split_streams(latent["noise_mask"])
    noises, starts = [], []
    streams = zip(split_streams(noise), split_streams(samples), clean_streams, masks, strict=True)
    for stream_noise, current, clean, mask in streams:
        is_fixed = comfy.utils.reshape_mask(mask, clean.shape) < 0.5
        noises.append(stream_noise * is_fixed)
        starts.append(torch.where(is_fixed, clean, current))
    return nest_streams(noises), nest_streams(starts)
