"""Generates and measures the Calibrate node's clips."""

import itertools
from collections import deque
from dataclasses import replace
from statistics import fmean

import comfy.model_management
import comfy.utils
from comfy_extras.nodes_custom_sampler import Noise_RandomNoise

from ....core.evaluation.calibration import (
    MAX_TRIALS,
    Calibration,
    TrialMetrics,
    format_settings,
    search_settings,
)
from ....core.evaluation.report import Report
from ....core.identity.verdict import compute_mean
from ....core.image_ops import quantize_image
from ....core.memory.bank import MAX_THRESHOLD
from ....core.memory.cast import create_cast
from ....core.memory.settings import MemorySettings
from ....core.pipeline import generate_video
from ....core.video.seeds import derive_window_seed
from ..display import send_status_text
from .comfy_backend import ComfyBackend
from .job import JobInputs, build_job
from .long_video import create_audio_buffer
from .validation import validate_job

MEASURED_FRAMES_PER_CLIP = 6


def calibrate_job(
    inputs: JobInputs, clip_count: int, window_count: int, min_motion: float
) -> Calibration:
    """Each clip has `window_count` windows, and only its last window is measured."""
    ((_, subject, _, _),) = inputs.cast
    # With writes, each trial would read a different bank.
    subject = subject._replace(bank=replace(subject.bank, threshold=MAX_THRESHOLD))
    schedule = build_job(inputs).schedule
    seconds = (schedule.overlap + window_count * schedule.stride) / schedule.fps
    inputs = replace(inputs, seconds=seconds)
    validate_job(job := build_job(inputs))
    steps_per_trial = clip_count * window_count * job.shots[0].step_count
    bar = comfy.utils.ProgressBar(MAX_TRIALS * steps_per_trial)
    trial_numbers = itertools.count(1)

    def report_step(*_: object) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()
        bar.update(1)

    def measure_clip(settings: MemorySettings | None, clip_index: int) -> TrialMetrics:
        first_stage, *later_stages = inputs.stages
        noise = Noise_RandomNoise(derive_window_seed(first_stage.noise.seed, 0, clip_index))
        stages = [first_stage._replace(noise=noise), *later_stages]
        trial = build_job(replace(inputs, stages=stages, settings=settings or inputs.settings))
        backend = ComfyBackend(trial, create_audio_buffer(trial), report_step)
        chunks = generate_video(backend, trial.schedule, create_cast(subject if settings else None))
        (last_chunk,) = deque(chunks, maxlen=1)
        frames = (
            (index / schedule.fps, quantize_image(frame.cpu()))
            for index, frame in enumerate(last_chunk.frames)
        )
        sampling_rate = MEASURED_FRAMES_PER_CLIP * schedule.fps / schedule.window_length
        report = Report.from_frames(subject.identity, frames, sampling_rate)
        return TrialMetrics(
            *(
                compute_mean(report.get_values(name)) or 0.0
                for name in (report.identity_key, "motion")
            )
        )

    def measure_settings(settings: MemorySettings | None) -> TrialMetrics:
        number, results = next(trial_numbers), []
        for index in range(clip_count):
            send_status_text(
                f"Trial {number} of at most {MAX_TRIALS}, clip {index + 1} of {clip_count}\n"
                f"{format_settings(settings)}"
            )
            results.append(measure_clip(settings, index))
        return TrialMetrics(*map(fmean, zip(*results, strict=True)))

    result = search_settings(measure_settings, job.settings, job.spec.memory_defaults, min_motion)
    bar.update_absolute(bar.total)
    return result
