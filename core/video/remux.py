"""Splits and joins constant-rate videos by copying their packets."""

from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import IO, Any, NamedTuple

import av
from torch import Tensor

from .container import CorruptVideoError, open_container
from .waveform import read_audio
from .writer import AudioEncoder, convert_frame_rate

# FFmpeg's muxers, by file extension.
MUXERS = {".mp4": "mp4", ".mov": "mov", ".mkv": "matroska", ".webm": "webm"}
# FFmpeg's own encoders for these codecs are experimental.
AUDIO_ENCODERS = {"opus": "libopus", "vorbis": "libvorbis"}


class Segment(NamedTuple):
    """The frames `start` to `end` of a file. Both are keyframes, unless `end` is the file's."""

    path: Path
    start: int
    end: int


def probe_video(path: Path) -> tuple[Segment, float]:
    """Return the whole file as a segment, and its frame rate."""
    with path.open("rb") as file, open_container(file, str(path)) as container:
        stream = container.streams.video[0]
        # Matroska's header has no frame count.
        frame_count = stream.frames or sum(packet.size > 0 for packet in container.demux(stream))
        if not (rate := stream.average_rate or stream.guessed_rate):
            raise CorruptVideoError(str(path), "it has no frame rate")
        return Segment(path, 0, frame_count), float(rate)


def join_segments(
    segments: Sequence[Segment],
    fps: float,
    destination: Path,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write `segments` in order, in the container that the first one's extension names.

    The file has the first segment's tags, of which `metadata` replaces those that it names.
    The audio is decoded and encoded with its own codec, which changes no PCM sample. Copied AAC
    packets would put each segment's encoder delay into the track as a gap.
    """
    first, rate = segments[0].path, convert_frame_rate(fps)
    muxer = MUXERS[first.suffix.lower()]
    is_quicktime = muxer in ("mp4", "mov")
    options = {"movflags": "use_metadata_tags"} if is_quicktime else {}
    with (
        first.open("rb") as first_file,
        open_container(first_file, str(first)) as template,
        destination.open("wb") as file,
        av.open(file, "w", muxer, options) as output,
    ):
        for key, value in template.metadata.items():
            # Matroska stores its keys in upper case.
            output.metadata[key] = (metadata or {}).get(key.lower(), value)
        source = template.streams.video[0]
        stream = output.add_stream_from_template(source, opaque=True)
        if is_quicktime:
            stream.codec_context.codec_tag = source.codec_context.codec_tag
        audio, sample_rate = None, 0
        if template.streams.audio:
            track = template.streams.audio[0].codec_context
            codec, sample_rate = track.codec.canonical_name, track.sample_rate
            audio = AudioEncoder(output, AUDIO_ENCODERS.get(codec, codec), sample_rate)

        position = 0
        for segment in segments:
            frame_count = segment.end - segment.start
            with segment.path.open("rb") as segment_file:
                if audio:
                    # Rounding the film's positions keeps errors from adding up over segments.
                    frames = range(position + segment.start, position + segment.end + 1)
                    bounds = [round(frame * sample_rate / fps) for frame in frames]
                    waveform = _read_samples(segment_file, segment, fps, sample_rate, bounds)
                for index, packet in enumerate(_read_packets(segment_file, segment, rate, source)):
                    packet.stream, packet.pts = stream, position + packet.pts
                    packet.dts = position + index - source.codec_context.reorder_depth
                    output.mux(packet)
                    if audio:
                        audio.write_waveform(waveform[index])
            position += frame_count
        if audio:
            audio.flush()


def _read_samples(
    file: IO[bytes], segment: Segment, fps: float, sample_rate: int, bounds: list[int]
) -> Sequence[Tensor]:
    """Return one waveform for each frame. `bounds` are the frames' sample indices."""
    seconds = (bounds[-1] - bounds[0]) / sample_rate
    waveform = read_audio(file, str(segment.path), sample_rate, segment.start / fps, seconds)
    if waveform is None:
        raise ValueError(f"{segment.path} has no audio, but the first segment has.")
    return waveform.tensor_split([bound - bounds[0] for bound in bounds[1:-1]], dim=1)


def _describe_encoding(stream: av.VideoStream) -> tuple[object, ...]:
    codec = stream.codec_context
    return codec.name, codec.width, codec.height, codec.pix_fmt, codec.extradata


def _read_packets(
    file: IO[bytes], segment: Segment, rate: Fraction, template: av.VideoStream
) -> Iterator[Any]:
    """Yield the segment's packets in decoding order, timed in frames from its start."""
    frame_count, read_count = segment.end - segment.start, 0
    with open_container(file, str(segment.path)) as container:
        stream = container.streams.video[0]
        if _describe_encoding(stream) != _describe_encoding(template):
            raise ValueError(
                f"{segment.path} differs from the first segment in its codec, frame size or "
                "encoder settings, so its packets cannot be copied."
            )
        assert stream.time_base is not None
        frames_per_tick, first_pts = stream.time_base * rate, stream.start_time or 0
        if segment.start:
            container.seek(first_pts + int(segment.start / frames_per_tick), stream=stream)
        for packet in container.demux(stream):
            if packet.pts is None:
                break
            index = round((packet.pts - first_pts) * frames_per_tick) - segment.start
            if not 0 <= index < frame_count:
                continue
            if not read_count and not packet.is_keyframe:
                raise ValueError(f"Frame {segment.start} of {segment.path} is not a keyframe.")
            packet.time_base, packet.pts, packet.duration = 1 / rate, index, 1
            yield packet
            read_count += 1
            if read_count == frame_count:
                return
    raise ValueError(
        f"{segment.path} has {read_count} frames from frame {segment.start} on, but {frame_count} "
        "were expected."
    )
