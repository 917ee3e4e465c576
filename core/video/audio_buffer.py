"""Assembles the video's audio track from the windows' audio."""

import torch
from torch import Tensor

from .schedule import Window, WindowSchedule
from .waveform import check_finite, set_sample_count

# The fade on each side of a cut, which prevents a click.
FADE_SECONDS = 0.004


class AudioBuffer:
    """Waveforms are [channel, sample]. `input_audio` takes priority for its whole length."""

    def __init__(
        self, schedule: WindowSchedule, sample_rate: int, input_audio: Tensor | None = None
    ) -> None:
        self.sample_rate, self._schedule = sample_rate, schedule
        # The last window is sampled at full length, so it reads audio past the last frame.
        self._waveform = torch.zeros(
            2, self._to_sample_index(schedule.frame_count + schedule.window_length)
        )
        self._input_audio = input_audio
        self._input_length = (
            0 if input_audio is None else min(input_audio.shape[1], self._waveform.shape[1])
        )
        if input_audio is not None:
            check_finite(input_audio[:, : self._input_length], sample_rate, "The input audio")
            self._waveform[:, : self._input_length] = input_audio[:, : self._input_length]

    def _to_sample_index(self, frame: int) -> int:
        return round(frame * self.sample_rate / self._schedule.fps)

    def get_range(self, start: int, end: int) -> Tensor:
        return self._waveform[:, self._to_sample_index(start) : self._to_sample_index(end)]

    def _get_fixed_end(self, window: Window) -> int:
        return max(self._input_length, self._to_sample_index(window.start + window.overlap))

    def get_fixed_audio(self, window: Window) -> Tensor:
        """Return the audio that `window` must begin with: its overlap's, or the input audio."""
        end = min(
            self._get_fixed_end(window),
            self._to_sample_index(window.start + self._schedule.window_length),
        )
        return self._waveform[:, self._to_sample_index(window.start) : end]

    def get_input_audio(self, window: Window) -> Tensor | None:
        """Return the part of `input_audio` that `window` reads."""
        frames = window.start, window.start + self._schedule.window_length
        samples = slice(*map(self._to_sample_index, frames))
        return None if self._input_audio is None else self._input_audio[:, samples]

    def add_window(self, window: Window, waveform: Tensor) -> None:
        """Crossfade from the fixed audio to `waveform`, which a VAE may return too short."""
        start, end = self._to_sample_index(window.start), self._to_sample_index(window.end)
        if self._input_length >= end:
            return
        # A NaN from the VAE would spread to every later window through the overlap.
        waveform = (
            set_sample_count(waveform.float().cpu(), end - start).nan_to_num(0, 0, 0).clamp(-1, 1)
        )
        fade_length = round(FADE_SECONDS * self.sample_rate)
        fade_start = max(start, self._input_length - fade_length)
        fade_end = max(self._get_fixed_end(window), fade_start + fade_length)
        next_index = window.index + 1
        if (
            next_index < self._schedule.window_count
            and not self._schedule.windows[next_index].overlap
        ):
            waveform *= (torch.arange(end - start).flip(0) / fade_length).clamp(max=1)
        weights = ((torch.arange(start, end) - fade_start) / (fade_end - fade_start)).clamp(0, 1)
        self._waveform[:, start:end].lerp_(waveform, weights)
