"""Opens media containers, selects their streams, and decodes a stream from a given time."""

from collections.abc import Generator, Sequence
from contextlib import suppress
from itertools import dropwhile
from typing import IO, Any

import av
from av.container import InputContainer
from av.stream import Disposition, Stream

# Seconds before the target at which the first seek aims. Audio decoders need the pre-roll.
SEEK_MARGIN = 0.25


class CorruptVideoError(ValueError):
    def __init__(self, name: str, reason: object) -> None:
        super().__init__(
            f"{name} is damaged, or is not a video that FFmpeg reads ({reason}). "
            "Copy it again, or export it as MP4."
        )


def open_container(file: IO[bytes], name: str) -> InputContainer:
    """Take a file object, so that FFmpeg never parses a file name as a protocol or a pattern."""
    file.seek(0)
    try:
        # With no protocol allowed, a playlist cannot reference other files or addresses.
        return av.open(file, "r", container_options={"protocol_whitelist": "none"})
    except (av.FFmpegError, OSError) as error:
        raise CorruptVideoError(name, error.strerror) from error


def select_stream[S: Stream](streams: Sequence[S]) -> S | None:
    """Return the default stream, or else the first, ignoring cover art and unknown codecs."""
    decodable = (
        stream
        for stream in streams
        if stream.codec_context is not None and Disposition.attached_pic not in stream.disposition
    )
    return max(decodable, key=lambda s: Disposition.default in s.disposition, default=None)


def get_start_time(container: InputContainer) -> float:
    """Return the timestamp, in seconds, that a player displays as 0:00."""
    # A negative start time is an audio encoder's priming, which is not played.
    return max(0, container.start_time or 0) / av.time_base


def _is_decodable(packet: "av.Packet[Any]") -> bool:
    """Reject Theora's empty packets, which repeat a frame, but not the final flush packet."""
    return packet.size > 0 or packet.pts is None


def decode_stream(
    file: IO[bytes], name: str, stream_index: int, timestamp: float | None
) -> Generator[Any]:
    """Yield a stream's frames from a keyframe before `timestamp`, or from its start for None.

    A seek may overshoot (MPEG-TS has no index), so it is repeated with a growing margin.
    """
    margin = SEEK_MARGIN
    while True:
        with open_container(file, name) as container:
            packets = filter(_is_decodable, container.demux(container.streams[stream_index]))
            if timestamp is None or timestamp - margin <= get_start_time(container):
                yield from (frame for packet in packets for frame in packet.decode())
                return
            keyframe_packets = dropwhile(lambda packet: not packet.is_keyframe, packets)
            frames = (frame for packet in keyframe_packets for frame in packet.decode())
            first: Any = None
            with suppress(av.FFmpegError):
                container.seek(round((timestamp - margin) * av.time_base))
                first = next(frames, None)
            if first and first.key_frame and first.time is not None and first.time <= timestamp:
                yield first
                yield from frames
                return
        margin *= 4
