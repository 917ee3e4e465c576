"""The master's qualities, copying its packets, and its latents' scenes."""

import av
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from temporal_id.core.video.compression import TemporalCompression
from temporal_id.core.video.latents import (
    Latents,
    build_scene_layout,
    concatenate_latents,
    decode_scenes,
)
from temporal_id.core.video.remux import Segment, join_segments, probe_video
from temporal_id.core.video.schedule import build_schedule
from temporal_id.core.video.sources import FileSource
from temporal_id.core.video.writer import QUALITIES, open_video_writer

FPS, SAMPLE_RATE, HEIGHT, WIDTH = 30000 / 1001, 44100, 32, 48


def build_frames(frame_count):
    """A moving pattern, which x264 encodes with B-frames."""
    sizes = frame_count, HEIGHT, WIDTH, 3
    time, y, x, channel = torch.meshgrid(*map(torch.arange, sizes), indexing="ij")
    return 0.5 + 0.4 * torch.sin(time / 9 + y / 11 + x / 13 + channel)


def build_sweep(frame_count):
    """A rising tone, which matches no shifted copy of itself."""
    time = torch.arange(round(frame_count * SAMPLE_RATE / FPS)) / SAMPLE_RATE
    return torch.tensor([[0.5], [0.25]]) * torch.sin(1000 * time + 2000 * time**2)


def write_video(path, frames, quality, waveform=None, keyframes=()):
    sample_rate = None if waveform is None else SAMPLE_RATE
    with open_video_writer(path, FPS, *frames.shape[1:3], sample_rate, quality, keyframes) as write:
        write(frames, waveform)
    return path


def read_frames(path):
    return torch.stack([frame.image for frame in FileSource(path, "video").read_frames()])


def read_waveform(path, frame_count):
    return FileSource(path, "video").read_audio(SAMPLE_RATE, frame_count / FPS)


def test_lossless_equals_its_input_to_16_bits_and_its_audio_to_24(tmp_path):
    frames, waveform = torch.rand(5, HEIGHT, WIDTH, 3), build_sweep(5)
    path = write_video(tmp_path / "a.mp4", frames, "lossless", waveform)
    assert (read_frames(path) - frames).abs().max() <= 0.51 / 65535
    assert (read_waveform(path, 5) - waveform).abs().max() <= 2**-23


def test_10_bit_has_every_level_from_black_to_white(tmp_path):
    # Limited range has 877 levels, each a frame of its own here.
    frames = torch.linspace(0, 1, 877).view(-1, 1, 1, 1).expand(-1, 16, 16, 3)[::3]
    path = write_video(tmp_path / "a.mp4", frames, "10-bit")
    with av.open(path) as container:
        decoded = list(container.decode(video=0))
    assert decoded[0].format.name == "yuv422p10le"
    luma = [int.from_bytes(bytes(frame.planes[0])[:2], "little") for frame in decoded]
    assert luma == pytest.approx(list(range(64, 941, 3)), abs=1)
    # Rounding to 8 bits alone would give a mean of 0.25 / 255.
    assert (read_frames(path) - frames).abs().mean() < 0.1 / 255


def test_unknown_quality_is_refused_before_a_file_is_created(tmp_path):
    with pytest.raises(ValueError, match=r"quality is 'best'.* lossless"):
        write_video(tmp_path / "a.mp4", build_frames(1), "best")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("quality", QUALITIES)
@settings(max_examples=4)
@given(cuts=st.sets(st.integers(1, 29), min_size=1, max_size=4))
def test_split_and_joined_video_keeps_its_frames_and_audio(tmp_path_factory, quality, cuts):
    directory, starts = tmp_path_factory.mktemp("remux"), sorted({0, *cuts})
    waveform = build_sweep(30)
    film = write_video(directory / "film.mp4", build_frames(30), quality, waveform, starts)
    frames, segments = read_frames(film), []
    for start, end in zip(starts, [*starts[1:], 30], strict=True):
        join_segments([Segment(film, start, end)], FPS, path := directory / f"{start}.mp4")
        assert torch.equal(read_frames(path), frames[start:end])
        assert probe_video(path) == (Segment(path, 0, end - start), FPS)
        segments.append(Segment(path, 0, end - start))

    join_segments(segments, FPS, joined := directory / "joined.mp4")

    assert torch.equal(read_frames(joined), frames)
    error = (read_waveform(joined, 30) - waveform).abs()
    # A shift of two samples would give a mean error of 0.04.
    assert error.mean() < 0.015 if quality == "standard" else error.max() <= 2**-23


def test_segments_that_cannot_be_copied_are_refused(tmp_path):
    frames, destination = build_frames(12), tmp_path / "joined.mp4"
    first = Segment(write_video(tmp_path / "a.mp4", frames, "standard"), 0, 12)
    other = Segment(write_video(tmp_path / "b.mp4", frames, "10-bit"), 0, 12)
    with pytest.raises(ValueError, match=r"b\.mp4 differs from the first segment"):
        join_segments([first, other], FPS, destination)
    with pytest.raises(ValueError, match=r"Frame 5 of .* is not a keyframe"):
        join_segments([first._replace(start=5)], FPS, destination)
    with pytest.raises(ValueError, match=r"has 12 frames .* but 13 were expected"):
        join_segments([first._replace(end=13)], FPS, destination)


class IndexVae:
    """A causal VAE on frame indices. A latent holds its last frame's, and has no other content."""

    def __init__(self, compression):
        self.compression, self.max_frame_count = compression, 0

    def encode(self, start, frame_count):
        counts = range(1, self.compression.count_latents(frame_count) + 1)
        indices = [start + self.compression.count_frames(count) - 1 for count in counts]
        return torch.tensor(indices).float().view(1, 1, -1, 1, 1)

    def decode(self, latents):
        first, *others = latents.flatten().tolist()
        offsets = range(1 - self.compression.stride, 1)
        frames = [first, *(last + offset for last in others for offset in offsets)]
        self.max_frame_count = max(self.max_frame_count, len(frames))
        return torch.tensor(frames).view(-1, 1, 1, 1)


@given(
    frame_count=st.integers(60, 400),
    prefix_length=st.just(0) | st.integers(1, 50),
    cuts=st.dictionaries(st.integers(1, 400), st.booleans(), max_size=5),
    stride=st.sampled_from([4, 8]),
    data=st.data(),
)
def test_any_range_of_scenes_decodes_to_its_frames(frame_count, prefix_length, cuts, stride, data):
    vae = IndexVae(TemporalCompression(stride))
    shots = [(0, False), *((frame / 16, cut) for frame, cut in sorted(cuts.items()))]
    options = {"compression": vae.compression, "prefix_frame_count": prefix_length}
    schedule = build_schedule(frame_count / 16, 16, 33, shots=shots, **options)
    scene_starts = {0, *(window.index for window in schedule.windows if not window.overlap)}
    bounds = st.sampled_from(sorted({*scene_starts, schedule.window_count}))
    windows = schedule.windows[slice(*sorted(data.draw(st.sets(bounds, min_size=2, max_size=2))))]
    results = [(window, Latents(vae.encode(window.start, 33))) for window in windows]
    video, layout = (
        concatenate_latents(schedule, results).video,
        build_scene_layout(schedule, results),
    )

    frames = torch.cat(list(decode_scenes(video, layout, vae.decode))).flatten()

    assert frames.tolist() == list(range(windows[0].start + windows[0].overlap, windows[-1].end))
    assert vae.max_frame_count <= 33 + 7 * stride
