"""The window cache's key: the graph behind the models, and the content that a window reads."""

import uuid
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import comfy.clip_vision
import folder_paths
from comfy_execution.utils import get_executing_context
from torch import Tensor

from ....core.background import TaskQueue
from ....core.identity.detection import Detection
from ....core.memory.bank import Anchor
from ....core.pipeline import VideoChunk, WindowRequest
from ....core.video.schedule import Window
from ....core.video.window_cache import CachedBackend, WindowCache, compute_digest
from ..compat import get_conds, ignores_negative
from .comfy_backend import ComfyBackend
from .conditioning import find_timed_latents, get_latent_offset
from .graph import NodeGraph, UncacheableNodeError
from .job import Job, JobInputs
from .prompts import EncodedShot
from .versions import describe_runtime

# The sampler inputs that hold conditioning, which is keyed by content.
CONDITIONING_INPUTS = {"positive", "negative", "prompts"}
# A window depends on these only through the content that `compute_key` digests, or not at all.
# Every other input is keyed by its ancestors.
CONTENT_INPUTS = {
    "latent_image",
    "bank",
    "cast",
    "settings",
    "strength",
    "footage",
    "seed",
    "redo",
    "pin",
    "takes",
    "part",
    "quality",
    "seconds",
    "fps",
    "overlap",
    "window_frames",
    "retakes",
    "hold_colour",
    "resume",
}

_instance_ids: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def get_cache_directory() -> Path:
    """Unlike `temp` it outlives a restart, and unlike `output` it is not served or listed."""
    return Path(folder_paths.get_system_user_directory("temporal_id"), "windows")


class WindowKeys:
    """Computes each window's key. Call `record_chunk` with every chunk of the video, in order.

    A GPU may round a decode differently in another run. So what derives from decoded frames (the
    overlap, its audio and written anchors) is keyed by the latents that it was decoded from.
    """

    def __init__(self, backend: ComfyBackend, job: Job, graph: NodeGraph) -> None:
        self._backend, self._job = backend, job
        self._job_digest, self._shot_digests = _digest_job(job, graph)
        self._timed_latents = _list_timed_latents(job)
        # By window index and take index, a digest of the scene's latents up to that window.
        self._scene_digests: dict[tuple[int, int], str] = {}
        # For each anchor that this job wrote, a digest of all that the write depended on.
        self._write_digests = weakref.WeakKeyDictionary[Detection, str]()

    def record_chunk(self, chunk: VideoChunk) -> None:
        if (request := chunk.request) is None:
            return
        window = request.window
        is_first = window == self._job.shot_windows[window.shot_index][0]
        previous = None if chunk.is_discontinuous else self._describe_overlap(request)
        scene_digest = compute_digest(
            (previous, window.end - window.start, is_first, chunk.latents)
        )
        self._scene_digests[window.index, request.take_index] = scene_digest

        anchors = {character.name: character.anchors for character in request.characters}
        for name, bank, _, _ in chunk.updates:
            if written := [anchor for anchor in bank.anchors if anchor not in anchors[name]]:
                policy = bank.encoder_name, bank.threshold, bank.budget
                # The tracker tells the shot's characters apart by all of their banks.
                banks = {name: self._describe_anchors(x) for name, x in anchors.items()}
                digest = compute_digest((scene_digest, name, policy, banks))
                self._write_digests.update({anchor.detection: digest for anchor in written})

    def compute_key(self, request: WindowRequest) -> str:
        job, window, builder = self._job, request.window, self._backend.input_builder
        strength = job.shots[window.shot_index].strength
        characters = [
            # A tracked mask derives from the overlap and the anchors.
            (self._describe_anchors(anchors), mask is None if window.start else mask)
            for _, anchors, mask in request.characters
        ]
        return compute_digest(
            {
                "job": self._job_digest,
                "shot": self._shot_digests[window.shot_index] if self._shot_digests else None,
                "position": self._describe_position(window),
                "seeds": job.get_seeds(request),
                "overlap": self._describe_overlap(request),
                "memory": (strength, characters) if strength and characters else None,
                "control": builder.read_control(window, job.first_window.size),
                "source": [
                    compute_digest(frame.load_image())
                    for frame in builder.read_source_frames(window)
                ],
                "audio": builder.get_input_audio(window),
            }
        )

    def _describe_position(self, window: Window) -> object:
        """A scene that no timed input reaches is the same anywhere in the film."""
        job, end = self._job, window.start + self._job.schedule.window_length
        # A window is sampled whole, so its end matters only for its guides.
        guide_limit = job.schedule.get_guide_limit(window)
        guides = [
            (index, frames.start < guide_limit)
            for index, (_, frames, is_source) in enumerate(job.timed_inputs)
            # A source's audio may outlast its frames.
            if is_source or (frames.start < end and window.start < frames.stop)
        ]
        offset = get_latent_offset(job.schedule.compression, window.start)
        latents = slice(offset, offset + job.first_window.shape[2])
        is_timed = guides or any(flags[latents].any() for flags in self._timed_latents)
        return {
            "is_first": window.index == 0,
            "start": window.start if is_timed else None,
            "guides": guides,
            "end_frame": window.uses_end_frame,
            "end_image": window.end - window.start if window.uses_end_image else None,
        }

    def _describe_overlap(self, request: WindowRequest) -> object:
        window = request.window
        if not (window.overlap and window.index):
            return request.overlap_frames
        is_first = window == self._job.shot_windows[window.shot_index][0]
        previous = self._scene_digests[window.index - 1, 0 if is_first else request.take_index]
        return window.overlap, previous, self._job.inputs.color_correction

    def _describe_anchors(self, anchors: Sequence[Anchor]) -> object:
        """A write's digest includes the bank before it, so the newest covers every anchor."""
        digests = {self._write_digests.get(anchor.detection, "") for anchor in anchors} - {""}
        return sorted(digests) or [
            (anchor.detection.pixels, anchor.detection.mask, anchor.is_reference)
            for anchor in anchors
        ]


def _list_timed_latents(job: Job) -> list[Tensor]:
    """Return which latent frames of latent_image, and of each conditioning, windows read."""
    timed_latents = [find_timed_latents(job.clip.video)]
    for stage in job.inputs.stages:
        for conds in get_conds(stage.guider).values():
            for cond in conds:
                timed_latents += job.spec.list_timed_latents(cond)
    return timed_latents


def add_window_cache(
    backend: ComfyBackend, job: Job, tasks: TaskQueue, notify: Callable[[str], None]
) -> CachedBackend | None:
    """Return None if the job has no graph, or a node in it can change unseen."""
    if job.inputs.graph is None:
        return None
    try:
        keys = WindowKeys(backend, job, job.inputs.graph)
    except UncacheableNodeError as error:
        notify(f"Windows are not being saved or reused: {error}")
        return None

    def report_error(error: OSError) -> None:
        notify(
            f"Windows are no longer being saved in {directory}: {error.strerror or error}. Those "
            "already there are kept."
        )

    directory = get_cache_directory()
    return CachedBackend(backend, WindowCache(directory), keys, tasks, report_error)


def _digest_job(job: Job, graph: NodeGraph) -> tuple[str, list[str]]:
    """Return the digest of what all windows share, and one for each shot."""
    inputs = job.inputs

    def describe_object(value: object) -> object:
        if isinstance(value, comfy.clip_vision.Output):
            return vars(value)
        # Conditioning that holds a ControlNet or a hook is keyed by its ancestors too.
        return graph.compute_digest(CONTENT_INPUTS, skips_conditioning=False)

    context = get_executing_context()
    description = {
        "graph": graph.compute_digest(
            CONTENT_INPUTS | CONDITIONING_INPUTS, skips_conditioning=True
        ),
        # A list input runs the same graph once for each of its items.
        "list_index": context and context.list_index,
        "runtime": describe_runtime(),
        "conditioning": _list_used_conds(inputs),
        "sigmas": [stage.sigmas for stage in inputs.stages],
        "latents": (job.clip, job.first_window.guides, job.first_window.shape),
        "settings": job.settings,
    }
    digest = compute_digest(description, describe_object)
    shot_digests = [compute_digest(_describe_shot(x), describe_object) for x in inputs.shots]
    if graph.has_replaced_file:
        digest = compute_digest((digest, _get_instance_ids(inputs)))
    return digest, shot_digests


def _describe_shot(shot: EncodedShot) -> object:
    model, low_noise_model, digest = shot.models
    # Without a digest, the windows are reused only while the models stay in memory.
    models = digest if digest is not None else _identify_objects([model, low_noise_model])
    return shot.conditioning, shot.image, shot.end_image, shot.references, models


def _list_used_conds(inputs: JobInputs) -> list[object]:
    conds: list[object] = []
    for stage in inputs.stages:
        for role, entries in get_conds(stage.guider).items():
            if role != "negative" or not ignores_negative(stage.guider, stage.sampler):
                # ComfyUI gives each entry a random uuid.
                conds.append((role, [entry | {"uuid": None} for entry in entries]))
    return conds


def _get_instance_ids(inputs: JobInputs) -> list[str]:
    """Identify the models in memory, when their files no longer say what they hold."""
    models = [inputs.vae, inputs.audio_vae]
    for stage in inputs.stages:
        models += [stage.model, stage.upscale_model]
    return _identify_objects(models)


def _identify_objects(objects: Sequence[Any]) -> list[str]:
    return ["" if x is None else _instance_ids.setdefault(x, uuid.uuid4().hex) for x in objects]
