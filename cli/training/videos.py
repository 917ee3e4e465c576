"""Finds training videos, and reads their captions and frames."""

import codecs
import itertools
import math
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from ...core.image_ops import Box, resize
from ...core.video.reader import open_video, resample_frames

SUFFIXES = (
    ".3gp .avi .flv .gif .m2ts .m4v .mkv .mov .mp4 .mpeg .mpg .mts .ogv .ts .webm .wmv".split()
)


def find_videos(directory: Path) -> list[Path]:
    """Search recursively, skipping hidden paths such as macOS's `._` metadata files."""
    if not directory.is_dir():
        raise ValueError(f"{directory} is not a directory. Give the one with the videos.")
    videos = [
        path
        for path in directory.rglob("*")
        if path.suffix.lower() in SUFFIXES
        and not path.is_dir()
        and not any(part.startswith(".") for part in path.relative_to(directory).parts)
    ]
    if not videos:
        raise ValueError(f"{directory} contains no videos ({', '.join(SUFFIXES)}).")
    return sorted(videos, key=Path.as_posix)


def read_caption(video: Path) -> str:
    """Return the video's sidecar text file as one line, or an empty string if there is none."""
    candidates = (video.with_suffix(suffix) for suffix in (".txt", ".TXT", f"{video.suffix}.txt"))
    raw = next((path.read_bytes() for path in candidates if path.is_file()), b"")
    is_utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError("Its caption is not Unicode text. Save that as UTF-8.") from error
    return " ".join(unicodedata.normalize("NFC", text).split())


def read_windows(
    path: Path, frame_count: int, fps: float, max_size: int, size_multiple: int
) -> Iterator[Tensor]:
    """Yield windows [frame, y, x, rgb] of `frame_count` frames. The last may be shorter.

    Frames keep their aspect ratio, have at most `max_size`² pixels, and are cropped to a multiple
    of `size_multiple`.
    """
    with open_video(path) as video:
        scale = min(1.0, max_size / math.sqrt(video.height * video.width))
        height, width = round(scale * video.height), round(scale * video.width)
        if min(height, width) < 2 * size_multiple:
            raise ValueError(f"At {width}x{height} pixels, it is too small.")
        extra_y, extra_x = height % size_multiple, width % size_multiple
        box = Box(extra_y // 2, extra_x // 2, height - extra_y, width - extra_x)
        frames = (box.crop(resize(x.image, height, width)) for x in resample_frames(video, fps))
        yield from map(torch.stack, itertools.batched(frames, frame_count))
