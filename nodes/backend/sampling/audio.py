"""Encodes and decodes a window's audio with the model's audio VAE."""

from typing import Any

import torch
import torch.nn.functional as F
from comfy.audio import resample
from comfy_extras.nodes_lt_audio import LTXVAudioVAEDecode, LTXVAudioVAEEncode
from torch import Tensor

from ....core.video.waveform import Audio, convert_audio
from ..models.spec import AudioFormat
from .conditioning import MaskedLatent

# A stock node's audio latent may differ from the video's duration by this many latent frames.
LENGTH_TOLERANCE = 2


class AudioCodec:
    """Waveforms are [channel, sample] at `sample_rate`. `input_latent` is latent_image's audio."""

    def __init__(
        self, vae: Any, audio_format: AudioFormat, input_latent: MaskedLatent, window_seconds: float
    ) -> None:
        if vae is None:
            raise ValueError(
                "latent_image holds audio. Connect the model's audio VAE to audio_vae."
            )
        if vae.latent_channels != input_latent.values.shape[1]:
            raise ValueError(
                f"audio_vae has {vae.latent_channels} channels, and the audio in latent_image has "
                f"{input_latent.values.shape[1]}. Connect this model's audio VAE."
            )
        self._vae, self._format, self._input = vae, audio_format, input_latent
        self.sample_rate = self._run_decoder(self._set_length(input_latent.values, 8))[
            "sample_rate"
        ]
        mask = input_latent.mask.movedim(audio_format.time_axis, 0).flatten(1)
        self._fixed_count = int((mask == 0).all(1).cumprod(0).sum())
        # latent_image may describe more than one window, or hold the whole video's track.
        self._length = round(window_seconds * audio_format.latents_per_second)
        if abs(len(mask) - self._length) <= LENGTH_TOLERANCE:
            self._length = len(mask)

    def move_time_last(self, latents: Tensor) -> Tensor:
        return latents.movedim(self._format.time_axis, -1)

    def to_model_layout(self, latents: Tensor) -> Tensor:
        return latents.movedim(-1, self._format.time_axis).contiguous()

    def decode(self, latents: Tensor) -> Tensor:
        """Decode `latents` that have time as their last axis."""
        return self._run_decoder(self.to_model_layout(latents))["waveform"][0]

    def decode_fixed_input(self) -> Tensor | None:
        """Return the audio that latent_image's noise mask fixes, if any."""
        if not self._fixed_count:
            return None
        return self.decode(self.move_time_last(self._input.values)[..., : self._fixed_count])

    def get_first_window(self) -> MaskedLatent:
        values = self._set_length(self._input.values, self._length)
        return MaskedLatent(values, self._set_length(self._input.mask, self._length, 1.0))

    def encode_prefix(self, waveform: Tensor) -> MaskedLatent:
        """Return a window's audio latent, fixed for the duration of `waveform`."""
        # The last latent frame also covers the silence after the waveform.
        count = int(waveform.shape[1] / self.sample_rate * self._format.latents_per_second) - 1
        source = self._run_encoder(waveform) if count > 0 else self._input.values
        prefix = self._set_length(source, max(0, count))
        mask = self._set_length(torch.zeros_like(prefix[:, :1]), self._length, 1.0)
        return MaskedLatent(self._set_length(prefix, self._length), mask)

    def encode_window(self, audio: Audio) -> MaskedLatent:
        """Return a window's audio latent, wholly fixed: `audio`, and then silence."""
        seconds = (self._length + LENGTH_TOLERANCE) / self._format.latents_per_second
        return self.encode_prefix(convert_audio(audio, self.sample_rate, seconds, "The audio"))

    def _set_length(self, latents: Tensor, length: int, padding: float = 0.0) -> Tensor:
        latents = self.move_time_last(latents)[..., :length]
        return self.to_model_layout(F.pad(latents, (0, length - latents.shape[-1]), value=padding))

    def _run_decoder(self, latents: Tensor) -> dict[str, Any]:
        # ComfyUI's other audio decoder normalizes the loudness, which would differ by window.
        return LTXVAudioVAEDecode.execute({"samples": latents}, self._vae)[0]

    def _run_encoder(self, waveform: Tensor) -> Tensor:
        sample_rate = getattr(self._vae, "audio_sample_rate", 44100)
        waveform = resample(waveform, self.sample_rate, sample_rate)
        # Any other length would be cropped at both ends, which shifts the audio in time.
        waveform = F.pad(waveform, (0, -waveform.shape[1] % self._vae.downscale_ratio))
        audio = {"waveform": waveform[None], "sample_rate": sample_rate}
        return LTXVAudioVAEEncode.execute(audio, self._vae)[0]["samples"].float().cpu()
