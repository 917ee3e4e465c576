import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from media_files import (
    SAMPLE_RATE,
    audio_stream,
    find_beep_time,
    make_beep,
    video_stream,
    write_media,
)

from temporal_id.core.video import waveform as waveform_module
from temporal_id.core.video.audio_buffer import AudioBuffer
from temporal_id.core.video.schedule import build_schedule
from temporal_id.core.video.sources import FileSource
from temporal_id.core.video.waveform import Audio, convert_audio
from temporal_id.core.video.writer import open_video_writer

CENTER_GAIN = math.sqrt(0.5)


def read_waveform(path, seconds=3.0, trim=()):
    waveform = FileSource(path, "extend", *trim).read_audio(SAMPLE_RATE, seconds)
    assert waveform.shape == (2, round(seconds * SAMPLE_RATE))
    return waveform


@pytest.mark.parametrize(
    ("suffix", "codec"), [("mp4", "aac"), ("mkv", "libopus"), ("mkv", "flac"), ("ts", "mp2")]
)
@settings(max_examples=8)
@given(
    video_start=st.sampled_from([0, 0.5]),
    audio_start=st.sampled_from([0, 0.3, 0.8]),
    offset=st.sampled_from([0, 10]),
    trim_start=st.sampled_from([0, 0.2, 1.1]),
)
def test_audio_is_synchronized_with_the_first_frame(
    tmp_path_factory, suffix, codec, video_start, audio_start, offset, trim_start
):
    """The beep coincides with frame 15."""
    beep = make_beep(2.5, video_start + 1.5 - audio_start)
    path = write_media(
        tmp_path_factory.getbasetemp() / f"offset.{suffix}",
        video_stream(20, offset + video_start),
        audio_stream({offset + audio_start: beep}, codec=codec),
    )
    skipped_frame_count = 20 - FileSource(path, "extend", trim_start).count_frames(10)
    beep_time = find_beep_time(read_waveform(path, 2, [trim_start]))
    assert beep_time == pytest.approx(1.5 - skipped_frame_count / 10, abs=0.012)


@pytest.mark.parametrize("gap", [0.04, 0.4])
@pytest.mark.parametrize("rate", [22050, 48000])
def test_gap_in_the_audio_is_silence(tmp_path, gap, rate):
    segments = {0: torch.zeros(1, rate // 2), 0.5 + gap: make_beep(1, 0.5 - gap, rate)}
    audio = audio_stream(segments, codec="pcm_s16le", rate=rate)
    path = write_media(tmp_path / "a.mkv", video_stream(), audio)
    assert find_beep_time(read_waveform(path)) == pytest.approx(1, abs=0.002)


def test_rounded_timestamps_do_not_click(tmp_path):
    noise = torch.rand(2, SAMPLE_RATE) - 0.5
    audio = audio_stream({0: noise}, codec="pcm_f32le", layout="stereo")
    assert torch.equal(
        read_waveform(write_media(tmp_path / "a.mkv", video_stream(), audio), 1), noise
    )


def test_audio_format_may_change_midstream(tmp_path):
    mono = audio_stream({1: torch.zeros(1, SAMPLE_RATE // 2)}, codec="mp2")
    stereo = audio_stream(
        {2: make_beep(1, 0.5, 32000, (1, 1))}, codec="mp2", layout="stereo", rate=32000
    )
    first = write_media(tmp_path / "a.ts", video_stream(10, 1), mono)
    second = write_media(tmp_path / "b.ts", video_stream(10, 2), stereo)
    waveform = read_waveform(first.read_bytes() + second.read_bytes(), 2)
    assert find_beep_time(waveform) == pytest.approx(1.5, abs=0.012)


@pytest.mark.parametrize(("default_index", "expected"), [(None, 0.5), (1, 1.0), (2, 1.5)])
def test_default_audio_track_is_read(tmp_path, default_index, expected):
    tracks = [
        audio_stream({0: make_beep(2, time)}, codec="flac", is_default=index == default_index)
        for index, time in enumerate([0.5, 1.0, 1.5])
    ]
    path = write_media(tmp_path / "a.mkv", video_stream(), *tracks)
    assert find_beep_time(read_waveform(path)) == pytest.approx(expected, abs=0.002)


def test_file_without_audio_has_no_waveform(tmp_path):
    path = write_media(tmp_path / "a.mp4", video_stream(2))
    assert FileSource(path, "a").read_audio(8000, 1) is None


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
def test_only_the_audio_of_the_trim_is_decoded(tmp_path, monkeypatch, suffix):
    video = video_stream(60, times=[index / 2 for index in range(61)])
    audio = audio_stream({0: make_beep(30, 21, 8000) + make_beep(30, 22.1, 8000)}, rate=8000)
    path = write_media(tmp_path / f"a.{suffix}", video, audio)
    durations, decode_stream = [], waveform_module.decode_stream

    def record_durations(*arguments):
        for frame in decode_stream(*arguments):
            durations.append(frame.samples / frame.sample_rate)
            yield frame

    monkeypatch.setattr(waveform_module, "decode_stream", record_durations)
    waveform = read_waveform(path, 3, [20, 2])
    assert (waveform[0].abs() > 0.15).any()
    assert not waveform[:, 2 * SAMPLE_RATE :].any()
    assert sum(durations) < 8


@pytest.mark.parametrize(
    ("gains", "expected"),
    [
        ([1], [1, 1]),
        ([1, 0], [1, 0]),
        ([0, 0, 1], [CENTER_GAIN] * 2),
        ([0, 0, 1, 0], [CENTER_GAIN, 0]),
        ([0, 0, 1, 0, 0], [CENTER_GAIN] * 2),
        ([0, 0, 1, 0, 0, 0], [CENTER_GAIN] * 2),
        ([0, 1, 0, 1, 0, 0], [0, 1]),
        ([0, 0, 0, 0, 0, 1], [0, CENTER_GAIN]),
        ([0, 0, 1, 0, 0, 0, 0], [CENTER_GAIN] * 2),
        ([0, 0, 1, 0, 0, 0, 0, 0], [CENTER_GAIN] * 2),
        # The sum would clip, so it is scaled to full scale.
        ([1, 1, 1, 1, 1, 1], [2, 2]),
    ],
)
def test_downmix_follows_itu_r_bs_775(gains, expected):
    audio = Audio(make_beep(0.2, 0, gains=gains), SAMPLE_RATE)
    stereo = convert_audio(audio, SAMPLE_RATE, None, "audio")
    torch.testing.assert_close(stereo, make_beep(0.2, 0, gains=expected))


@pytest.mark.parametrize(
    ("layout", "gains", "expected"), [("mono", [1], 1), ("5.1", [0, 0, 1, 0, 0, 0], CENTER_GAIN)]
)
def test_file_audio_gets_the_same_downmix(tmp_path, layout, gains, expected):
    audio = audio_stream({0: make_beep(1, 0.5, gains=gains)}, codec="pcm_f32le", layout=layout)
    stereo = read_waveform(write_media(tmp_path / "a.mkv", video_stream(10), audio), 1)
    torch.testing.assert_close(stereo, make_beep(1, 0.5, gains=[expected] * 2))


def test_unknown_channel_count_is_an_error():
    with pytest.raises(ValueError, match="audio has 12 audio channels"):
        convert_audio(Audio(torch.zeros(12, 100), 8000), 8000, None, "audio")


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_non_finite_input_audio_is_an_error(tmp_path, value):
    waveform = torch.zeros(1, SAMPLE_RATE)
    waveform[0, SAMPLE_RATE // 2] = value
    audio = audio_stream({0: waveform}, codec="pcm_f32le")
    with pytest.raises(ValueError, match=r"extend has NaN or infinite .* at 0\.50 s"):
        read_waveform(write_media(tmp_path / "a.mkv", video_stream(10), audio))
    with pytest.raises(ValueError, match=r"NaN or infinite .* at 0\.50 s"):
        AudioBuffer(build_schedule(1, 16, 17, 5), SAMPLE_RATE, waveform)


@pytest.mark.parametrize("value", [math.nan, math.inf, 1e30])
def test_non_finite_generated_audio_gives_a_playable_file(tmp_path, value):
    generated = make_beep(1, 0.25, gains=(1, 1))
    generated[:, 30000:31000] = value
    schedule = build_schedule(1, 16, 17, 5)
    audio_buffer = AudioBuffer(schedule, SAMPLE_RATE)
    audio_buffer.add_window(schedule.windows[0], generated)
    assert audio_buffer.get_range(0, 16).abs().max() <= 1
    with open_video_writer(tmp_path / "a.mp4", 16, 32, 32, SAMPLE_RATE) as write:
        write(torch.zeros(16, 32, 32, 3), generated)
    assert find_beep_time(read_waveform(tmp_path / "a.mp4", 1)) == pytest.approx(0.25, abs=0.002)


def test_input_audio_is_kept_and_generated_audio_fades_at_a_cut():
    schedule = build_schedule(2, 16, 17, 5, shots=[(0, False), (1, True)])
    audio_buffer = AudioBuffer(schedule, 8000, torch.full((2, 4000), -0.5))
    for window in schedule.windows:
        audio_buffer.add_window(window, torch.full((2, 8000), 0.5))
    waveform = audio_buffer.get_range(0, 32)[0]
    assert waveform[[0, 3960, 4000, 7960, 7999, 8000, 8040]].tolist() == [
        -0.5,
        -0.5,
        0.5,
        0.5,
        0,
        0,
        0.5,
    ]
    assert waveform.diff().abs().max() < 0.04
