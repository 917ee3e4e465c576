"""The progress bar, status text, previews and UI output of the sampler's node."""

import logging
import math
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, cast

import comfy.model_management
import comfy.utils
import latent_preview
import torch
from comfy_api.latest import ui
from einops import rearrange
from PIL import Image
from torch import Tensor
from torchvision.utils import make_grid

from ....core.background import TaskQueue
from ....core.identity.preview import format_diagnostics, render_detections
from ....core.image_ops import downscale_image
from ....core.memory.cast import CharacterUpdate
from ....core.memory.write import WriteDecision, WriteReason, format_decisions
from ....core.pipeline import VideoChunk
from ....core.video.schedule import Window
from ..display import build_decisions_ui, caption_images, send_status_text
from ..layouts import split_streams
from .job import Job

logger = logging.getLogger(__name__)

SHEET_ROWS, SHEET_COLUMNS, SHEET_SIDE = 2, 3, 1024


class Progress:
    """One progress bar over the whole video, with a status text and previews."""

    def __init__(self, job: Job, tasks: TaskQueue) -> None:
        self._job, self._tasks = job, tasks
        model, schedule = job.inputs.stages[0].model, job.schedule
        self._step_count = sum(
            job.shots[x.shot_index].step_count * job.take_counts.get(x.shot_index, 1)
            for x in job.windows
        )
        self._bar = comfy.utils.ProgressBar(self._step_count)
        self._previewer = latent_preview.get_previewer(model.load_device, model.model.latent_format)
        self._notices: list[str] = []
        self._status = self._details = ""
        self._reference_previews: list[Tensor] = []
        # By character, and by frame index in the whole video. A later window may write a frame
        # that was refused.
        self._write_reasons: dict[str, dict[int, WriteReason]] = {}
        # By window index.
        self._finished_take_counts = Counter[int]()
        # Whether the model has run since the last finished window.
        self.is_sampling = False
        self._done_step_count = self._sampled_step_count = self._sampled_window_count = 0
        self._sampling_seconds, self._window_start_time = 0.0, time.monotonic()
        frame_count, window_count = schedule.frame_count, schedule.window_count
        self.add_notice(
            f"{frame_count / schedule.fps:.2f} s at {schedule.fps:g} fps: {frame_count} frames, "
            f"from {window_count} window{'s' * (window_count > 1)} of {schedule.window_length}."
        )

    def add_notice(self, text: str) -> None:
        """Show `text` for the rest of the run."""
        logger.info("Temporal-ID: %s", text)
        self._notices.append(text)
        send_status_text(self._format_status())

    def report_references(self) -> None:
        """Preview what was detected in the shots' references."""
        self._show_status("Preparing the first window.")
        for shot_index, shot in enumerate(self._job.shots):
            if (subject := shot.subject) is None:
                continue
            captions = [
                f"Shot {shot_index + 1}, reference {number}. {diagnostic}"
                for number, diagnostic in enumerate(format_diagnostics(subject.identity), 1)
            ]
            self.add_notice("\n".join(captions))
            rendered = render_detections(subject.bank.references)
            self._reference_previews.extend(caption_images(rendered, captions))
        if previews := self._reference_previews:
            column_count = math.ceil(math.sqrt(len(previews)))
            self._send_preview(
                make_grid([x.movedim(-1, 0) for x in previews], column_count).movedim(0, -1)
            )

    def report_footage(self, chunk: VideoChunk) -> None:
        """Show the write decisions for one chunk of the video that is extended."""
        self._record_decisions(chunk.updates)
        if text := _format_cast_decisions({x.name: x.write_decisions for x in chunk.updates}):
            self._show_status("Reading the video to extend.", f"Footage:\n{text}")

    def report_step(self, window: Window, step: int, denoised: Any) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()
        self._tasks.raise_errors()
        if not self.is_sampling:
            self.is_sampling = True
            self._show_status(
                f"{self._describe_window(window)} is being sampled.{self._format_eta()}"
            )
        preview = None
        if self._previewer is not None:
            last_frame = split_streams(denoised)[0][:, :, -1:]
            preview = self._previewer.decode_latent_to_preview_image("JPEG", last_frame)
        self._bar.update_absolute(self._done_step_count + step, preview=preview)

    def report_window(self, chunk: VideoChunk) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()
        assert chunk.request is not None
        window = chunk.request.window
        elapsed = time.monotonic() - self._window_start_time
        self._window_start_time += elapsed
        step_count = self._job.shots[window.shot_index].step_count
        self._done_step_count += step_count
        status = f"{self._describe_window(window)} was already saved."
        if self.is_sampling:
            self._sampling_seconds += elapsed
            self._sampled_step_count += step_count
            status = f"{self._describe_window(window)} is done.{self._format_eta()}"
        if not chunk.request.take_index:
            self._sampled_window_count += self.is_sampling
            self._record_decisions(chunk.updates)
        self.is_sampling = False
        self._finished_take_counts[window.index] += 1
        decisions = _format_cast_decisions({x.name: x.write_decisions for x in chunk.updates})
        self._show_status(status, decisions)
        if self._bar.current != self._done_step_count:
            self._bar.update_absolute(self._done_step_count)
        if len(chunk.frames):
            self._tasks.submit(partial(self._show_preview, chunk.frames))

    def report_video(self) -> dict[str, Any]:
        """Show the whole video's write decisions, and return the node's UI output."""
        decisions = {
            name: [WriteDecision(*item) for item in sorted(reasons.items())]
            for name, reasons in self._write_reasons.items()
        }
        sampled_count, window_count = self._sampled_window_count, len(self._job.windows)
        status = (
            f"Finished. Windows: {sampled_count} sampled, {window_count - sampled_count} reused."
        )
        text = _format_cast_decisions(decisions)
        self._show_status(status, text and f"Whole video:\n{text}")
        ui_output: dict[str, Any] = {"status": [self._format_status()]}
        if text:
            records = [
                record | {"character": name}
                for name, character_decisions in decisions.items()
                for record in cast(
                    list[Any], build_decisions_ui(character_decisions)["write_decisions"]
                )
            ]
            ui_output |= {"text": [text], "write_decisions": records}
        if self._reference_previews:
            ui_output |= ui.PreviewImage(torch.stack(self._reference_previews)).as_dict()
        return ui_output

    def _record_decisions(self, updates: Sequence[CharacterUpdate]) -> None:
        for update in updates:
            self._write_reasons.setdefault(update.name, {}).update(update.write_decisions)

    def _describe_window(self, window: Window) -> str:
        schedule = self._job.schedule
        times = f"{window.start / schedule.fps:.1f} to {window.end / schedule.fps:.1f} s"
        take_count = self._job.take_counts.get(window.shot_index, 1)
        take = ""
        if take_count > 1:
            take = f", take {self._finished_take_counts[window.index] + 1} of {take_count}"
        return f"Window {window.index + 1} of {schedule.window_count} ({times}{take})"

    def _format_eta(self) -> str:
        if not self._sampled_step_count:
            return ""
        seconds_per_step = self._sampling_seconds / self._sampled_step_count
        seconds = round(seconds_per_step * (self._step_count - self._done_step_count))
        return f" {timedelta(seconds=seconds)} left."

    def _show_preview(self, frames: Tensor) -> None:
        self._send_preview(_build_contact_sheet(frames))

    def _send_preview(self, image: Tensor) -> None:
        pixels = Image.fromarray((255 * image.clamp(0, 1)).byte().numpy())
        self._bar.update_absolute(self._bar.current, preview=("JPEG", pixels, SHEET_SIDE))

    def _show_status(self, status: str, details: str = "") -> None:
        logger.info("Temporal-ID: %s", f"{status}\n{details}".strip())
        self._status, self._details = status, details
        send_status_text(self._format_status())

    def _format_status(self) -> str:
        """The editor shows only the first lines without scrolling, so the newest notice leads."""
        return "\n".join(filter(None, [self._status, *reversed(self._notices), self._details]))


def _format_cast_decisions(decisions: Mapping[str, Sequence[WriteDecision]]) -> str:
    return "\n".join(
        f"@{name}: {line}" if name else line
        for name, character_decisions in decisions.items()
        for line in format_decisions(character_decisions).splitlines()
    )


def _build_contact_sheet(frames: Tensor) -> Tensor:
    """Tile evenly spaced frames in reading order."""
    indices = torch.linspace(0, len(frames) - 1, SHEET_ROWS * SHEET_COLUMNS).round().long()
    side = SHEET_SIDE // SHEET_COLUMNS
    tiles = torch.stack([downscale_image(frames[index].cpu(), side) for index in indices])
    return rearrange(tiles, "(row column) y x c -> (row y) (column x) c", row=SHEET_ROWS)
