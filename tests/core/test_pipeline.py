import itertools
from dataclasses import replace

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from temporal_id.core.pipeline import GenerationOptions, generate_video
from temporal_id.core.video.compression import TemporalCompression
from temporal_id.core.video.latents import Latents, concatenate_latents
from temporal_id.core.video.schedule import build_schedule
from temporal_id.core.video.seeds import derive_window_seed
from temporal_id.core.video.writer import open_video_writer

# The frames here hold indices instead of colors.
NO_COLOR_CORRECTION = GenerationOptions(color_correction=0)


class IndexBackend:
    """A causal VAE with a stride of 4, and a model that outputs the index of each frame."""

    def __init__(self, window_length):
        self.window_length = window_length

    def encode(self, frames):
        indices = frames.flatten()
        return torch.cat([indices[:1].repeat(3), indices]).view(-1, 4).T.reshape(1, 4, -1, 1, 1)

    def decode(self, latents):
        indices = latents[0, :, :, 0, 0].T.flatten()
        assert (indices[:4] == indices[0]).all(), "a mid-video latent was put first"
        return indices[3:].reshape(-1, 1, 1, 1).clone()

    def denoise(self, request):
        window = request.window
        if window.overlap:
            assert request.overlap_frames.flatten().round().tolist() == self.get_expected_overlap(
                window
            )
        return Latents(self.encode(window.start + torch.arange(self.window_length).float()))

    def get_expected_overlap(self, window):
        return list(range(window.start, window.start + window.overlap))


def get_frame_indices(chunks):
    return torch.cat([chunk.frames for chunk in chunks]).flatten()


@given(frames=st.integers(1, 500), window_length=st.integers(21, 90), overlap=st.integers(0, 9))
def test_every_frame_is_output_once(frames, window_length, overlap):
    schedule = build_schedule(frames / 16, 16, window_length, overlap)
    backend = IndexBackend(schedule.window_length)
    chunks = list(generate_video(backend, schedule, (), NO_COLOR_CORRECTION))
    assert len(chunks) == schedule.window_count
    assert get_frame_indices(chunks).tolist() == list(range(frames))
    latents = concatenate_latents(
        schedule, [(chunk.window, chunk.latents) for chunk in chunks]
    ).video
    assert latents.shape[2] == schedule.compression.count_latents(frames)
    assert backend.decode(latents).flatten()[:frames].tolist() == list(range(frames))


shot_lists = st.dictionaries(st.integers(1, 400), st.booleans(), max_size=6).map(
    lambda cuts: [(0, False), *((frame / 16, cut) for frame, cut in sorted(cuts.items()))]
)


@given(
    frames=st.integers(50, 400),
    prefix_length=st.integers(0, 49),
    shots=shot_lists,
    chunk_length=st.integers(1, 30),
)
def test_every_frame_is_output_once_with_shots_and_prefix(
    frames, prefix_length, shots, chunk_length
):
    schedule = build_schedule(frames / 16, 16, 21, shots=shots, prefix_frame_count=prefix_length)
    footage = (
        torch.arange(float(prefix_length)).view(-1, 1, 1, 1).split(chunk_length)
        if prefix_length
        else ()
    )
    chunks = generate_video(
        IndexBackend(21), schedule, (), replace(NO_COLOR_CORRECTION, prefix_chunks=footage)
    )
    assert get_frame_indices(chunks).tolist() == list(range(frames))


@given(
    frames=st.integers(1, 900),
    shots=shot_lists,
    compression=st.sampled_from(
        [TemporalCompression(), TemporalCompression(8), TemporalCompression(17, 5, 5, 2)]
    ),
    window_length=st.integers(40, 130),
)
@example(
    frames=163,
    shots=[(0, False), (10.125, False)],
    compression=TemporalCompression(),
    window_length=40,
)
@example(
    frames=235,
    shots=[(0, False), (14.125, False), (14.1875, True)],
    compression=TemporalCompression(8),
    window_length=40,
)
def test_windows_tile_the_video_and_shots_start_on_time(frames, shots, compression, window_length):
    schedule = build_schedule(frames / 16, 16, window_length, compression=compression, shots=shots)
    position, first_windows = 0, {}
    for window in schedule.windows:
        assert (
            window.start + window.overlap
            == position
            < window.end
            <= window.start + schedule.window_length
        )
        assert window.overlap in (0, compression.round_up(window.overlap))
        first_windows.setdefault(window.shot_index, window)
        position = window.end
    assert position == frames

    def get_max_delay(boundary):
        """A shot without a cut is delayed by up to one VAE stride for each nearby boundary."""
        stride = max(compression.stride, compression.first_chunk_frames)
        return stride * sum(
            0 <= boundary.frame - c.frame < len(shots) * stride for c in schedule.shot_boundaries
        )

    for shot, window in first_windows.items():
        boundary = schedule.shot_boundaries[shot]
        delay = window.start + window.overlap - boundary.frame
        assert (window.overlap == 0) == (boundary.cut or shot == 0)
        assert (
            delay == 0 if boundary.cut else -schedule.stride / 4 <= delay < get_max_delay(boundary)
        )
    for shot, boundary in enumerate(schedule.shot_boundaries):
        end = min(
            [frames, *(later.frame for later in schedule.shot_boundaries[shot + 1 :] if later.cut)]
        )
        assert shot in first_windows or end - boundary.frame < (
            1 if boundary.cut else get_max_delay(boundary)
        )


@given(frames=st.integers(81, 2000))
def test_end_frame_is_last_frame_of_video(frames):
    schedule = build_schedule(frames / 16, 16, 81, has_end_frame=True)
    assert [window for window in schedule.windows if window.uses_end_frame] == schedule.windows[-1:]
    assert schedule.windows[-1].start + schedule.window_length == frames
    assert schedule.window_count == build_schedule(frames / 16, 16, 81).window_count
    assert get_frame_indices(
        generate_video(IndexBackend(81), schedule, (), NO_COLOR_CORRECTION)
    ).tolist() == list(range(frames))


def test_five_second_shots_add_at_most_a_quarter_more_windows():
    shots = [(seconds, False) for seconds in range(0, 60, 5)]
    baseline = build_schedule(60, 16, 81).window_count
    assert build_schedule(60, 16, 81, shots=shots).window_count <= 1.25 * baseline


def test_vae_offset_is_crossfaded_over_the_overlap():
    class OffsetBackend(IndexBackend):
        def get_expected_overlap(self, window):
            return [
                index + 6 * (window.index - 1) for index in super().get_expected_overlap(window)
            ]

        def denoise(self, request):
            return Latents(super().denoise(request).video + 6 * request.window.index)

    frames = get_frame_indices(
        generate_video(OffsetBackend(21), build_schedule(4, 16, 21), (), NO_COLOR_CORRECTION)
    )
    assert (frames.diff() - 1).max() == pytest.approx(1)


def test_non_finite_window_is_named():
    class OverflowBackend(IndexBackend):
        def denoise(self, request):
            return Latents(super().denoise(request).video / (1 - request.window.index))

    with pytest.raises(ValueError, match="infinite values in window 2"):
        list(generate_video(OverflowBackend(21), build_schedule(4, 16, 21)))


def test_one_minute_of_wan_has_13_windows():
    schedule = build_schedule(60, 16, 81)
    assert (schedule.frame_count, schedule.overlap, schedule.window_count) == (960, 5, 13)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0, 16, 81), "seconds is 0"),
        ((float("nan"), 16, 81), "seconds is nan"),
        ((1e6, 16, 81), "at most 3600"),
        ((5, -1, 81), "fps is -1"),
        ((5, 16, 5), "window of 5 frames is too short"),
        ((60, 16, 81, 45), "overlap of 45"),
    ],
)
def test_invalid_schedule_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        build_schedule(*arguments)


def test_derived_seeds_are_distinct():
    seeds = [derive_window_seed(*x) for x in itertools.product(range(6), repeat=4)]
    assert len(set(seeds)) == len(seeds)
    assert derive_window_seed(7, 0) == 7


def test_writer_preserves_frames_and_colors(tmp_path, read_video):
    frames = torch.rand(9, 1, 1, 3).expand(9, 32, 48, 3)
    path = tmp_path / "take 100%d é.mp4"
    with open_video_writer(path, 23.976, 32, 48) as write:
        write(frames[:4])
        write(frames[4:])
    decoded, codec = read_video(path)
    assert codec == "h264"
    torch.testing.assert_close(decoded, frames, atol=0.025, rtol=0)


def test_interrupt_leaves_playable_file(tmp_path, read_video):
    def write_and_interrupt():
        with open_video_writer(tmp_path / "cut.mp4", 16, 32, 48) as write:
            write(torch.rand(7, 32, 48, 3))
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_and_interrupt()
    assert len(read_video(tmp_path / "cut.mp4")[0]) == 7
