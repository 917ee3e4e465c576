"""Fills in the plan as windows finish, and sends it to the editor with thumbnails."""

import copy
import uuid
from contextlib import ExitStack
from pathlib import Path
from typing import Self

import folder_paths
from comfy_execution.utils import get_executing_context
from PIL import Image
from server import PromptServer
from torch import Tensor

from ....core.image_ops import downscale_image, quantize_image
from ....core.pipeline import VideoChunk
from ....core.video.plan import Plan, Record, ShotDescription, describe_identity
from ....core.video.writer import WriteChunk, open_video_writer
from ..compat import get_extra_data
from .job import Job
from .takes import Takes

THUMBNAIL_SIDE = 256
SUBFOLDER = "temporal_id"


class Storyboard:
    """As a context, it closes the video of an unfinished other take."""

    def __init__(self, job: Job, takes: Takes) -> None:
        self._job, self._stack = job, ExitStack()
        prompts = [shot.text for shot in job.inputs.shots] or [""]
        descriptions = [
            ShotDescription(prompt, shot.names, index in takes.pinned)
            for index, (prompt, shot) in enumerate(zip(prompts, job.shots, strict=True))
        ]
        self.plan = Plan(job.schedule, job.size, job.windows, descriptions, job.variations)
        # The other take that is being written.
        self._other_take: Record = {}
        self._write_chunk: WriteChunk | None = None
        self._job_plans, self._node_id = _find_job_plans()
        self._job_plans[self._node_id] = plan = self.plan.to_dict()
        _send_event("temporal_id.plan", {"plan": plan})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._stack.close()
        if error_type is None:
            # The node's UI output holds the finished plan.
            del self._job_plans[self._node_id]

    def record_window(self, chunk: VideoChunk, take_id: str | None, *, is_sampled: bool) -> None:
        request = chunk.request
        assert request is not None
        window = request.window
        shot, record = self.plan.shots[window.shot_index], self.plan.windows[window.index]
        status = "pinned" if shot["is_pinned"] else "sampled" if is_sampled else "reused"
        record |= {
            "status": status,
            "identity": describe_identity(chunk.updates),
            "thumbnail": _save_thumbnail(chunk.frames),
        }
        if not shot["is_pinned"]:
            record |= {"seeds": self._job.get_seeds(request), "attempt": request.attempt_index + 1}
        records = [self.plan.windows[x.index] for x in self._job.shot_windows[window.shot_index]]
        shot["take"] = take_id
        shot["is_reused"] = all(x["status"] in ("reused", "pinned") for x in records)
        _send_event("temporal_id.window", {"window": record, "shot": shot})

    def record_other_take(
        self, chunk: VideoChunk, take_id: str | None, audio: tuple[Tensor, int] | None
    ) -> None:
        """Write a window of a take that is not in the film to its own video, for review."""
        request, job = chunk.request, self._job
        assert request is not None
        window, windows = request.window, job.shot_windows[request.window.shot_index]
        shot = self.plan.shots[window.shot_index]
        if window == windows[0]:
            path, file = _create_file(".mp4")
            writer = open_video_writer(path, job.schedule.fps, *job.size, audio and audio[1])
            self._write_chunk = self._stack.enter_context(writer)
            self._other_take = {
                "variation": shot["variation"] + request.take_index,
                "video": file,
                "thumbnail": _save_thumbnail(chunk.frames),
                "identity": {},
            }
        assert self._write_chunk is not None
        self._write_chunk(chunk.frames, audio[0] if audio else None)
        # A character's worst window stands for the take.
        identity = self._other_take["identity"]
        for name, result in describe_identity(chunk.updates).items():
            identity[name] = min(identity.get(name, result), result, key=_rank_identity)
        if window == windows[-1]:
            self._stack.close()
            shot["other_takes"].insert(0, {"take": take_id, **self._other_take})
            record = self.plan.windows[windows[0].index]
            _send_event("temporal_id.window", {"window": record, "shot": shot})


def _rank_identity(result: Record) -> tuple[bool, bool, float]:
    return result["verdict"] != "someone else", result["score"] is None, result["score"] or 0.0


def _create_file(suffix: str) -> tuple[Path, Record]:
    """Return a new path in ComfyUI's temp directory, and how /view names it."""
    path = Path(folder_paths.get_temp_directory(), SUBFOLDER, f"{uuid.uuid4().hex}{suffix}")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path, {"filename": path.name, "subfolder": SUBFOLDER, "type": "temp"}


def _save_thumbnail(frames: Tensor) -> Record | None:
    if not len(frames):
        return None
    image = downscale_image(frames[len(frames) // 2].float().cpu(), THUMBNAIL_SIDE)
    path, file = _create_file(".jpg")
    Image.fromarray(quantize_image(image).numpy()).save(path, quality=90)
    return file


def _find_job_plans() -> tuple[dict[str, Record], str]:
    """Return the running job's unfinished plans by node id, and the running node's id.

    ComfyUI records no output of a node that is cancelled or fails. The plans are in the job's
    `extra_data`, which /queue shows during the run and /history keeps after it.
    """
    if (context := get_executing_context()) is not None:
        extra_data = get_extra_data(context.prompt_id)
        return extra_data.setdefault("temporal_id_plans", {}), context.node_id
    return {}, ""


def _send_event(name: str, data: Record) -> None:
    if (context := get_executing_context()) is not None:
        server = PromptServer.instance
        # The server serializes it later, on another thread.
        message = copy.deepcopy(data)
        # The server adds `workflow_id` to a message that has `prompt_id`.
        message |= {"node_id": context.node_id, "prompt_id": context.prompt_id}
        server.send_sync(name, message, server.client_id)
