"""Scanning and reading a second pass's source, and schedules with its cuts or with end images."""

from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from temporal_id.core.image_ops import resize
from temporal_id.core.video.compression import TemporalCompression
from temporal_id.core.video.parts import split_into_parts
from temporal_id.core.video.schedule import build_schedule
from temporal_id.core.video.second_pass import SourceReader, scan_source
from temporal_id.core.video.sources import ConcatenatedSource, FileSource, TensorSource
from temporal_id.core.video.writer import open_video_writer

COMPRESSIONS = TemporalCompression(), TemporalCompression(8), TemporalCompression(17, 5, 5, 2)


def build_pan(seed, frame_count):
    texture = resize(torch.rand(4, 16, 3, generator=torch.Generator().manual_seed(seed)), 32, 128)
    return torch.stack([texture[:, index : index + 48] for index in range(frame_count)])


@pytest.mark.parametrize("fps", [16, 30000 / 1001])
def test_scan_finds_the_exact_cuts_and_frame_count_of_a_file(tmp_path, fps):
    frames, path = torch.cat([build_pan(0, 11), build_pan(1, 2), build_pan(2, 30)]), tmp_path / "a"
    with open_video_writer(path, fps, 32, 48) as write_chunk:
        write_chunk(frames)
    video = FileSource(path, "source")
    assert scan_source(video)[1:] == (pytest.approx(fps), 43, (32, 48), (11, 13))
    assert video.read_sample_rate() is None


def test_dissolve_is_not_a_cut():
    frames = build_pan(0, 30).lerp(build_pan(1, 30), torch.linspace(0, 1, 30).view(-1, 1, 1, 1))
    assert scan_source(TensorSource(frames, 16, "source")).cuts == ()


def test_concatenation_has_the_highest_frame_rate_of_its_parts():
    parts = TensorSource(build_pan(0, 8), 8, "a"), TensorSource(build_pan(1, 16), 16, "b")
    source = scan_source(ConcatenatedSource(parts, "source"))
    assert (source.fps, source.frame_count, source.cuts) == (16, 32, (16,))


def test_window_is_padded_within_its_scene_in_any_order():
    frames = torch.cat([build_pan(0, 18), build_pan(1, 9)])
    source = scan_source(TensorSource(frames, 16, "source"))
    schedule = build_schedule(source.seconds, 16, 13, source_cuts=source.cuts)
    reader = SourceReader(source, schedule)
    for index, start, last_frame in [(0, 0, 17), (1, 8, 17), (2, 18, 26), (0, 0, 17)]:
        expected = frames[torch.arange(start, start + 13).clamp(max=last_frame)]
        assert torch.equal(reader.read_window(schedule.windows[index], 32, 48), expected)


def test_enlargement_is_closer_to_the_original_than_bilinear():
    original = resize(torch.rand(16, 24, 3, generator=torch.Generator().manual_seed(0)), 64, 96)
    small = resize(original, 32, 48)
    source, schedule = scan_source(TensorSource(small[None], 16, "")), build_schedule(1 / 16, 16, 5)
    enlarged = SourceReader(source, schedule).read_first_image(schedule.windows[0], 64, 96)
    bilinear_error = (resize(small, 64, 96) - original).abs().mean()
    assert (enlarged - original).abs().mean() < 0.8 * bilinear_error


@pytest.mark.parametrize(
    ("shot_frames", "cuts", "expected"),
    [([30], [32], [32]), ([30], [35], [30]), ([30], [29, 30], [30]), ([29, 32], [30], [30, 32])],
)
def test_shot_starts_on_a_nearby_cut_of_the_source(shot_frames, cuts, expected):
    shots = [(frame / 16, False) for frame in (0, *shot_frames)]
    schedule = build_schedule(4, 16, 21, shots=shots, source_cuts=cuts)
    assert [shot.frame for shot in schedule.shot_boundaries[1:]] == expected


def assert_covers_every_frame(schedule):
    windows = schedule.windows
    assert (windows[0].start, windows[-1].end) == (0, schedule.frame_count)
    for previous, window in pairwise(windows):
        assert window.start + window.overlap == previous.end < window.end
        assert window.start >= previous.start
    assert all(window.end - window.start <= schedule.window_length for window in windows)


@given(
    compression=st.sampled_from(COMPRESSIONS),
    source_cuts=st.sets(st.integers(1, 199), max_size=5),
    cut_by_frame=st.dictionaries(st.integers(1, 199), st.booleans(), max_size=4),
)
def test_no_window_crosses_a_cut(compression, source_cuts, cut_by_frame):
    shots = [(0, False), *((frame / 16, cut) for frame, cut in sorted(cut_by_frame.items()))]
    schedule = build_schedule(
        12.5, 16, 33, compression=compression, shots=shots, source_cuts=source_cuts
    )
    assert_covers_every_frame(schedule)
    cuts = source_cuts | {shot.frame for shot in schedule.shot_boundaries if shot.cut}
    assert {window.start for window in schedule.windows if not window.overlap} == cuts | {0}
    for window in schedule.windows:
        scene_end = min(frame for frame in (*cuts, 200) if frame > window.start)
        assert window.end <= schedule.get_scene_end(window) == scene_end
    part_shots = [{x.shot_index for x in part} for part in split_into_parts(schedule.windows, 3)]
    assert sum(map(len, part_shots)) == len(set.union(*part_shots))


SHOT_LISTS = st.lists(
    st.tuples(st.integers(1, 90), st.booleans(), st.booleans()), min_size=1, max_size=4
)


def build_shot_schedule(shots, compression):
    """`shots` holds each shot's frame count, whether it cuts, and whether it has an end image."""
    starts = [sum(shot[0] for shot in shots[:index]) for index in range(len(shots) + 1)]
    return build_schedule(
        starts[-1] / 16,
        16,
        33,
        compression=compression,
        shots=[(start / 16, cut) for start, (_, cut, _) in zip(starts, shots, strict=False)],
        end_image_shots={index for index, shot in enumerate(shots) if shot[2]},
    )


@given(compression=st.sampled_from(COMPRESSIONS), shots=SHOT_LISTS)
def test_each_end_image_is_on_its_shots_last_frame(compression, shots):
    schedule = build_shot_schedule(shots, compression)
    assert_covers_every_frame(schedule)
    ends = [*(shot.frame for shot in schedule.shot_boundaries[1:]), schedule.frame_count]
    expected = [(index, ends[index]) for index, shot in enumerate(shots) if shot[2]]
    windows = [window for window in schedule.windows if window.uses_end_image]
    assert [(window.shot_index, window.end) for window in windows] == expected
    for window in windows:
        if window.index and schedule.windows[window.index - 1].shot_index == window.shot_index:
            assert window.end - window.start == schedule.window_length


@given(compression=st.sampled_from(COMPRESSIONS), first=SHOT_LISTS, second=SHOT_LISTS)
def test_scenes_windows_do_not_depend_on_other_scenes(compression, first, second):
    def describe_windows(shots):
        windows = build_shot_schedule(shots, compression).windows
        return [(x.end - x.start, x.overlap, x.uses_end_image) for x in windows]

    second[0] = second[0][0], True, second[0][2]
    assert describe_windows(first + second) == describe_windows(first) + describe_windows(second)
