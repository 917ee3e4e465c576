"""Synthesizes small media files whose frames and audio identify their own timestamps."""

from fractions import Fraction

import av
import numpy as np
import torch

SAMPLE_RATE = 48000
# Frame n has the gray level n * LEVEL_STEP.
LEVEL_STEP = 4


def make_image(index, height=32, width=64):
    """Return frame `index`. Its top left corner is white and its top right corner is red."""
    image = np.full((height, width, 3), index * LEVEL_STEP, np.uint8)
    image[:8, :8], image[:8, -8:] = 255, (255, 0, 0)
    return image


def get_frame_index(pixels):
    return round(float(pixels[len(pixels) // 2, pixels.shape[1] // 2, 1]) / LEVEL_STEP)


def make_beep(seconds, beep_time, sample_rate=SAMPLE_RATE, gains=(1.0,)):
    """Return [channel, sample] with a 1 kHz tone of amplitude 0.5 for 0.1 s from `beep_time`."""
    time = torch.arange(round(seconds * sample_rate)) / sample_rate - beep_time
    tone = 0.5 * torch.sin(2000 * torch.pi * time) * ((time >= 0) & (time < 0.1))
    return torch.tensor(gains)[:, None] * tone


def find_beep_time(waveform, sample_rate=SAMPLE_RATE):
    return int((waveform[0].abs() > 0.15).nonzero()[0]) / sample_rate


def add_video(container, images, times=None, codec="libx264", pix_fmt="yuv420p", **attributes):
    """Add a 10 fps stream and return its packets. `times` has each frame's start, then the end."""
    times = times or [index / 10 for index in range(len(images) + 1)]
    height, width = images[0].shape[:2]
    stream = container.add_stream(codec, rate=10, width=width, height=height, pix_fmt=pix_fmt)
    stream.codec_context.gop_size = 8
    if codec == "libx264":
        stream.codec_context.options = {"qp": "4", "x264-params": "scenecut=0:b-adapt=0"}
    elif codec.startswith("mpeg"):
        stream.codec_context.qmax = 2
    if orientation := attributes.pop("orientation", None):
        stream.set_display_rotation(*orientation)
    stream.disposition = attributes.pop("disposition", stream.disposition)
    matrix = attributes.pop("matrix", None)
    for name, value in attributes.items():
        setattr(stream.codec_context, name, value)

    def encode():
        ticks = [round(10 * time) for time in times]
        durations = dict(zip(ticks, np.diff(ticks).tolist(), strict=False))
        for image, tick in zip([*images, None], ticks, strict=True):
            frame = None
            if image is not None:
                frame = av.VideoFrame.from_ndarray(image).reformat(
                    format=pix_fmt, dst_colorspace=matrix
                )
                frame.pts, frame.time_base = tick, Fraction(1, 10)
            for packet in stream.encode(frame):
                packet.duration = durations[packet.pts]
                yield packet

    return encode()


def add_audio(container, segments, codec="aac", layout="mono", rate=SAMPLE_RATE, is_default=False):
    """Add a stream and return its packets. `segments` maps start times to waveforms."""
    stream = container.add_stream(codec, rate=rate, layout=layout)
    if is_default:
        stream.disposition = av.stream.Disposition.default

    def encode():
        for time, waveform in segments.items():
            for offset in range(0, waveform.shape[1], 1024):
                block = waveform[:, offset : offset + 1024].contiguous().numpy()
                frame = av.AudioFrame.from_ndarray(block, "fltp", layout)
                frame.sample_rate, frame.time_base = rate, Fraction(1, rate)
                frame.pts = round(time * rate) + offset
                yield from stream.encode(frame)
        yield from stream.encode(None)

    return encode()


def write_media(path, *streams, **options):
    """Write `streams`: functions that add a stream to a container and return its packets."""
    with av.open(str(path), "w", options=options) as container:
        packet_iterators = [add_stream(container) for add_stream in streams]
        packets = [packet for iterator in packet_iterators for packet in iterator]
        container.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return path


def video_stream(frame_count=30, start=0.0, first_index=0, **settings):
    """Return a `write_media` stream of `make_image` frames, unless `images` is given."""
    images = settings.pop("images", None)
    images = images or [make_image(first_index + index) for index in range(frame_count)]
    times = settings.pop("times", None) or [start + i / 10 for i in range(len(images) + 1)]
    return lambda container: add_video(container, images, times, **settings)


def audio_stream(segments, **settings):
    return lambda container: add_audio(container, segments, **settings)
