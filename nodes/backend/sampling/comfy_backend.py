"""The pipeline's backend for ComfyUI's guiders, samplers and VAEs."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ....core.memory.kv_cache import check_was_read
from ....core.pipeline import WindowRequest
from ....core.video.audio_buffer import AudioBuffer
from ....core.video.latents import Latents
from ....core.video.schedule import Window
from ..compat import Cond, copy_guider, decode_seeded, get_conds, get_positive
from ..layouts import split_streams
from ..models import get_model_spec
from ..patches.boundary import add_boundary_correction
from ..patches.memory import MemoryPatch, build_selector
from .conditioning import WindowConditioning
from .job import Job
from .latents import WindowLatents
from .prompts import replace_text
from .stages import Stage
from .window_inputs import WindowInputBuilder

# Called with the window, the number of its steps done, and the model's x0 prediction.
type OnStep = Callable[[Window, int, Any], None]


class ComfyBackend:
    def __init__(
        self,
        job: Job,
        audio_buffer: AudioBuffer | None,
        on_step: OnStep,
        on_denoised: Callable[[], None] = lambda: None,
    ) -> None:
        self._job, self._on_step, self._on_denoised = job, on_step, on_denoised
        self.input_builder = WindowInputBuilder(job, audio_buffer)
        # By pass: its experts share the encoded anchors.
        self._selectors = [build_selector(job.spec, job.inputs.vae) for _ in job.shots[0].passes]
        # By stage. They are dropped at each new shot, as K/V depends on its prompt and model.
        self._memory_patches: dict[int, MemoryPatch] = {}
        self._shot_index: int | None = None

    def denoise(self, request: WindowRequest) -> Latents:
        job, builder = self._job, self.input_builder
        passes = job.shots[request.window.shot_index].passes
        if request.window.shot_index != self._shot_index:
            self._shot_index, self._memory_patches = request.window.shot_index, {}

        latents = self._run_pass(request, 0, *builder.prepare_first_pass(request))
        for index, denoising_pass in enumerate(passes[1:], 1):
            stage, previous = denoising_pass.stages[0], latents
            latents = self._run_pass(
                request, index, *builder.prepare_next_pass(request, previous, stage)
            )
            if stage.upscale_model is not None and job.spec.upscales_video_only:
                latents = latents._replace(audio=previous.audio)
        check_was_read([patch.kv_cache for patch in self._memory_patches.values()])
        self._on_denoised()

        if job.audio_codec is None or latents.audio is None:
            return Latents(latents.video.values)
        return Latents(latents.video.values, job.audio_codec.move_time_last(latents.audio.values))

    def decode(self, latents: Tensor) -> Tensor:
        return decode_seeded(self._job.inputs.vae, latents)

    def _run_pass(
        self,
        request: WindowRequest,
        pass_index: int,
        conditioning: WindowConditioning,
        latents: WindowLatents,
    ) -> WindowLatents:
        """Add the references and guides around the video, denoise, and remove them again."""
        passes = self._job.shots[request.window.shot_index].passes
        spec, denoising_pass = self._job.spec, passes[pass_index]
        positive = get_positive(self._get_shot_conds(denoising_pass.stages[0], request.window))
        extended = latents._replace(
            video=spec.add_extra_frames(latents.video, positive, conditioning)
        )
        guiders = [
            self._build_guider(stage, pass_index, request, conditioning)
            for stage in denoising_pass.stages
        ]
        if conditioning.is_continuation:
            for guider in guiders:
                add_boundary_correction(guider, *extended.video)

        earlier_step_count = sum(x.step_count for x in passes[:pass_index])

        def report_step(step: int, denoised: Any) -> None:
            self._on_step(request.window, earlier_step_count + step, denoised)

        seed = self._job.get_seeds(request)[pass_index]
        result = denoising_pass.sample(guiders, extended.build_latent(), seed, report_step)
        video, *audio = split_streams(result)
        start, _ = spec.count_extra_frames(get_positive(get_conds(guiders[0])), video.shape)
        return WindowLatents(
            latents.video._replace(values=video.narrow(2, start, conditioning.shape[2])),
            latents.audio and latents.audio._replace(values=audio[0]),
        )

    def _get_shot_conds(
        self, stage: Stage, window: Window, *, for_anchors: bool = False
    ) -> dict[str, list[Cond]]:
        conds, shots = get_conds(stage.guider), self._job.inputs.shots
        if not shots:
            return conds
        is_first_window = window.index == 0 and not for_anchors
        return replace_text(conds, shots[window.shot_index].conditioning, is_first_window)

    def _build_guider(
        self,
        stage: Stage,
        pass_index: int,
        request: WindowRequest,
        conditioning: WindowConditioning,
    ) -> Any:
        strength = self._job.shots[request.window.shot_index].strength
        spec = get_model_spec(stage.model, self._job.inputs.vae)
        window_conds = {
            role: [spec.build_conditioning(cond, conditioning) for cond in conds]
            for role, conds in self._get_shot_conds(stage, request.window).items()
        }
        guider = copy_guider(stage.guider, window_conds)
        if request.characters and strength:
            if id(stage) not in self._memory_patches:
                conds = self._get_shot_conds(stage, request.window, for_anchors=True)
                self._memory_patches[id(stage)] = MemoryPatch(
                    spec,
                    self._selectors[pass_index],
                    strength,
                    self._job.settings,
                    get_positive(conds),
                )
            self._memory_patches[id(stage)].install(guider, request.characters)
        return guider
