"""Runs a long-video job, and returns the samplers' outputs."""

import json
from functools import partial

from comfy.audio import resample
from comfy_api.latest import io
from comfy_execution.graph_utils import ExecutionBlocker
from torch import Tensor

from ....core.background import TaskQueue
from ....core.memory.cast import Cast
from ....core.pipeline import GenerationOptions, ShotOptions, VideoChunk, generate_video
from ....core.video.audio_buffer import AudioBuffer
from ....core.video.latents import Latents
from ....core.video.schedule import Window
from .comfy_backend import ComfyBackend
from .job import Job, JobInputs, build_job
from .master import FilmWriter, build_latent_output
from .progress import Progress
from .storyboard import Storyboard
from .takes import Takes
from .validation import list_notices, validate_job
from .window_cache import add_window_cache

OUTPUT_COUNT = 7


def sample_long_video(inputs: JobInputs) -> io.NodeOutput:
    """Return the video, latent, bank, audio, cast, shot videos and plan, with the UI output."""
    takes = Takes(build_job(inputs))
    validate_job(job := takes.job)
    run = _Run(job, takes)
    plan = run.storyboard.plan
    if not job.windows:
        blockers = [ExecutionBlocker(None)] * OUTPUT_COUNT
        with run.storyboard:
            return io.NodeOutput(*blockers, ui={"plan": [plan.to_dict()]})

    audio_buffer, schedule = run.audio_buffer, job.schedule
    shot_starts = [shot["start_frame"] - plan.start_frame for shot in plan.shots.values()]
    film = FilmWriter(
        schedule.fps,
        job.size,
        audio_buffer.sample_rate if audio_buffer else None,
        inputs.quality,
        # The first shot's video includes any footage before it.
        [0, *shot_starts[1:]],
    )
    try:
        with film, run.storyboard, run.tasks:
            results, cast = run.write_film(film)
    except OSError as error:
        saved_count = run.cached.saved_count if run.cached else 0
        raise OSError(
            f"The video, written to {film.directory}, stopped: {error.strerror or error}. "
            f"{saved_count} of {len(job.windows)} windows are saved, and the next run reuses them."
        ) from error

    audio = None
    if audio_buffer:
        waveform = audio_buffer.get_range(plan.start_frame, plan.end_frame)
        audio = {"waveform": waveform[None], "sample_rate": audio_buffer.sample_rate}
    return io.NodeOutput(
        film.video,
        build_latent_output(schedule, results, job.audio_codec),
        cast[0].subject if cast else None,
        audio,
        cast,
        film.shot_videos,
        json.dumps(plan.to_dict(), ensure_ascii=False, indent=1),
        ui=run.progress.report_video() | {"plan": [plan.to_dict()]},
    )


def create_audio_buffer(job: Job) -> AudioBuffer | None:
    """It begins with Footage's audio, or else the extended video's, or else latent_image's."""
    footage, schedule, codec = job.inputs.footage, job.schedule, job.audio_codec
    if footage.source is not None:
        # A second pass generates no audio, so the track keeps its own sample rate.
        has_audio = footage.audio is not None
        return AudioBuffer(schedule, footage.sample_rate, footage.audio) if has_audio else None
    sample_rate = codec.sample_rate if codec else footage.sample_rate
    prefix = None
    if footage.audio is not None:
        prefix = resample(footage.audio, footage.sample_rate, sample_rate)
    elif footage.prefix_video is not None:
        seconds = schedule.prefix_frame_count / schedule.fps
        prefix = footage.prefix_video.read_audio(sample_rate, seconds)
    if prefix is None and codec:
        prefix = codec.decode_fixed_input()
    return AudioBuffer(schedule, sample_rate, prefix) if codec or prefix is not None else None


class _Run:
    """One run of a job: its backend, and its recorders."""

    def __init__(self, job: Job, takes: Takes) -> None:
        self._job, self._takes = job, takes
        self.audio_buffer, self.tasks = create_audio_buffer(job), TaskQueue()
        self.progress, self.storyboard = Progress(job, self.tasks), Storyboard(job, self._takes)
        for notice in (*list_notices(job), *self._takes.notices):
            self.progress.add_notice(notice)
        self.progress.report_references()
        # The previous window's frames are freed before the next are decoded.
        self._backend = ComfyBackend(
            job, self.audio_buffer, self.progress.report_step, self.tasks.wait
        )
        self.cached = None
        if job.inputs.uses_cache:
            self.cached = add_window_cache(self._backend, job, self.tasks, self.progress.add_notice)
        if self.cached is None and any(count > 1 for count in job.take_counts.values()):
            raise ValueError(
                "takes asks for other takes, but none could be pinned, as windows are not being "
                "saved. Turn resume on, or clear takes."
            )
        # The film's audio under the shot whose other take is being sampled.
        self._film_audio: Tensor | None = None

    def write_film(self, film: FilmWriter) -> tuple[list[tuple[Window, Latents]], Cast]:
        """Stream the video to `film`. Return its windows' latents, and the updated cast."""
        job, results, cast = self._job, [], self._job.inputs.cast
        position = self.storyboard.plan.start_frame
        backend = self.cached or self._backend
        for chunk in generate_video(backend, job.schedule, cast, self._build_options()):
            self.tasks.wait()
            request, latents = chunk.request, chunk.latents
            if request is None or latents is None:
                self.progress.report_footage(chunk)
            else:
                self._record_window(chunk)
                if request.take_index:
                    del chunk
                    continue
                results.append((request.window, latents))
            end = position + len(chunk.frames)
            waveform = self.audio_buffer.get_range(position, end) if self.audio_buffer else None
            self.tasks.submit(partial(film.write_chunk, chunk.frames, waveform))
            position, cast = end, chunk.cast
            # The frames are freed as soon as they are encoded.
            del chunk
        return results, cast

    def _build_options(self) -> GenerationOptions:
        job, inputs, schedule = self._job, self._job.inputs, self._job.schedule
        shots = {
            index: ShotOptions(
                shot.names,
                shot.subject,
                job.take_counts.get(index, 1),
                self._takes.pinned.get(index),
            )
            for index, shot in enumerate(job.shots)
        }
        prefix_video = None if job.part_index else inputs.footage.prefix_video
        return GenerationOptions(
            inputs.max_retries,
            inputs.color_correction,
            shots,
            prefix_video.read_chunks(schedule.fps, *job.size, schedule.window_length)
            if prefix_video
            else (),
            job.windows,
        )

    def _record_window(self, chunk: VideoChunk) -> None:
        assert chunk.request is not None
        if self.cached:
            self.cached.keys.record_chunk(chunk)
        take_id = self._takes.record_chunk(chunk, self.cached, self.tasks)
        if chunk.request.take_index:
            self._record_other_take(chunk, take_id)
        else:
            self._add_audio(chunk)
            self.storyboard.record_window(chunk, take_id, is_sampled=self.progress.is_sampling)
        if chunk.is_discontinuous:
            self.progress.add_notice(
                f"Shot {chunk.request.window.shot_index + 1} is pinned, and the frames that it "
                "continued have changed, so it now begins with a jump cut."
            )
        self.progress.report_window(chunk)

    def _record_other_take(self, chunk: VideoChunk, take_id: str | None) -> None:
        """Its audio conditions its own next window, and is then removed from the film's."""
        assert chunk.request is not None
        window, buffer = chunk.request.window, self.audio_buffer
        if buffer is None:
            self.storyboard.record_other_take(chunk, take_id, None)
            return
        windows = self._job.shot_windows[window.shot_index]
        shot_audio = buffer.get_range(windows[0].start, windows[-1].end)
        if window == windows[0]:
            self._film_audio = shot_audio.clone()
        self._add_audio(chunk)
        waveform = buffer.get_range(window.start, window.start + len(chunk.frames))
        self.storyboard.record_other_take(chunk, take_id, (waveform, buffer.sample_rate))
        if window == windows[-1] and self._film_audio is not None:
            shot_audio.copy_(self._film_audio)

    def _add_audio(self, chunk: VideoChunk) -> None:
        if self._job.inputs.footage.source is not None:
            return
        codec, window, latents = self._job.audio_codec, chunk.window, chunk.latents
        if codec and self.audio_buffer and window and latents and latents.audio is not None:
            self.audio_buffer.add_window(window, codec.decode(latents.audio))
