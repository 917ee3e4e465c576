"""Loads a job's pinned takes, and records each take that it finishes."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import folder_paths
from torch import Tensor

from ....core.background import TaskQueue
from ....core.pipeline import PinnedTake, VideoChunk
from ....core.video.latents import Latents
from ....core.video.redo import check_shot_number, parse_pins
from ....core.video.takes import (
    TakeHeader,
    compute_take_id,
    find_shot,
    fit_pinned_shots,
    get_layout,
    measure_extent,
    pin_take,
    save_manifest,
)
from ....core.video.window_cache import CachedBackend, WindowCache
from .job import Job
from .window_cache import get_cache_directory


def get_take_directory() -> Path:
    return Path(folder_paths.get_system_user_directory("temporal_id"), "takes")


def _get_family(job: Job) -> str:
    return type(job.spec.model.latent_format).__name__


class Takes:
    """`job` has a schedule that fits the pinned takes. `pinned` is by shot index."""

    def __init__(self, job: Job) -> None:
        self.job, self._shot_digests = job, [shot.digest for shot in job.shots]
        self.pinned: dict[int, PinnedTake] = {}
        self._pinned_ids: dict[int, str] = {}
        self.notices: list[str] = []
        # The unfinished take.
        self._latents: list[Latents] = []
        self._window_keys: list[str] = []
        self._boundary_frame: Tensor | None = None
        self._written_schedule, self._headers = job.schedule, dict[int, TakeHeader]()
        for shot_index, take_id in parse_pins(job.inputs.pin_text):
            self._load_take(shot_index, take_id)
        # A second pass's source decides every frame.
        if self._headers and job.inputs.footage.source is None:
            extents = {index: header.extent for index, header in self._headers.items()}
            self.job = replace(job, schedule=fit_pinned_shots(job.schedule, extents))
        for shot_index in self._headers:
            self._check_take(shot_index)

    def record_chunk(
        self, chunk: VideoChunk, backend: CachedBackend | None, tasks: TaskQueue
    ) -> str | None:
        """Return the take's id at its last window, if it can be pinned."""
        request = chunk.request
        assert request is not None
        assert chunk.latents is not None
        shot_index = request.window.shot_index
        if shot_index in self.pinned and not request.take_index:
            return self._pinned_ids[shot_index]
        if backend is None:
            return None

        windows = self.job.shot_windows[shot_index]
        if request.window == windows[0]:
            self._latents, self._window_keys = [], []
            overlap_frames = request.overlap_frames
            self._boundary_frame = None if overlap_frames is None else overlap_frames[-1]
        self._latents.append(chunk.latents)
        self._window_keys.append(backend.get_key(request))
        if request.window != windows[-1]:
            return None
        layout = get_layout(windows)
        take_id = compute_take_id(layout, self._latents)
        extent = measure_extent(self._written_schedule, windows)
        header = TakeHeader(shot_index, self._shot_digests, _get_family(self.job), layout, extent)
        write = partial(save_manifest, take_id, header, self._window_keys, self._boundary_frame)
        tasks.submit(partial(backend.run_write, write))
        return take_id

    def _load_take(self, named_index: int, take_id: str) -> None:
        job = self.job
        header, take = pin_take(take_id, WindowCache(get_cache_directory()), get_take_directory())
        if (shot_index := find_shot(header, self._shot_digests, named_index)) is None:
            raise ValueError(
                f"The shot of the pinned take {take_id}, which was shot {header.shot_index + 1}, "
                "is no longer in prompts. Restore its text, or remove the take from pin."
            )
        if shot_index != named_index:
            self.notices.append(f"The pinned shot {named_index + 1} is now shot {shot_index + 1}.")
        check_shot_number("pin", shot_index + 1, job.schedule)
        if self._pinned_ids.get(shot_index, take_id) != take_id:
            raise ValueError(f"pin gives shot {shot_index + 1} two takes. Keep one.")
        if self._shot_digests[shot_index] != header.shot_digests[header.shot_index]:
            self.notices.append(f"Shot {shot_index + 1} is pinned, so its new prompt is not used.")
        self._headers[shot_index] = header
        self.pinned[shot_index], self._pinned_ids[shot_index] = take, take_id

    def _check_take(self, shot_index: int) -> None:
        job, header, take = self.job, self._headers[shot_index], self.pinned[shot_index]
        check_shot_number("pin", shot_index + 1, job.schedule)
        windows, take_id = job.shot_windows[shot_index], self._pinned_ids[shot_index]
        if any(window.index in job.variations for window in windows):
            self.notices.append(f"Shot {shot_index + 1} is pinned, so redo does not change it.")
        layout = get_layout(windows)
        first_window, shape = job.first_window, take.latents[0].video.shape
        stride = job.inputs.vae.spacial_compression_encode()
        if header.model_family != _get_family(job):
            reason = f"it was made with a model whose latents are {header.model_family}"
        elif (size := (stride * shape[3], stride * shape[4])) != job.size:
            reason = f"it is {size[1]}x{size[0]}, and the video is {job.size[1]}x{job.size[0]}"
        elif shape[2] != first_window.shape[2]:
            reason = f"its windows have {first_window.compression.count_frames(shape[2])} frames"
        elif bool(header.layout[0][1]) != bool(layout[0][1]):
            reason = "one of the two begins with a cut, and the other continues the previous shot"
        elif len(header.layout) < len(layout):
            reason = f"it has {len(header.layout)} windows, and the shot needs {len(layout)}"
        elif header.layout[: len(layout)] != layout:
            reason = "its windows have another overlap"
        else:
            return
        raise ValueError(
            f"The pinned take {take_id} does not fit shot {shot_index + 1}: {reason}. Undo that "
            "change, or remove the take from pin."
        )
