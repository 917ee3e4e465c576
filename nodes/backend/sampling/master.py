"""The samplers' VIDEO and LATENT outputs: the film, its shots, and its latents with their cuts."""

import uuid
import weakref
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import comfy.utils
import folder_paths
from comfy_api.latest import InputImpl
from torch import Tensor

from ....core.video.latents import Latents, build_scene_layout, concatenate_latents, decode_scenes
from ....core.video.remux import Segment, join_segments
from ....core.video.schedule import Window, WindowSchedule
from ....core.video.writer import open_video_writer
from ..compat import decode_seeded
from ..layouts import nest_streams, split_streams
from .audio import AudioCodec

# The key of a LATENT's `SceneLayout`. ComfyUI's latent nodes pass unknown keys on.
SCENE_LAYOUT_KEY = "temporal_id_scenes"


class TemporaryPath(str):
    """A path whose file is deleted with its last reference. Trimmed copies of a VIDEO share it."""

    def __init__(self, path: str) -> None:
        weakref.finalize(self, _delete_file, Path(path))


def _delete_file(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def _create_temporary_path(directory: Path) -> TemporaryPath:
    return TemporaryPath(str(directory / f"temporal_id_{uuid.uuid4().hex}.mp4"))


# The latest run's video stays on disk even if it is unfinished.
_latest_paths: list[TemporaryPath] = []

_VIDEO_METHODS = frozenset(x for x in vars(InputImpl.VideoFromFile) if not x.startswith("__"))


class ShotVideo(InputImpl.VideoFromFile):
    """The frames `start` to `end` of a film, copied to a file of their own at their first use.

    A trimmed VIDEO would need no file, but Save Video encodes every trim again.
    """

    def __init__(self, film_path: TemporaryPath, fps: float, start: int, end: int) -> None:
        self._film_path, self._fps = film_path, fps
        self._pending: Segment | None = Segment(Path(film_path), start, end)
        self._shot_path = _create_temporary_path(Path(film_path).parent)
        super().__init__(self._shot_path)

    def __getattribute__(self, name: str) -> Any:
        if name in _VIDEO_METHODS and self._pending:
            join_segments([self._pending], self._fps, Path(self._shot_path))
            self._pending = None
        return super().__getattribute__(name)


class FilmWriter:
    """Streams a film to a temporary file. `shot_starts` are ascending frame indices, from 0.

    An exception or an interrupt still leaves a playable file of what was written.
    """

    def __init__(
        self,
        fps: float,
        size: tuple[int, int],
        sample_rate: int | None,
        quality: str,
        shot_starts: Sequence[int],
    ) -> None:
        self.directory = Path(folder_paths.get_temp_directory())
        self._path = _create_temporary_path(self.directory)
        self.video = InputImpl.VideoFromFile(self._path)
        self._fps, self._shot_starts, self._frame_count = fps, shot_starts, 0
        self._writer = open_video_writer(
            Path(self._path), fps, *size, sample_rate, quality, frozenset(shot_starts)
        )
        self._exit_stack = ExitStack()

    def __enter__(self) -> Self:
        _latest_paths[:] = [self._path]
        self.directory.mkdir(parents=True, exist_ok=True)
        self._write_chunk = self._exit_stack.enter_context(self._writer)
        return self

    def __exit__(self, *exception: Any) -> None:
        self._exit_stack.__exit__(*exception)

    def write_chunk(self, frames: Tensor, waveform: Tensor | None = None) -> None:
        self._write_chunk(frames, waveform)
        self._frame_count += len(frames)

    @property
    def shot_videos(self) -> list[InputImpl.VideoFromFile]:
        """One VIDEO for each shot that has frames. Read it after the writer is closed."""
        starts = sorted({start for start in self._shot_starts if start < self._frame_count})
        if len(starts) == 1:
            return [self.video]
        ranges = pairwise([*starts, self._frame_count])
        return [ShotVideo(self._path, self._fps, start, end) for start, end in ranges]


def build_latent_output(
    schedule: WindowSchedule,
    results: Sequence[tuple[Window, Latents]],
    audio_codec: AudioCodec | None,
) -> dict[str, Any]:
    """Return the LATENT of the consecutive windows in `results`."""
    latents = concatenate_latents(schedule, results)
    streams = [latents.video]
    if audio_codec and latents.audio is not None:
        streams.append(audio_codec.to_model_layout(latents.audio))
    layout = build_scene_layout(schedule, results)
    return {"samples": nest_streams(streams), SCENE_LAYOUT_KEY: layout}


def decode_film(latent: dict[str, Any], vae: Any) -> Tensor:
    """Return the frames [frame, y, x, rgb] of a LATENT from `build_latent_output`."""
    if SCENE_LAYOUT_KEY not in latent:
        raise ValueError(
            "samples does not record its cuts: it is not a long-video sampler's latent, or a node "
            "in between kept only its values. Connect the sampler's latent, or use VAE Decode."
        )
    layout, video = latent[SCENE_LAYOUT_KEY], split_streams(latent["samples"])[0]
    if video.shape[:2] != (1, vae.latent_channels):
        raise ValueError(
            f"samples has the shape {list(video.shape)}, but must be one video with vae's "
            f"{vae.latent_channels} channels. Connect the model's video VAE."
        )
    frame_count = sum(layout.frame_counts)
    progress = comfy.utils.ProgressBar(frame_count)
    images, position = Tensor(), 0
    for frames in decode_scenes(video, layout, partial(decode_seeded, vae)):
        if not position:
            images = frames.new_empty(frame_count, *frames.shape[1:], device="cpu")
        images[position : position + len(frames)] = frames
        position += len(frames)
        progress.update_absolute(position)
    return images
