"""`temporal-id demo`: the embedded model with memory off and on, side by side."""

from argparse import Namespace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor
from tqdm import tqdm

from ...core.identity.encoder import Identity
from ...core.memory.bank import Subject
from ...core.memory.cast import create_cast
from ...core.pipeline import generate_video
from ...core.video.schedule import build_schedule
from ...core.video.writer import open_video_writer
from ...demo.world.references import render_reference_image
from ..diffusers_backend.backend import DiffusersBackend, Job
from ..diffusers_backend.models import DEMO_SAMPLING_CONFIG, load_demo
from ..encoders import load_encoder
from ..files import resolve_output_path

TITLES = ("reference", "memory off", "memory on")
ZOOM = 3
BANNER_HEIGHT = 32


def _render_banner(width: int) -> Tensor:
    image = Image.new("RGB", (width, BANNER_HEIGHT), "#1a1420")
    for i, title in enumerate(TITLES):
        center = (i + 0.5) * width / len(TITLES), BANNER_HEIGHT / 2
        ImageDraw.Draw(image).text(center, title, font=ImageFont.load_default(20), anchor="mm")
    return torch.from_numpy(np.array(image)) / 255


def _compose_panels(banner: Tensor, *videos: Tensor) -> Tensor:
    row = rearrange(torch.cat(torch.broadcast_tensors(*videos), dim=2), "t y x c -> t c y x")
    row = rearrange(F.interpolate(row, scale_factor=ZOOM, mode="bicubic"), "t c y x -> t y x c")
    return torch.cat([banner.expand(len(row), -1, -1, -1), row], dim=1)


@torch.inference_mode()
def run(args: Namespace) -> Path:
    path = resolve_output_path(args.output, "demo", overwrite=args.overwrite)
    model = load_demo()
    encoder = load_encoder(args.encoder, detector=args.detector, segmenter=args.segmenter)
    config = DEMO_SAMPLING_CONFIG
    schedule = build_schedule(args.seconds, config.fps, config.window)
    image = render_reference_image(args.character)
    subject = Subject.from_identity(Identity.from_images(encoder, [image]))

    # Both videos start from the reference image, so that the memory is the only difference.
    job = Job(args.prompt, config, seed=args.seed, strength=args.strength, start_image=image)
    baseline_chunks = generate_video(DiffusersBackend(model, job), schedule)
    memory_chunks = generate_video(DiffusersBackend(model, job), schedule, create_cast(subject))
    pairs = zip(baseline_chunks, memory_chunks, strict=True)
    height, width = BANNER_HEIGHT + ZOOM * config.height, len(TITLES) * ZOOM * config.width
    banner = _render_banner(width)
    with open_video_writer(path, config.fps, height, width) as write:
        for baseline, with_memory in tqdm(pairs, total=schedule.window_count, unit="window"):
            write(_compose_panels(banner, image, baseline.frames, with_memory.frames))
    return path
