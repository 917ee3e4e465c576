"""A long-video job: the samplers' inputs, and what `build_job` derives from them."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

from ....core.memory.cast import Cast
from ....core.memory.settings import AUTO_SETTINGS, MemorySettings
from ....core.pipeline import WindowRequest
from ....core.video.parts import parse_part, split_into_parts
from ....core.video.redo import parse_redo, parse_take_counts
from ....core.video.schedule import Window, WindowSchedule, build_schedule
from ....core.video.seeds import derive_window_seed
from ....core.video.writer import DEFAULT_QUALITY
from ..compat import Cond, get_conds, get_positive
from ..media import Footage
from ..models import get_model_spec
from ..models.spec import ModelSpec
from .audio import AudioCodec
from .conditioning import MaskedLatent, TimedInput, WindowConditioning, get_pixel_size
from .graph import NodeGraph
from .latents import WindowLatents, read_latent_input
from .prompts import PromptSchedule
from .shots import ShotJob, build_shot_jobs
from .stages import Stage
from .upscaling import upscale_latents


@dataclass(frozen=True, kw_only=True)
class JobInputs:
    """`latent` and the stages' conditioning describe a clip that begins where the video begins.

    An `fps`, `overlap` or `window_length` of 0 selects the default.
    """

    stages: list[Stage]
    latent: dict[str, Any]
    vae: Any
    seconds: float
    fps: float = 0
    strength: float = 1.0
    cast: Cast = ()
    settings: MemorySettings = AUTO_SETTINGS
    overlap: int = 0
    window_length: int = 0
    audio_vae: Any = None
    shots: PromptSchedule = ()
    footage: Footage = field(default_factory=Footage)
    max_retries: int = 0
    redo_text: str = ""
    pin_text: str = ""
    takes_text: str = ""
    part_text: str = ""
    quality: str = DEFAULT_QUALITY
    color_correction: float = 1.0
    uses_cache: bool = False
    graph: NodeGraph | None = None


@dataclass(frozen=True, kw_only=True)
class Job:
    inputs: JobInputs
    spec: ModelSpec
    # `inputs.settings` with the model's defaults filled in.
    settings: MemorySettings
    # By shot index.
    shots: list[ShotJob]
    # The clip that latent_image describes, without references and guides.
    clip: WindowLatents
    # The first window as the graph alone conditions it, at the first stage's size.
    first_window: WindowConditioning
    timed_inputs: list[TimedInput]
    schedule: WindowSchedule
    # The frame rate at which the model pairs frames with audio.
    model_fps: float
    # Whether the graph gives the model a start image.
    has_start_frame: bool
    # The output's height and width.
    size: tuple[int, int]
    audio_codec: AudioCodec | None
    part_index: int
    part_count: int

    @cached_property
    def parts(self) -> list[list[Window]]:
        """The windows of each server's part of the film."""
        return split_into_parts(self.schedule.windows, self.part_count)

    @property
    def windows(self) -> list[Window]:
        return self.parts[self.part_index]

    @cached_property
    def variations(self) -> dict[int, int]:
        """By window index."""
        return parse_redo(self.inputs.redo_text, self.schedule)

    @cached_property
    def take_counts(self) -> dict[int, int]:
        """By shot index."""
        return parse_take_counts(self.inputs.takes_text, self.schedule)

    @cached_property
    def shot_windows(self) -> dict[int, list[Window]]:
        windows: dict[int, list[Window]] = {}
        for window in self.schedule.windows:
            windows.setdefault(window.shot_index, []).append(window)
        return windows

    def get_seeds(self, request: WindowRequest) -> list[int]:
        """Return one seed for each denoising pass."""
        window = request.window
        index_in_shot = window.index - self.shot_windows[window.shot_index][0].index
        variation = self.variations.get(window.index, 0) + request.take_index
        return [
            derive_window_seed(seed, index_in_shot, request.attempt_index, variation)
            for seed in self.shots[window.shot_index].seeds
        ]


def build_job(inputs: JobInputs) -> Job:
    first_stage, vae = inputs.stages[0], inputs.vae
    spec = get_model_spec(first_stage.model, vae)
    if any(type(get_model_spec(stage.model, vae)) is not type(spec) for stage in inputs.stages):
        raise ValueError("The stages' models are of different families. Use one family.")
    shots = build_shot_jobs(inputs.shots, inputs.stages, inputs.cast, inputs.strength)
    for number, shot in enumerate(shots, 1):
        for stage in shot.stages:
            _check_shot_model(stage, spec, vae, number)
    positive = get_positive(get_conds(first_stage.guider))
    clip, guides = read_latent_input(spec, first_stage.model, inputs.latent, positive)
    first_window = _build_first_window(inputs, spec, clip, guides)
    schedule = _build_schedule(inputs, spec, clip, first_window, positive)
    part_index, part_count = parse_part(inputs.part_text)
    model_fps, audio_codec = spec.get_fps(positive), None
    if clip.audio is not None and spec.audio is not None:
        window_seconds = schedule.window_length / model_fps
        audio_codec = AudioCodec(inputs.audio_vae, spec.audio, clip.audio, window_seconds)
    return Job(
        inputs=inputs,
        spec=spec,
        settings=_resolve_settings(inputs, spec),
        shots=shots,
        clip=clip,
        first_window=first_window,
        timed_inputs=_list_timed_inputs(inputs, spec, clip, first_window),
        schedule=schedule,
        model_fps=model_fps,
        has_start_frame=bool(clip.video.has_fixed_pixels[0])
        or spec.has_start_frame(positive, first_window),
        size=_compute_output_size(inputs, spec, clip),
        audio_codec=audio_codec,
        part_index=part_index,
        part_count=part_count,
    )


def _resolve_settings(inputs: JobInputs, spec: ModelSpec) -> MemorySettings:
    """A second pass may start below `fade_sigma`, so its memory fades from its first sigma."""
    settings = inputs.settings.resolve(spec.memory_defaults)
    if inputs.footage.source is None:
        return settings
    return replace(settings, fade_sigma=min(settings.fade_sigma, float(inputs.stages[0].sigmas[0])))


def _check_shot_model(stage: Stage, spec: ModelSpec, vae: Any, shot_number: int) -> None:
    try:
        is_same_family = type(get_model_spec(stage.model, vae)) is type(spec)
    except ValueError as error:
        raise ValueError(f"The model of shot {shot_number}: {error}") from error
    if not is_same_family:
        raise ValueError(
            f"The model of shot {shot_number} is of another family than the sampler's. Give the "
            "shot the sampler's model, with its own LoRAs."
        )


def _build_first_window(
    inputs: JobInputs, spec: ModelSpec, clip: WindowLatents, guides: MaskedLatent
) -> WindowConditioning:
    compression, (batch, channels, latent_count, *size) = spec.compression, clip.video.values.shape
    clip_frame_count = compression.count_frames(latent_count)
    if compression.count_latents(clip_frame_count) != latent_count:
        raise ValueError(
            f"latent_image has {latent_count} latent frames, which this model's VAE cannot decode. "
            "Use the model's own empty-latent node."
        )
    frame_count = compression.round_up(inputs.window_length or clip_frame_count)
    if frame_count > clip_frame_count:
        raise ValueError(
            f"window_frames is {inputs.window_length}, but latent_image has only "
            f"{clip_frame_count} frames. Lengthen latent_image, or set window_frames to 0."
        )
    return WindowConditioning(
        inputs.vae,
        compression,
        torch.Size([batch, channels, compression.count_latents(frame_count), *size]),
        clip_frame_count,
        start_frame=0,
        new_frames=range(frame_count),
        uses_start_frame=True,
        uses_end_frame=True,
        guides=guides,
    )


def _build_schedule(
    inputs: JobInputs,
    spec: ModelSpec,
    clip: WindowLatents,
    first_window: WindowConditioning,
    positive: Cond,
) -> WindowSchedule:
    if (source := inputs.footage.source) is not None:
        # The source's own frames take the place of start images and end images.
        return build_schedule(
            source.seconds,
            source.fps,
            first_window.frame_count,
            inputs.overlap,
            compression=spec.compression,
            shots=_compute_shot_times(inputs, 0)[1],
            source_cuts=source.cuts,
        )
    model_fps = spec.get_fps(positive)
    if clip.audio is not None and inputs.fps and abs(inputs.fps - model_fps) > 1e-3:
        raise ValueError(
            f"fps is {inputs.fps:g}, but the model makes its audio for {model_fps:g} frames a "
            "second. Set fps to 0."
        )
    fps, prefix_video = inputs.fps or model_fps, inputs.footage.prefix_video
    prefix_frame_count = prefix_video.count_frames(fps) if prefix_video else 0
    seconds, shots = _compute_shot_times(inputs, prefix_frame_count / fps)
    return build_schedule(
        seconds,
        fps,
        first_window.frame_count,
        inputs.overlap,
        compression=spec.compression,
        shots=shots,
        prefix_frame_count=prefix_frame_count,
        has_end_frame=clip.video.end_frame_count > 0 or spec.has_end_frame(positive, first_window),
        end_image_shots={i for i, shot in enumerate(inputs.shots) if shot.end_image is not None},
    )


def _compute_shot_times(
    inputs: JobInputs, prefix_seconds: float
) -> tuple[float, list[tuple[float, bool]]]:
    """Return the video's duration, and each shot's start and cut.

    Shot nodes state durations, so they follow any footage, and the last one ends the video.
    """
    if not inputs.shots:
        return inputs.seconds, [(0, False)]
    offset = 0 if inputs.shots[0].end is None else prefix_seconds
    end = inputs.shots[-1].end
    starts = [(shot.start and shot.start + offset, shot.cut) for shot in inputs.shots]
    return inputs.seconds if end is None else end + offset, starts


def _list_timed_inputs(
    inputs: JobInputs, spec: ModelSpec, clip: WindowLatents, first_window: WindowConditioning
) -> list[TimedInput]:
    """List the guides and source videos of latent_image and of every stage's conditioning."""
    timed_inputs = first_window.list_masked_source("noise mask of latent_image", clip.video)
    for stage in inputs.stages:
        for conds in get_conds(stage.guider).values():
            for cond in conds:
                timed_inputs += spec.list_timed_inputs(cond, first_window)
    return list(dict.fromkeys(timed_inputs))


def _compute_output_size(
    inputs: JobInputs, spec: ModelSpec, clip: WindowLatents
) -> tuple[int, int]:
    probe = torch.zeros_like(clip.video.values[:, :, :2])
    for stage in inputs.stages:
        probe = upscale_latents(probe, stage, spec, inputs.vae)
    return get_pixel_size(inputs.vae, probe.shape)
