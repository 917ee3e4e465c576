"""Converts the user's audio, from a file or a tensor, to stereo waveforms [channel, sample]."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from fractions import Fraction
from itertools import chain, groupby, takewhile
from typing import IO, NamedTuple

import av
import torch
import torch.nn.functional as F
from torch import Tensor

from .container import SEEK_MARGIN, CorruptVideoError, decode_stream, open_container, select_stream

# A tensor has no channel layout, so each channel count gets the usual one of WAV and FLAC.
LAYOUTS = {1: "mono", 2: "stereo", 3: "3.0", 4: "quad", 5: "5.0", 6: "5.1", 7: "6.1", 8: "7.1"}
# Gaps and overlaps above this many seconds are filled with silence or dropped. Smaller ones are
# timestamp jitter, whose correction would click.
MAX_DRIFT = 0.025


class Audio(NamedTuple):
    """`waveform` is [channel, sample], with any channel count."""

    waveform: Tensor
    sample_rate: int


def check_finite(waveform: Tensor, sample_rate: int, name: str) -> None:
    if not (is_finite := waveform.isfinite().all(0)).all():
        time = int(is_finite.byte().argmin()) / sample_rate
        raise ValueError(
            f"{name} has NaN or infinite audio samples, the first at {time:.2f} s. "
            "Check the node or program that made it."
        )


def set_sample_count(waveform: Tensor, sample_count: int) -> Tensor:
    """Truncate the waveform, or pad it with silence."""
    return F.pad(waveform, (0, sample_count - waveform.shape[1]))


def convert_audio(audio: Audio, sample_rate: int, seconds: float | None, name: str) -> Tensor:
    """Return the first `seconds` of `audio`, or all of it for None, in stereo at `sample_rate`."""
    waveform, source_rate = audio
    if len(waveform) not in LAYOUTS:
        raise ValueError(
            f"{name} has {len(waveform)} audio channels, whose layout is unknown. "
            f"Mix it down to at most {max(LAYOUTS)}."
        )
    seconds = waveform.shape[1] / source_rate if seconds is None else seconds
    waveform = waveform[:, : round(seconds * source_rate)].float().cpu().contiguous()
    check_finite(waveform, source_rate, name)
    frames = []
    if waveform.numel():
        frame = av.AudioFrame.from_ndarray(waveform.numpy(), "fltp", LAYOUTS[len(waveform)])
        frame.sample_rate, frame.pts, frame.time_base = source_rate, 0, Fraction(1, source_rate)
        frames.append(frame)
    return _mix_frames(frames, sample_rate, 0, seconds)


def read_audio(
    file: IO[bytes], name: str, sample_rate: int, timestamp: float, seconds: float
) -> Tensor | None:
    """Decode `seconds` of the default track from a container `timestamp`; None if it has none."""
    with open_container(file, name) as container:
        if not container.streams.audio:
            return None
        if (stream := select_stream(container.streams.audio)) is None:
            raise CorruptVideoError(name, "its audio codec is unknown")
        stream_index = stream.index
    try:
        with closing(decode_stream(file, name, stream_index, timestamp)) as frames:
            end = timestamp + seconds + SEEK_MARGIN
            trimmed = takewhile(lambda frame: (frame.time or 0) < end, frames)
            waveform = _mix_frames(trimmed, sample_rate, timestamp, seconds)
    except av.FFmpegError as error:
        raise CorruptVideoError(name, f"{error.strerror}, in its audio") from error
    check_finite(waveform, sample_rate, name)
    return waveform


def _mix_frames(
    frames: Iterable[av.AudioFrame], sample_rate: int, timestamp: float, seconds: float
) -> Tensor:
    """Return `seconds` of stereo from `timestamp` on, with each frame at its own timestamp."""
    waveform, is_downmixed = torch.zeros(2, round(seconds * sample_rate)), False
    # Broadcast recordings change their format midstream, which one resampler cannot follow.
    for (layout, *_), group in groupby(frames, lambda f: (f.layout, f.format.name, f.sample_rate)):
        is_downmixed |= layout.nb_channels > 2
        for frame in _resample_frames(group, layout.nb_channels, sample_rate):
            offset = round((frame.time or 0) * sample_rate) - round(timestamp * sample_rate)
            start, end = max(offset, 0), min(offset + frame.samples, waveform.shape[1])
            if start < end:
                samples = torch.from_numpy(frame.to_ndarray())
                waveform[:, start:end] = samples[:, start - offset : end - offset]
    # The sum of several loud channels can exceed full scale.
    if is_downmixed and waveform.numel() and 1 < (peak := waveform.abs().max()) < torch.inf:
        waveform /= peak
    return waveform


def _resample_frames(
    frames: Iterable[av.AudioFrame], channel_count: int, sample_rate: int
) -> Iterator[av.AudioFrame]:
    """Yield gapless frames. Surround is downmixed as in ITU-R BS.775, and mono stays mono."""
    # Upmixing mono here would attenuate it by 3 dB.
    layout = "mono" if channel_count == 1 else "stereo"
    options = {"async": "1", "min_hard_comp": str(MAX_DRIFT)}
    resampler = av.AudioResampler("fltp", layout, sample_rate, options=options)
    for frame in chain(frames, [None]):
        yield from resampler.resample(frame)
