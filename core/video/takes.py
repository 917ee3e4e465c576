"""Takes: a shot's windows under a short id. A pinned take is copied out of the window cache."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from ..pipeline import PinnedTake
from ..serialization import FileFormat
from .latents import Latents
from .schedule import ShotBoundary, Window, WindowSchedule
from .window_cache import WindowCache, compute_digest

FORMAT = FileFormat(kind="take", version=1)
ID_LENGTH = 8


class TakeExtent(NamedTuple):
    """In frames: the shot's length as written, how late its take began, and the take's length."""

    written_length: int
    delay: int
    length: int


class TakeHeader(NamedTuple):
    """`shot_digests` identify the texts of the film's shots. `layout` is from `get_layout`."""

    shot_index: int
    shot_digests: list[str]
    model_family: str
    layout: list[list[int]]
    extent: TakeExtent


def find_shot(header: TakeHeader, shot_digests: list[str], named_index: int) -> int | None:
    """Return the index that the take's shot has now, or None if it is gone or ambiguous."""
    digest = header.shot_digests[header.shot_index]
    matches = [index for index, other in enumerate(shot_digests) if other == digest]
    if named_index in matches and named_index != header.shot_index:
        return named_index
    if len(matches) == header.shot_digests.count(digest):
        return matches[header.shot_digests[: header.shot_index].count(digest)]
    matcher = SequenceMatcher(None, header.shot_digests, shot_digests, autojunk=False)
    for _, old_start, old_end, start, end in matcher.get_opcodes():
        # A run of shots that is unchanged, or that was edited in place.
        if old_start <= header.shot_index < old_end and old_end - old_start == end - start:
            return start + header.shot_index - old_start
    return None


def measure_extent(written: WindowSchedule, windows: Sequence[Window]) -> TakeExtent:
    """Return the extent of one shot's `windows`, given the schedule as the user wrote it."""
    start, end = _get_written_range(written, windows[0].shot_index)
    first_frame = windows[0].start + windows[0].overlap
    return TakeExtent(end - start, first_frame - start, windows[-1].end - first_frame)


def fit_pinned_shots(written: WindowSchedule, extents: Mapping[int, TakeExtent]) -> WindowSchedule:
    """Give each pinned shot its take's exact length, unless the user changed its duration.

    Otherwise an edit before it would move its ends, which round to frames and to windows.
    """
    end_boundary = ShotBoundary(written.frame_count, cut=True)
    boundaries = [
        *(x for x in written.shot_boundaries if x.frame < end_boundary.frame),
        end_boundary,
    ]
    for index, extent in sorted(extents.items()):
        start, end = _get_written_range(written, index)
        if abs(end - start - extent.written_length) > 1:
            continue
        boundary, is_first = boundaries[index], index == written.windows[0].shot_index
        if not (boundary.cut or boundary.is_exact or is_first):
            frame = max(start + extent.delay, boundaries[index - 1].frame + 1)
            boundaries[index] = boundary._replace(frame=frame, is_exact=True)
        first_frame = max(boundaries[index].frame, written.prefix_frame_count)
        shift = first_frame + extent.length - boundaries[index + 1].frame
        # Later scenes keep their lengths. A shot that continues this one absorbs the difference.
        stop = len(boundaries) if boundaries[index + 1].cut else index + 2
        for later in range(index + 1, stop):
            boundaries[later] = boundaries[later]._replace(frame=boundaries[later].frame + shift)
        boundaries[index + 1] = boundaries[index + 1]._replace(is_exact=True)
    return replace(written, frame_count=boundaries[-1].frame, shot_boundaries=boundaries[:-1])


def _get_written_range(schedule: WindowSchedule, shot_index: int) -> tuple[int, int]:
    frames = [boundary.frame for boundary in schedule.shot_boundaries]
    return frames[shot_index], min([*frames[shot_index + 1 :], schedule.frame_count])


def get_layout(windows: Sequence[Window]) -> list[list[int]]:
    """Return each window's start, from the first window's, and its overlap."""
    return [[window.start - windows[0].start, window.overlap] for window in windows]


def compute_take_id(layout: list[list[int]], latents: Sequence[Latents]) -> str:
    return compute_digest((layout, latents))[:ID_LENGTH]


def save_manifest(
    take_id: str,
    header: TakeHeader,
    window_keys: Sequence[str],
    boundary_frame: Tensor | None,
    cache: WindowCache,
) -> None:
    """Record which of the cache's windows make the take. It is evicted as they are."""
    tensors = {} if boundary_frame is None else {"boundary_frame": boundary_frame.cpu()}
    value = {"header": _serialize_header(header), "window_keys": list(window_keys)}
    cache.save_entry(_get_manifest_key(take_id), tensors, value)


def pin_take(take_id: str, cache: WindowCache, directory: Path) -> tuple[TakeHeader, PinnedTake]:
    """Return the take, after copying it to `directory`, from which nothing is ever deleted."""
    path = directory / f"{take_id}.safetensors"
    if not path.exists():
        _copy_take(take_id, cache, path)
    tensors, fields = FORMAT.load(path)
    if fields.get("checksum") != compute_digest((tensors, fields.get("header"))):
        raise FORMAT.build_corruption_error(path, "its checksum does not match")
    stored = fields["header"]
    header = TakeHeader(
        stored["shot_index"],
        stored["shot_digests"],
        stored["model_family"],
        stored["layout"],
        TakeExtent(*stored["extent"]),
    )
    latents = [
        Latents(tensors[f"video.{index}"], tensors.get(f"audio.{index}"))
        for index in range(len(header.layout))
    ]
    return header, PinnedTake(latents, tensors.get("boundary_frame"))


def _copy_take(take_id: str, cache: WindowCache, path: Path) -> None:
    message = (
        f"The pinned take {take_id} is not in {path.parent} or in the window cache. Copy its file "
        "from the ComfyUI that pinned it, or remove it from pin."
    )
    if (entry := cache.load_entry(_get_manifest_key(take_id))) is None:
        raise ValueError(message)
    tensors, value = entry
    windows = []
    for index, key in enumerate(value["window_keys"]):
        if (latents := cache.load(key)) is None:
            raise ValueError(message)
        windows.append(latents)
        tensors[f"video.{index}"] = latents.video
        if latents.audio is not None:
            tensors[f"audio.{index}"] = latents.audio
    header = value["header"]
    # An evicted window may have been sampled again under its key, with other rounding.
    if compute_take_id(header["layout"], windows) != take_id:
        raise ValueError(message)
    path.parent.mkdir(parents=True, exist_ok=True)
    FORMAT.save(path, tensors, {"header": header, "checksum": compute_digest((tensors, header))})


def _get_manifest_key(take_id: str) -> str:
    return compute_digest(("take", take_id))


def _serialize_header(header: TakeHeader) -> dict[str, object]:
    return {
        "shot_index": header.shot_index,
        "shot_digests": header.shot_digests,
        "model_family": header.model_family,
        "layout": header.layout,
        "extent": list(header.extent),
    }
