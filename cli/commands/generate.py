"""`temporal-id generate`: a long video from a Wan checkpoint and images of a character."""

import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from tqdm import tqdm

from ...core.adapter.adapter import Adapter
from ...core.adapter.file import load_adapter
from ...core.background import TaskQueue
from ...core.freeinit.settings import FreeInitSettings
from ...core.identity.encoder import Identity
from ...core.identity.preview import format_diagnostics
from ...core.identity.references import composite_on_gray
from ...core.image_ops import center_crop_and_resize
from ...core.memory.bank import Subject
from ...core.memory.bank_file import load_bank
from ...core.memory.cast import create_cast
from ...core.memory.settings import AUTO_SETTINGS
from ...core.pipeline import GenerationOptions, VideoChunk, generate_video
from ...core.video.schedule import WindowSchedule, build_schedule
from ...core.video.writer import open_video_writer
from ...demo.weights import ADAPTER_FILE
from ..diffusers_backend.adapter import apply_adapter
from ..diffusers_backend.backend import DiffusersBackend, Job
from ..diffusers_backend.models import (
    DEMO,
    SamplingConfig,
    WanModel,
    get_default_sampling_config,
    load_model,
)
from ..encoders import load_encoder
from ..files import read_image, read_mask, resolve_output_path


@dataclass(frozen=True)
class GenerationRun:
    model: WanModel
    job: Job
    schedule: WindowSchedule
    subject: Subject
    options: GenerationOptions
    adapters: Sequence[Adapter] = ()
    adapter_strength: float = 1.0

    @contextmanager
    def generate_chunks(self) -> Iterator[Iterator[VideoChunk]]:
        """Validate the job on entry, and yield an iterator that samples each chunk on demand."""
        backend = DiffusersBackend(self.model, self.job)
        subject = self.subject if self.job.strength or self.options.max_retries else None
        with ExitStack() as stack:
            identity, experts = self.subject.identity, self.model.experts
            for adapter in self.adapters:
                stack.enter_context(
                    apply_adapter(experts, adapter, identity, self.adapter_strength)
                )
            step_count = self.schedule.window_count * backend.count_steps()
            backend.on_step = stack.enter_context(tqdm(total=step_count, unit="step")).update
            yield generate_video(backend, self.schedule, create_cast(subject), self.options)


def prepare_generation(args: Namespace, *, start_from_reference: bool = False) -> GenerationRun:
    """Validate the arguments, and then load the models."""
    images, masks = list(map(read_image, args.reference)), list(map(read_mask, args.mask))
    start_image = read_image(args.start_image) if args.start_image else None
    defaults = get_default_sampling_config(args.model)
    overrides = args.height, args.width, args.window, args.steps, args.cfg, args.fps
    config = SamplingConfig._make(
        default if value is None else value
        for value, default in zip(overrides, defaults, strict=True)
    )
    schedule = build_schedule(args.seconds, config.fps, config.window, args.overlap)
    settings = replace(AUTO_SETTINGS, capture=args.capture)
    freeinit = FreeInitSettings(passes=args.freeinit)
    options = GenerationOptions(args.max_retries, args.color_correction)
    adapters = [load_adapter(ADAPTER_FILE if x == DEMO else Path(x)) for x in args.adapter]

    encoder = load_encoder(args.encoder, args.face_model, args.clip, args.detector, args.segmenter)
    if args.bank:
        subject = Subject(load_bank(args.bank, encoder), encoder)
    else:
        subject = Subject.from_identity(Identity.from_images(encoder, images, masks))
        print(*format_diagnostics(subject.identity), sep="\n", file=sys.stderr)
    model = load_model(args.model, config.height * config.width)
    if start_image is not None:
        start_image = composite_on_gray(start_image)
    elif model.needs_start_image or start_from_reference:
        start_image = composite_on_gray(images[0]) if images else subject.bank.detections[0].image
    if start_image is not None:
        start_image = center_crop_and_resize(start_image, config.height, config.width)
    config = config._replace(window=schedule.window_length)
    job = Job(
        args.prompt,
        config,
        args.negative,
        args.seed,
        args.strength,
        settings,
        start_image,
        freeinit,
    )
    return GenerationRun(model, job, schedule, subject, options, adapters, args.adapter_strength)


@torch.inference_mode()
def run(args: Namespace) -> Path:
    path = resolve_output_path(args.output, "video", overwrite=args.overwrite)
    generation = prepare_generation(args)
    config = generation.job.config
    with (
        generation.generate_chunks() as chunks,
        open_video_writer(
            path, config.fps, config.height, config.width, quality=args.quality
        ) as write,
        TaskQueue() as tasks,
    ):
        for chunk in chunks:
            tasks.wait()
            tasks.submit(partial(write, chunk.frames))
            # The frames are freed as soon as they are encoded.
            del chunk
    return path
