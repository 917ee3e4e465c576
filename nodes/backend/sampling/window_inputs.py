"""Builds each window's conditioning and latents from the user's graph and the loop's request."""

from collections.abc import Sequence

import comfy.utils
import torch
from torch import Tensor

from ....core.identity.references import composite_on_gray
from ....core.image_ops import center_crop_and_resize, letterbox_image
from ....core.memory.bank import Anchor
from ....core.memory.cast import CharacterAnchors
from ....core.memory.selection import crop_anchor_to_frame
from ....core.pipeline import WindowRequest
from ....core.video.audio_buffer import AudioBuffer
from ....core.video.reader import Frame
from ....core.video.schedule import Window
from ....core.video.second_pass import SourceReader
from ....core.video.sources import SlidingWindowReader
from ....core.video.waveform import Audio
from .conditioning import EndImage, MaskedLatent, WindowConditioning, get_pixel_size
from .job import Job
from .latents import WindowLatents
from .stages import Stage
from .upscaling import upscale_latents

# Each costs a whole frame of tokens in every block, so a model's own reference input gets only
# this many anchors of a single character, and one each of several.
MAX_ANCHOR_REFERENCES = 2


class WindowInputBuilder:
    def __init__(self, job: Job, audio_buffer: AudioBuffer | None) -> None:
        self._job, self._audio_buffer = job, audio_buffer
        schedule, footage = job.schedule, job.inputs.footage
        self._control_readers = [
            SlidingWindowReader(source, schedule.fps, schedule.window_length) if source else None
            for source in (footage.control_video, footage.control_masks)
        ]
        self._source_reader = footage.source and SourceReader(footage.source, schedule)

    def read_source_frames(self, window: Window) -> list[Frame]:
        """Return the frames of Footage's source that `window` reads, if there is one."""
        return self._source_reader.read_frames(window) if self._source_reader else []

    def read_control(
        self, window: Window, size: tuple[int, int]
    ) -> tuple[Tensor | None, Tensor | None] | None:
        """Return Footage's control frames and masks for `window`, if it has either."""
        if not self._job.inputs.footage.has_control:
            return None
        frames, masks = (
            reader.read_window(window.start, *size) if reader else None
            for reader in self._control_readers
        )
        return frames, None if masks is None else masks.mean(-1)

    def get_fixed_audio(self, window: Window) -> Tensor | None:
        """Return the waveform that `window` begins with, or None where latent_image supplies it."""
        if self._job.audio_codec is None or self._audio_buffer is None:
            return None
        if window.start == window.overlap == 0 and self._job.inputs.footage.audio is None:
            return None
        return self._audio_buffer.get_fixed_audio(window)

    def get_input_audio(self, window: Window) -> Tensor | Audio | None:
        """Return the part of the user's audio that conditions `window`."""
        if self._job.audio_codec is None or self._audio_buffer is None:
            return None
        if self._source_reader:
            return self._get_source_audio(window)
        return self._audio_buffer.get_input_audio(window)

    def _get_source_audio(self, window: Window) -> Audio:
        """Return the audio of the window's source frames, at the speed of the model's own fps."""
        job, schedule, buffer = self._job, self._job.schedule, self._audio_buffer
        end = min(window.start + schedule.window_length, schedule.get_scene_end(window))
        waveform = buffer.get_range(window.start, end) if buffer else torch.zeros(2, 0)
        return Audio(waveform, round(job.inputs.footage.sample_rate * job.model_fps / schedule.fps))

    def prepare_first_pass(
        self, request: WindowRequest
    ) -> tuple[WindowConditioning, WindowLatents]:
        job, first_window, window = self._job, self._job.first_window, request.window
        if self._source_reader:
            return self._prepare_source_pass(request, self._source_reader)
        conditioning = self._build_conditioning(request, first_window.shape, first_window.guides)
        empty = MaskedLatent.from_prefix(torch.zeros(conditioning.shape), 0)
        video = conditioning.slice_masked(
            job.clip.video, lambda: conditioning.replace_prefix(empty, conditioning.prefix_frames)
        )
        audio = None
        if codec := job.audio_codec:
            waveform = self.get_fixed_audio(window)
            audio = codec.get_first_window() if waveform is None else codec.encode_prefix(waveform)
        return conditioning, WindowLatents(video, audio)

    def _prepare_source_pass(
        self, request: WindowRequest, reader: SourceReader
    ) -> tuple[WindowConditioning, WindowLatents]:
        """Start from the source's frames, with the refined overlap in place of its own."""
        job, first_window, window = self._job, self._job.first_window, request.window
        conditioning = self._build_conditioning(request, first_window.shape, first_window.guides)
        frames, fixed_count = reader.read_window(window, *conditioning.size), 0
        if (prefix := conditioning.prefix_frames) is not None:
            frames[: len(prefix)] = prefix
            fixed_count = job.schedule.compression.count_latents(len(prefix))
        video = MaskedLatent.from_prefix(conditioning.encode_frames(frames), fixed_count)
        codec = job.audio_codec
        audio = codec.encode_window(self._get_source_audio(window)) if codec else None
        return conditioning, WindowLatents(video, audio)

    def prepare_next_pass(
        self, request: WindowRequest, previous: WindowLatents, stage: Stage
    ) -> tuple[WindowConditioning, WindowLatents]:
        """Upscale the previous pass's result, and encode its fixed frames again at the new size."""
        values = upscale_latents(previous.video.values, stage, self._job.spec, self._job.inputs.vae)
        mask = comfy.utils.reshape_mask(previous.video.mask, values.shape)[:, :1]
        conditioning = self._build_conditioning(request, values.shape, None)
        prefix = conditioning.prefix_frames
        if conditioning.uses_start_frame and stage.start_image is not None:
            image = _convert_to_rgb(stage.start_image[0])
            prefix = center_crop_and_resize(image, *conditioning.size)[None]
        video = conditioning.replace_prefix(MaskedLatent(values, mask), prefix)
        return conditioning, previous._replace(video=video)

    def _build_conditioning(
        self, request: WindowRequest, shape: torch.Size, guides: MaskedLatent | None
    ) -> WindowConditioning:
        job, inputs, window = self._job, self._job.inputs, request.window
        size = get_pixel_size(inputs.vae, shape)
        shot_image, end_image, shot_references = None, None, []
        if inputs.shots:
            shot = inputs.shots[window.shot_index]
            if shot.image is not None:
                shot_image = center_crop_and_resize(_convert_to_rgb(shot.image), *size)
            if shot.end_image is not None and window.uses_end_image:
                image = center_crop_and_resize(_convert_to_rgb(shot.end_image), *size)
                end_image = EndImage(image, window.end - window.start - 1)
            # Inverted twice, so that the padding is white.
            for image in shot.references:
                shot_references.append(1 - letterbox_image(1 - _convert_to_rgb(image), *size))

        prefix = None if shot_image is None else shot_image[None]
        if request.overlap_frames is not None:
            frames = request.overlap_frames.cpu()
            prefix = torch.stack([center_crop_and_resize(frame, *size) for frame in frames])
        # A fixed first frame is not refined, so only a model that takes a start image gets one.
        elif self._source_reader and (job.has_start_frame or shot_image is not None):
            prefix = self._source_reader.read_first_image(window, *size)[None]

        def get_anchor_images() -> list[Tensor]:
            images = []
            characters = request.characters if job.shots[window.shot_index].strength else ()
            for anchor in _select_reference_anchors(characters):
                image, mask = crop_anchor_to_frame(anchor.detection, *size)
                images.append(torch.ones(3).lerp(image, mask[..., None]))
            return images

        first_new_frame = window.start + (0 if prefix is None else len(prefix))
        return WindowConditioning(
            inputs.vae,
            job.schedule.compression,
            shape,
            job.first_window.clip_frame_count,
            start_frame=window.start,
            new_frames=range(first_new_frame, job.schedule.get_guide_limit(window)),
            uses_start_frame=window.start == 0 and prefix is None and not self._source_reader,
            uses_end_frame=window.uses_end_frame,
            prefix_frames=prefix,
            is_continuation=request.overlap_frames is not None,
            get_anchor_images=get_anchor_images,
            shot_image=shot_image,
            shot_references=shot_references,
            control=self.read_control(window, size),
            guides=guides,
            end_image=end_image,
            has_source=self._source_reader is not None,
        )


def _select_reference_anchors(characters: Sequence[CharacterAnchors]) -> list[Anchor]:
    count = MAX_ANCHOR_REFERENCES if len(characters) == 1 else 1
    return [anchor for character in characters for anchor in character.anchors[:count]]


def _convert_to_rgb(image: Tensor) -> Tensor:
    return (
        (composite_on_gray(image) if image.shape[-1] in (2, 4) else image).expand(-1, -1, 3).cpu()
    )
