"""`temporal-id report`: verdicts, identity and motion metrics for any video."""

from argparse import Namespace
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor
from tqdm import tqdm

from ...core.evaluation.cast_report import CastReport
from ...core.evaluation.report import format_row
from ...core.evaluation.shot_list import ShotList
from ...core.identity.encoder import Identity, IdentityEncoder
from ...core.identity.matching import Gallery
from ...core.image_ops import quantize_image
from ...core.memory.bank_file import load_bank
from ...core.video.reader import open_video
from ...core.video.shots import normalize_name
from ..encoders import load_encoder
from ..files import read_image, read_mask, resolve_output_path


class CharacterSource(NamedTuple):
    """A bank's path, or else images with their masks."""

    bank_path: Path | None
    images: list[Tensor]
    masks: list[Tensor]

    def build_gallery(self, encoder: IdentityEncoder) -> Gallery:
        if self.bank_path:
            return load_bank(self.bank_path, encoder).gallery
        return Gallery(Identity.from_images(encoder, self.images, self.masks).references)


def _read_characters(args: Namespace) -> dict[str, CharacterSource]:
    """Return each character's source, by name. `--reference` and `--bank` have an empty name."""
    if args.mask and not args.reference:
        raise ValueError(
            "--mask applies to --reference images. A bank has its own masks, and a --character's "
            "image is masked by its transparency."
        )
    if not args.characters:
        images, masks = list(map(read_image, args.reference)), list(map(read_mask, args.mask))
        return {"": CharacterSource(args.bank, images, masks)}
    sources = {}
    for text, *files in args.characters:
        paths = list(map(Path, files))
        has_bank = any(path.suffix.lower() == ".safetensors" for path in paths)
        if not paths or (has_bank and len(paths) > 1):
            raise ValueError(
                f"--character {text} has {len(paths)} files. Give a name, and then one bank or "
                "any number of images: --character anna anna.png"
            )
        if (name := normalize_name(text)) in sources:
            raise ValueError(f"--character has @{name} twice. List its images after one name.")
        images = [] if has_bank else list(map(read_image, paths))
        sources[name] = CharacterSource(paths[0] if has_bank else None, images, [])
    return sources


@torch.inference_mode()
def run(args: Namespace) -> str:
    sources = _read_characters(args)
    stem = f"{args.video.stem}-report"
    plot_path = resolve_output_path(
        args.plot, stem, overwrite=args.overwrite, option="--plot", suffix=".png"
    )
    shot_list = ShotList.from_plan(args.plan.read_bytes(), str(args.plan)) if args.plan else None
    with open_video(args.video) as video:
        if shot_list:
            shot_list.check_inputs(sources, video.seconds)
        encoder = load_encoder(
            args.encoder, args.face_model, args.clip, args.detector, args.segmenter
        )
        galleries = {name: source.build_gallery(encoder) for name, source in sources.items()}
        frame_count = round(video.seconds * video.fps) if video.seconds else None
        frames = tqdm(video, total=frame_count, unit="frame", disable=None, leave=False)
        report = CastReport.from_frames(
            encoder, galleries, ((f.time, f.pixels) for f in frames), args.sample_rate, shot_list
        )
    Image.fromarray(quantize_image(report.plot()).numpy()).save(plot_path)
    if args.json:
        return report.to_json()
    return f"{report.format_summary()}\n{format_row('Plot', str(plot_path))}"
