"""Encodes training videos with the frozen models, and caches the results on disk.

Each video has a directory, which is complete once its `index` file exists.
"""

import hashlib
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch import Tensor
from tqdm import tqdm

from ...core.adapter.conditioning import compute_box_landmarks, crop_detail_input
from ...core.adapter.losses import warp_frame
from ...core.attention.layout import get_token_grid
from ...core.identity.alignment import CROP_SIZE, crop_aligned_faces
from ...core.identity.detection import Detection
from ...core.identity.encoder import IdentityEncoder
from ...core.identity.faces import MAX_FACES, Face, is_same_face
from ...core.image_ops import Box, quantize_image, resize
from ...core.memory.selection import crop_anchor_to_frame, find_subject_tokens
from ...core.serialization import FileFormat
from ...core.wan import PATCH, TIME_STRIDE
from ..diffusers_backend.models import WanModel
from .videos import read_caption, read_windows

FORMAT = FileFormat(kind="training cache", version=1)
# The file keys of the fields of Reference and Clip, in order.
REFERENCE_KEYS = "tokens", "crop", "still", "subject"
CLIP_KEYS = "latents", "warped", "landmarks", "faces"
# In windows. Further from a clip, the scene and the subject's appearance often differ.
MAX_REFERENCE_DISTANCE = 4
# Part of the cache key. Increment it when the reader returns other frames for the same file.
READER_VERSION = 2


class Reference(NamedTuple):
    """One frame, encoded as the inputs of the two streams and as an anchor for other clips."""

    semantic_tokens: Tensor
    detail_crop: Tensor
    anchor_latent: Tensor
    subject_tokens: Tensor


class Clip(NamedTuple):
    """`landmarks` and `faces` are of each latent's last frame. Landmarks are NaN with no face."""

    latents: Tensor
    warped_latents: Tensor
    landmarks: Tensor
    faces: Tensor


class CacheEntry(NamedTuple):
    """A window of a video, and the other windows whose references show the same subject."""

    directory: Path
    window_index: int
    reference_indices: list[int]

    def load_clip(self) -> Clip:
        tensors, _ = FORMAT.load(self.directory / f"{self.window_index}.clip")
        return Clip._make(tensors[key] for key in CLIP_KEYS)

    def load_reference(self, index: int) -> Reference:
        tensors, _ = FORMAT.load(self.directory / f"{index}.reference")
        return Reference._make(tensors[key] for key in REFERENCE_KEYS)

    def load_text(self) -> Tensor:
        return FORMAT.load(self.directory / "index")[0]["text"]


@dataclass(frozen=True)
class TrainingCache:
    """`models_key` identifies `model` and `encoder`, so that other models get other directories."""

    root: Path
    model: WanModel
    encoder: IdentityEncoder
    models_key: str
    frame_count: int
    fps: float
    max_size: int

    @torch.no_grad()
    def encode_videos(
        self, videos: Sequence[Path], accelerator: Accelerator
    ) -> dict[Path, list[CacheEntry]]:
        """Return each usable video's entries, and log the others. Processes divide the work."""
        results = []
        shard = videos[accelerator.process_index :: accelerator.num_processes]
        for video in tqdm(shard, "encoding", unit="video", disable=not accelerator.is_main_process):
            try:
                directory = self._get_directory(video)
                if not (directory / "index").exists():
                    self._encode_video(video, directory)
                rows = FORMAT.read_fields(directory / "index")["entries"]
                results.append((video, [CacheEntry(directory, *row) for row in rows]))
            except (ValueError, OSError) as error:
                # An error in writing the cache would recur for every video.
                if (
                    isinstance(error, OSError)
                    and Path(error.filename or "/").parent != video.parent
                ):
                    raise
                tqdm.write(f"Skipped {video}: {error}", sys.stderr)
        entries = dict(gather_object(results))
        return {video: entries[video] for video in videos if video in entries}

    @property
    def _size_multiple(self) -> int:
        return PATCH * self.model.spatial_stride

    def _get_directory(self, video: Path) -> Path:
        stat = video.stat()
        key: list[Any] = [video.resolve().as_posix(), stat.st_size, stat.st_mtime_ns]
        key += read_caption(video), self.models_key, self.frame_count, self.fps, self.max_size
        key += self._size_multiple, READER_VERSION
        return self.root / hashlib.sha256(ascii(key).encode()).hexdigest()[:20]

    def _encode_video(self, video: Path, directory: Path) -> None:
        """Encode one window at a time. Raise ValueError if the video is unusable."""
        directory.mkdir(parents=True, exist_ok=True)
        faces: dict[int, Face | None] = {}
        clip_indices, total_frames = [], 0
        windows = read_windows(
            video, self.frame_count, self.fps, self.max_size, self._size_multiple
        )
        for index, frames in enumerate(windows):
            total_frames += len(frames)
            # The reference is the frame that is furthest from the other windows.
            is_full = len(frames) == self.frame_count
            frame = frames[self.frame_count // 2 if is_full else -1]
            try:
                detection = self.encoder.detect_subject(frame, allow_rotation=False)
            except ValueError:
                continue
            faces[index] = detection.face
            reference = self._encode_reference(detection, *frames.shape[1:3])
            _save_tensors(directory / f"{index}.reference", REFERENCE_KEYS, reference)
            if is_full:
                clip_indices.append(index)
                _save_tensors(
                    directory / f"{index}.clip", CLIP_KEYS, self._encode_clip(frames, detection)
                )
        if total_frames <= self.frame_count:
            raise ValueError(
                f"It has {total_frames} frames at {self.fps:g} fps, and needs more than --window "
                f"({self.frame_count}), because references come from outside the window."
            )
        rows = [(i, indices) for i in clip_indices if (indices := _find_references(i, faces))]
        if not rows:
            raise ValueError("No two windows of it show the same subject.")
        text = self.model.encode_prompt(read_caption(video))
        FORMAT.save(directory / "index", {"text": text}, {"entries": rows})

    def _encode_reference(self, detection: Detection, height: int, width: int) -> Reference:
        image, mask = crop_anchor_to_frame(detection, height, width)
        latent = self.model.vae.encode(image[None])
        return Reference(
            self.encoder.compute_tokens(detection).half(),
            quantize_image(crop_detail_input(detection, use_face=True)),
            latent.half(),
            find_subject_tokens(mask, *get_token_grid(latent.shape)),
        )

    def _encode_clip(self, frames: Tensor, detection: Detection) -> Clip:
        """`detection` is the detection in the middle frame."""
        mask = resize(detection.mask, *frames.shape[1:3]) > 0.5
        warped, masks = warp_frame(frames, len(frames) // 2, mask)
        last_frames, last_masks = frames[::TIME_STRIDE], masks[::TIME_STRIDE]
        landmarks = torch.full((len(last_frames), 5, 2), torch.nan)
        faces = torch.zeros(len(last_frames), CROP_SIZE, CROP_SIZE, 3)
        for i, frame in enumerate(last_frames):
            if (points := self._find_landmarks(frame, last_masks[i], detection)) is not None:
                landmarks[i], faces[i] = points, crop_aligned_faces(frame[None], points[None])[0]
        latents, warped_latents = (self.model.vae.encode(x)[0].half() for x in (frames, warped))
        return Clip(latents, warped_latents, landmarks, quantize_image(faces))

    def _find_landmarks(self, frame: Tensor, mask: Tensor, detection: Detection) -> Tensor | None:
        """Return the landmarks of the subject's face, or of its box if there is no face model."""
        if self.encoder.faces is None:
            return compute_box_landmarks(Box.from_mask(mask)) if mask.any() else None
        if detection.face is None:
            return None
        model = self.encoder.faces
        faces = [model.embed_face(frame, face) for face in model.detect_faces(frame)[:MAX_FACES]]
        return next((face.landmarks for face in faces if is_same_face(face, detection.face)), None)


def summarize_entries(entries_by_video: dict[Path, list[CacheEntry]]) -> str:
    """Return the clip count and a checksum that moving or copying the videos does not change."""
    rows = []
    for video, entries in entries_by_video.items():
        source = video.name, video.stat().st_size, read_caption(video)
        rows += [(*source, entry.window_index, entry.reference_indices) for entry in entries]
    return f"{len(rows)} ({hashlib.sha256(ascii(rows).encode()).hexdigest()[:8]})"


def _find_references(index: int, faces: dict[int, Face | None]) -> list[int]:
    """Return nearby windows with a matching face. A video with no faces has one subject."""
    nearby = [i for i in faces if 0 < abs(i - index) <= MAX_REFERENCE_DISTANCE]
    if (face := faces[index]) is None:
        return [] if any(faces.values()) else nearby
    return [i for i in nearby if (other := faces[i]) is not None and is_same_face(face, other)]


def _save_tensors(path: Path, keys: Sequence[str], tensors: Sequence[Tensor]) -> None:
    FORMAT.save(path, dict(zip(keys, tensors, strict=True)), {})
