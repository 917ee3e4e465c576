"""The window loop's `Backend` for a diffusers Wan pipeline."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from ...core.freeinit.loop import sample_in_passes
from ...core.freeinit.schedule import FLOW_SCHEDULE, compute_pass_sigmas
from ...core.freeinit.settings import FreeInitSettings
from ...core.image_ops import quantize_image
from ...core.memory.kv_cache import (
    AnchorKVCache,
    WindowMemory,
    check_schedule_reads,
    check_was_read,
)
from ...core.memory.selection import AnchorSelector
from ...core.memory.settings import AUTO_SETTINGS, MemorySettings
from ...core.pipeline import WindowRequest
from ...core.video.boundary import correct_boundary_error
from ...core.video.compression import TemporalCompression
from ...core.video.latents import Latents
from ...core.video.seeds import derive_window_seed
from ...core.wan import get_wan_memory_defaults
from .attention import apply_memory
from .models import SamplingConfig, WanModel


@dataclass(frozen=True)
class Job:
    """One video's sampling inputs. `start_image` [y, x, rgb] is its first frame, if given."""

    prompt: str
    config: SamplingConfig
    negative: str = ""
    seed: int = 0
    strength: float = 1.0
    settings: MemorySettings = AUTO_SETTINGS
    start_image: Tensor | None = None
    freeinit: FreeInitSettings = field(default_factory=partial(FreeInitSettings, passes=1))


class DiffusersBackend:
    def __init__(self, model: WanModel, job: Job) -> None:
        config = job.config
        if config.steps < 1:
            raise ValueError(f"steps is {config.steps}, but must be at least 1.")
        self._model, self._job = model, job
        self.on_step: Callable[[], object] = lambda: None
        self.decode = model.vae.decode
        self._positive, self._negative = map(model.encode_prompt, (job.prompt, job.negative))
        latent_count = TemporalCompression().count_latents(config.window)
        self._shape = model.get_latent_shape(latent_count, config.height, config.width)
        self._scheduler = copy.deepcopy(model.pipeline.scheduler)
        self._scheduler.set_timesteps(config.steps)
        self._selector = AnchorSelector(model.vae.encode, model.spatial_stride)
        settings = job.settings.resolve(get_wan_memory_defaults(len(model.experts[0].blocks)))
        self._kv_caches = {
            expert: AnchorKVCache(settings, job.strength, len(expert.blocks))
            for expert in model.experts
            if job.strength
        }

    def count_steps(self) -> int:
        """Return the number of steps in a window, over all FreeInit passes."""
        schedules = compute_pass_sigmas(self._job.freeinit, self._scheduler.sigmas, FLOW_SCHEDULE)
        return sum(len(sigmas) - 1 for sigmas in schedules)

    def denoise(self, request: WindowRequest) -> Latents:
        job, sigmas = self._job, self._scheduler.sigmas
        seed = derive_window_seed(job.seed, request.window.index, request.attempt_index)
        noise = torch.randn(self._shape, generator=torch.Generator().manual_seed(seed))
        latent, mask, image = self._build_conditioning(request.overlap_frames)
        memories = {}
        if request.characters and self._kv_caches:
            check_schedule_reads(job.settings, [sigmas.tolist()])
            selected = self._selector.select_tokens(
                request.characters, self._shape, job.settings.token_share
            )
            router = self._selector.get_router(request.characters, self._shape)
            device = self._model.pipeline._execution_device
            for expert, kv_cache in self._kv_caches.items():
                memories[expert] = WindowMemory(kv_cache, selected, device, router)

        def run_pass(noise: Tensor, latent: Tensor, sigmas: Tensor, seed: int, *_: bool) -> Tensor:
            has_overlap = request.overlap_frames is not None
            with ExitStack() as stack:
                for expert, memory in memories.items():
                    stack.enter_context(
                        apply_memory(expert, memory, sigmas.tolist(), self._positive)
                    )
                return self._run_pass(mask, image, has_overlap, noise, latent, sigmas, seed)

        if job.freeinit.passes == 1:
            video = run_pass(noise, latent, sigmas, seed)
        else:
            video = sample_in_passes(job.freeinit, run_pass, noise, latent, sigmas, seed, mask=mask)
        if request.characters:
            check_was_read(list(self._kv_caches.values()))
        return Latents(video)

    def _build_conditioning(
        self, overlap_frames: Tensor | None
    ) -> tuple[Tensor, Tensor, Image.Image | None]:
        """Return the initial latent, a mask that is 0 where it is fixed, and the I2V image."""
        frames, image = overlap_frames, None
        if frames is None and self._job.start_image is not None:
            frames = self._job.start_image[None]
        if self._model.needs_start_image:
            assert frames is not None
            # Wan 2.1's CLIP processor would divide a float tensor by 255 again.
            image = Image.fromarray(quantize_image(frames[0]).numpy())
            frames = overlap_frames
        latent = torch.zeros(self._shape)
        mask = torch.ones_like(latent[:, :1])
        if frames is not None:
            fixed = self._model.vae.encode(frames).cpu()
            latent[:, :, : fixed.shape[2]], mask[:, :, : fixed.shape[2]] = fixed, 0
        return latent, mask, image

    def _run_pass(
        self,
        mask: Tensor,
        image: Image.Image | None,
        has_overlap: bool,
        noise: Tensor,
        latent: Tensor,
        sigmas: Tensor,
        seed: int,
    ) -> Tensor:
        """Denoise through `sigmas`. Wan's scheduler is second-order, so drafts use it too."""

        def restore_fixed_frames(_: Any, step: int, __: Any, state: dict[str, Tensor]) -> Any:
            x, fixed = state["latents"], latent.lerp(noise, float(sigmas[step + 1]))
            self.on_step()
            return state | {"latents": x.where(mask.to(x.device) > 0, fixed.to(x))}

        def correct_prediction(denoised: Tensor, sigma: float) -> Tensor:
            if has_overlap:
                index = int((mask[0, 0, :, 0, 0] == 0).sum()) - 1
                denoised = correct_boundary_error(denoised, latent[:, :, index], index, sigma)
            return denoised.where(mask.to(denoised.device) > 0, latent.to(denoised))

        config, pipeline = self._job.config, self._model.pipeline
        original_scheduler = pipeline.scheduler
        pipeline.scheduler = _build_scheduler(self._scheduler, sigmas, correct_prediction)
        run_pipeline = pipeline if image is None else partial(pipeline, image=image)
        try:
            result = run_pipeline(
                prompt_embeds=self._positive,
                negative_prompt_embeds=self._negative,
                height=config.height,
                width=config.width,
                num_frames=config.window,
                num_inference_steps=len(sigmas) - 1,
                guidance_scale=config.cfg,
                generator=torch.Generator().manual_seed(seed),
                latents=latent.lerp(noise, float(sigmas[0])),
                callback_on_step_end=restore_fixed_frames,
                output_type="latent",
            )
        finally:
            pipeline.scheduler = original_scheduler
        return result.frames.float().cpu()


def _build_scheduler(
    template: Any, sigmas: Tensor, correct_prediction: Callable[[Tensor, float], Tensor]
) -> Any:
    """Copy `template` to step through `sigmas`, on x0 predictions that have been corrected.

    Wan's pipelines take no sigmas, and have no hook between the model and the solver.
    """
    scheduler, step_sigmas = copy.deepcopy(template), iter(sigmas.tolist())

    def set_timesteps(steps: int, device: torch.device) -> None:
        type(scheduler).set_timesteps(scheduler, steps, device=device)
        timesteps = sigmas[:-1] * scheduler.config.num_train_timesteps
        scheduler.sigmas = sigmas.to(scheduler.sigmas)
        scheduler.timesteps = timesteps.to(scheduler.timesteps)

    def step(velocity: Tensor, timestep: Tensor, sample: Tensor, **options: Any) -> Any:
        sigma = next(step_sigmas)
        denoised = sample - sigma * velocity.float()
        change = (denoised - correct_prediction(denoised, sigma)) / sigma
        velocity = velocity + change.to(velocity.dtype)
        return type(scheduler).step(scheduler, velocity, timestep, sample, **options)

    scheduler.set_timesteps, scheduler.step = set_timesteps, step
    return scheduler
