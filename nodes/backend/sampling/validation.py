"""Checks a long-video job before its first step."""

from ....core.memory.bank import MAX_THRESHOLD
from ....core.memory.kv_cache import check_schedule_reads
from ....core.video.second_pass import ScannedSource
from ..compat import Cond, get_conds
from ..patches.inspection import find_timed_patches
from ..patches.memory import check_has_no_memory
from .job import Job
from .prompts import replace_text
from .stages import Stage

# These bake point tracks into the start image's padding, where no conditioning key shows them.
TRACK_NODES = {"WanMoveTrackToVideo", "WanTrackToVideo"}
# Below this, a window would keep part of its empty latent.
MIN_START_SIGMA = 0.9
# A 16:9 image is 2.6% wider than Wan's 832x480.
ASPECT_RATIO_TOLERANCE = 0.03
# From this sigma on, nothing of a source remains.
MAX_SOURCE_SIGMA = 0.99
# The fraction of a source's width or height that may be cropped. Sizes round to 16 or 32 pixels.
MAX_SOURCE_CROP = 0.1


def validate_job(job: Job) -> None:
    """Raise ValueError for an input that would fail later, or give a wrong video."""
    inputs = job.inputs
    if inputs.shots:
        for stage in inputs.stages:
            replace_text(get_conds(stage.guider), inputs.shots[0].conditioning)
    if inputs.max_retries and not inputs.cast:
        raise ValueError(f"retakes is {inputs.max_retries}, but no bank identifies the character.")
    if inputs.footage.has_control and not job.spec.supports_control:
        raise ValueError(
            "footage has a control video or masks, which only a VACE model can follow. "
            "Load one, or disconnect them."
        )
    has_later_windows = any(window.start for window in job.schedule.windows)
    if inputs.footage.source is None:
        _check_noise(job, has_later_windows=has_later_windows)
        _check_end_images(job)
    else:
        _check_second_pass(job, inputs.footage.source)
    if inputs.cast:
        _check_memory(job)
        _check_masks(job)
        _check_parts(job)
    if has_later_windows:
        _check_single_window_inputs(job)
        _check_sources(job)


def list_notices(job: Job) -> list[str]:
    """List the valid inputs that cover less, or more, than the video."""
    schedule, notices = job.schedule, []
    if job.inputs.shots and (
        unused_count := len(job.inputs.shots) - 1 - schedule.windows[-1].shot_index
    ):
        notices.append(f"The video ends before the last {unused_count} of its shots.")
    for name, frames, _ in job.timed_inputs:
        if (
            frames.start >= schedule.frame_count
            or 0 < frames.start < frames.stop <= schedule.prefix_frame_count
        ):
            notices.append(f"The {name} at frame {frames.start} is outside the sampled frames.")
    clip_frame_count = job.first_window.clip_frame_count
    if (
        job.spec.supports_control
        and not job.inputs.footage.has_control
        and clip_frame_count < schedule.frame_count
    ):
        notices.append(
            f"Any control_video on WanVaceToVideo ends at {clip_frame_count / schedule.fps:.1f} s. "
            "Footage's control_video runs through the whole video."
        )
    if job.inputs.footage.source is not None:
        notices += _list_source_notices(job, job.inputs.footage.source)
    return notices + _list_frozen_notices(job)


def _list_source_notices(job: Job, source: ScannedSource) -> list[str]:
    scene_count = sum(not window.overlap for window in job.schedule.windows)
    notices = [
        f"Refining source from sigma {float(job.inputs.stages[0].sigmas[0]):.2f}: "
        f"{source.frame_count} frames at {source.fps:.5g} fps ({source.seconds:.2f} s), in "
        f"{scene_count} scene{'s' * (scene_count > 1)}. seconds and fps are not used."
    ]
    if (crop := _compute_source_crop(job, source)) >= 0.01:
        notices.append(f"{crop:.0%} of source is cropped to fit latent_image's aspect ratio.")
    if any(shot.image is not None or shot.end_image is not None for shot in job.inputs.shots):
        notices.append("The frames of source replace the shots' start images and end images.")
    return notices


def _list_frozen_notices(job: Job) -> list[str]:
    subjects = {
        f"The bank of @{x.name}" if x.name else "The bank": x.subject for x in job.inputs.cast
    }
    for number, shot in enumerate(job.shots, 1):
        if shot.subject:
            subjects[f"The bank of shot {number}"] = shot.subject
    return [
        f"{owner} is frozen, so no frame is written: its threshold is {MAX_THRESHOLD:g}, or its "
        "references fill its budget."
        for owner, subject in subjects.items()
        if subject.bank.is_frozen
    ]


def _check_noise(job: Job, *, has_later_windows: bool) -> None:
    first_sigma = float(job.inputs.stages[0].sigmas[0])
    if has_later_windows and first_sigma < MIN_START_SIGMA:
        raise ValueError(
            f"sigmas start at {first_sigma:.3g}, but each later window starts from pure noise, "
            "at 1. Use the whole schedule, with denoise at 1, or connect Footage's source."
        )
    is_prenoised = first_sigma < 1 and bool(job.clip.video.values.any())
    if not job.inputs.stages[0].adds_noise and (has_later_windows or not is_prenoised):
        raise ValueError(
            "noise is DisableNoise, but the first stage starts each window from noise. "
            "Connect RandomNoise."
        )


def _check_end_images(job: Job) -> None:
    window = next((window for window in job.schedule.windows if window.uses_end_image), None)
    if window is not None and not job.spec.supports_end_image:
        raise ValueError(
            f"Shot {window.shot_index + 1} has an end image, which this model cannot take. Remove "
            "it, or use Wan image-to-video, VACE, LTX or MiniMax H3."
        )


def _compute_source_crop(job: Job, source: ScannedSource) -> float:
    (height, width), (source_height, source_width) = job.first_window.size, source.size
    ratio = width * source_height / (height * source_width)
    return 1 - min(ratio, 1 / ratio)


def _check_second_pass(job: Job, source: ScannedSource) -> None:
    stage = job.inputs.stages[0]
    if (first_sigma := float(stage.sigmas[0])) >= MAX_SOURCE_SIGMA:
        raise ValueError(
            f"footage has a source, but sigmas start at {first_sigma:.3g}, where noise replaces "
            "all of it. Set denoise to about 0.3, on this sampler or on its scheduler."
        )
    if not stage.adds_noise:
        raise ValueError("noise is DisableNoise, but source must be noised. Connect RandomNoise.")
    if job.first_window.list_masked_source("", job.clip.video):
        raise ValueError(
            "footage has a source, and latent_image holds a masked video, which source would "
            "replace. Use an empty latent, or disconnect source."
        )
    if (crop := _compute_source_crop(job, source)) > MAX_SOURCE_CROP:
        (height, width), (source_height, source_width) = job.first_window.size, source.size
        multiple = job.spec.patch_size * job.inputs.vae.spacial_compression_encode()
        fitting_width = multiple * max(1, round(height * source_width / source_height / multiple))
        raise ValueError(
            f"source is {source_width}x{source_height} and latent_image is {width}x{height}, so "
            f"{crop:.0%} of each frame would be cropped. Give latent_image the same aspect ratio, "
            f"such as {fitting_width}x{height}, or crop source with Crop Video."
        )


def _list_stages(job: Job) -> list[Stage]:
    """List the sampler's stages, and those that shots give their own models."""
    return list({id(stage): stage for shot in job.shots for stage in shot.stages}.values())


def _check_masks(job: Job) -> None:
    height, width = job.size
    for character in job.inputs.cast:
        if character.mask is None:
            continue
        mask_height, mask_width = character.mask.shape
        if abs(mask_width * height / (mask_height * width) - 1) > ASPECT_RATIO_TOLERANCE:
            raise ValueError(
                f"The mask of @{character.name} is {mask_width}x{mask_height}, but the video is "
                f"{width}x{height}. It marks the character in the video's first frame: crop it to "
                "that shape, or disconnect it."
            )


def _check_parts(job: Job) -> None:
    """A part must not read what another part would have written."""
    for character in job.inputs.cast:
        part_indices = {0} if job.schedule.prefix_frame_count else set()
        for part_index, windows in enumerate(job.parts):
            shots = [job.shots[window.shot_index] for window in windows]
            if any(character.name in shot.names and shot.subject is None for shot in shots):
                part_indices.add(part_index)
        if len(part_indices) > 1 and not character.subject.bank.is_frozen:
            owner = f"The bank of @{character.name}" if character.name else "The bank"
            raise ValueError(
                f"{owner} grows from scene to scene, so the film cannot be divided into parts. "
                f"Freeze it: set Memory Bank's threshold to {MAX_THRESHOLD:g}."
            )


def _check_memory(job: Job) -> None:
    for stage in _list_stages(job):
        check_has_no_memory(stage.guider.model_options)
    if job.inputs.strength:
        check_schedule_reads(job.settings, (stage.sigmas.tolist() for stage in job.inputs.stages))


def _check_sources(job: Job) -> None:
    schedule = job.schedule
    for name, frames, is_source in job.timed_inputs:
        # ComfyUI's nodes round a video's length down to the VAE's stride.
        if is_source and frames.stop + schedule.compression.stride <= schedule.frame_count:
            raise ValueError(
                f"The {name} has {frames.stop} frames, but the video has {schedule.frame_count}, "
                "and each window follows its own part of it. ComfyUI's nodes cut it to their "
                f"length: set that length to {schedule.compression.round_up(schedule.frame_count)} "
                "with a video as long, and this sampler's window_frames to "
                f"{schedule.window_length}. Or lower seconds to {frames.stop / schedule.fps:.2f}."
            )


def _list_single_window_keys(cond: Cond, job: Job) -> list[str]:
    keys = {"control": "Apply ControlNet"} | job.spec.single_window_keys
    names = [name for key, name in keys.items() if cond.get(key) is not None]
    # A mask of one frame, or an area over all frames, is the same at any time.
    mask = cond.get("mask")
    if mask is not None and mask.ndim > 2 and (mask != mask[..., :1, :, :]).any():
        names.append("a conditioning mask that changes over time")
    # ("percentage", duration, height, width, start, y, x)
    area = list(cond.get("area") or ())
    if len(area) == 7 and (area[1] < 1 or area[4] > 0):
        names.append("ConditioningSetAreaPercentageVideo over part of the clip")
    return names


def _check_single_window_inputs(job: Job) -> None:
    for stage in _list_stages(job):
        names = find_timed_patches(stage.guider, job.first_window)
        if job.inputs.graph is not None:
            names += sorted(TRACK_NODES & job.inputs.graph.list_conditioning_nodes())
        for conds in get_conds(stage.guider).values():
            for cond in conds:
                names += _list_single_window_keys(cond, job)
        if names:
            raise ValueError(
                f"The graph uses {names[0]}, which describes one clip and cannot be sliced for "
                f"later windows. Remove it, or lower seconds to "
                f"{job.schedule.window_length / job.schedule.fps:.2f}."
            )
