import io
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from av.stream import Disposition
from hypothesis import example, given, settings
from hypothesis import strategies as st
from media_files import (
    audio_stream,
    get_frame_index,
    make_beep,
    make_image,
    video_stream,
    write_media,
)
from PIL import Image

from temporal_id.core.image_ops import Box
from temporal_id.core.video import reader
from temporal_id.core.video.reader import open_video
from temporal_id.core.video.sources import FileSource
from temporal_id.core.video.writer import open_video_writer

GREEN = 40, 180, 60
SEEK_CODECS = {
    "a.mp4": "libx264",
    "a.mkv": "libx264",
    "a.ts": "libx264",
    "a.avi": "libx264",
    "a.flv": "libx264",
    "a.h264": "libx264",
    "mpeg2.ts": "mpeg2video",
    "mpeg4.avi": "mpeg4",
}


def read_indices(path, fps=10, start=0.0, seconds=0.0):
    frames = FileSource(path, "extend", start, seconds).resample(fps)
    return [get_frame_index(frame.pixels) for frame in frames]


def read_first_image(path, crop=None):
    with open_video(path, crop=crop) as video:
        image = next(iter(video)).pixels
    assert image.shape == (video.height, video.width, 3)
    return image


def write_solid(path, color, height=32, width=64, **settings):
    images = [np.full((height, width, 3), color, np.uint8)]
    return write_media(path, video_stream(images=images, **settings))


@pytest.fixture(scope="module")
def seekable_files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("seekable")
    return {
        name: write_media(
            directory / name, video_stream(50, 7.0 if name.endswith("ts") else 0, codec=codec)
        )
        for name, codec in SEEK_CODECS.items()
    }


def test_written_frames_are_read_back_with_their_colors(tmp_path):
    frames = torch.rand(5, 1, 1, 3).expand(5, 32, 48, 3)
    with open_video_writer(tmp_path / "a.mp4", 16, 32, 48) as write:
        write(frames)
    for source in (tmp_path / "a.mp4", io.BytesIO((tmp_path / "a.mp4").read_bytes())):
        with open_video(source) as video:
            assert (video.fps, video.height, video.width, video.seconds) == (16, 32, 48, 5 / 16)
            times, images = zip(*((f.time, f.image) for f in video), strict=True)
        assert times == pytest.approx([n / 16 for n in range(5)])
        assert torch.allclose(torch.stack(images), frames, atol=0.025)


def test_four_write_and_read_cycles_add_no_color_bias(tmp_path):
    noise = 0.3 + 0.5 * torch.rand(4, 3, 6, 8)
    upscaled = torch.nn.functional.interpolate(noise, (96, 128), mode="bilinear")
    original = frames = upscaled.movedim(1, -1)
    for cycle in range(4):
        with open_video_writer(path := tmp_path / f"{cycle}.mp4", 16, 96, 128) as write:
            write(frames)
        (frames,) = FileSource(path, "extend").read_chunks(16, 96, 128, 4)
    assert (255 * (frames - original).mean((0, 1, 2))).tolist() == pytest.approx([0] * 3, abs=0.5)


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts", "avi"])
@pytest.mark.parametrize(
    ("fps", "expected"), [(10, range(6)), (5, [0, 2, 4]), (20, sorted([*range(6)] * 2))]
)
def test_resampling_drops_or_repeats_frames(tmp_path, suffix, fps, expected):
    path = write_media(tmp_path / f"a.{suffix}", video_stream(6))
    assert read_indices(path, fps) == list(expected)


def test_gif_holds_its_last_frame(tmp_path):
    first, *others = (Image.fromarray(make_image(index)) for index in range(3))
    first.save(tmp_path / "a.gif", save_all=True, append_images=others, duration=[120, 120, 1960])
    assert read_indices(tmp_path / "a.gif", 16) == [0, 0, 1, 1] + [2] * 31
    assert read_indices(tmp_path / "a.gif", 10, start=1.0, seconds=0.5) == [2] * 5


@settings(max_examples=40)
@given(
    # With B-frames, FFmpeg's MP4 muxer does not always record the last frame's duration.
    encoding=st.sampled_from([("mp4", 0), ("mkv", 0), ("mkv", 3)]),
    durations=st.lists(st.sampled_from([1, 1, 2, 15]), min_size=2, max_size=12),
)
@example(encoding=("mp4", 3), durations=[1, 15, 1, 1, 1, 1, 15])
def test_variable_rate_frames_keep_their_durations(tmp_path_factory, encoding, durations):
    suffix, b_frame_count = encoding
    times = (np.cumsum([0, *durations]) / 10).tolist()
    path = tmp_path_factory.getbasetemp() / f"variable.{suffix}"
    write_media(path, video_stream(len(durations), times=times, max_b_frames=b_frame_count))
    assert read_indices(path) == np.repeat(range(len(durations)), durations).tolist()


@pytest.mark.parametrize("name", SEEK_CODECS)
@settings(max_examples=20)
@given(start=st.integers(0, 490), duration=st.just(0) | st.integers(10, 200))
def test_trim_has_the_frames_that_start_within_it(seekable_files, name, start, duration):
    expected = [i for i in range(50) if start <= 10 * i < start + (duration or 500)]
    assert read_indices(seekable_files[name], 10, start / 100, duration / 100) == expected


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
def test_trim_decodes_only_nearby_frames(seekable_files, name, monkeypatch):
    decoded, decode_stream = [], reader.decode_stream

    def record_frames(*arguments):
        for frame in decode_stream(*arguments):
            decoded.append(frame)
            yield frame

    monkeypatch.setattr(reader, "decode_stream", record_frames)
    assert read_indices(seekable_files[name], 10, 3.6, 0.2) == [36, 37]
    # One group of 8 pictures at most, the trim, and two frames of lookahead.
    assert len(decoded) <= 12


@pytest.mark.parametrize("name", SEEK_CODECS)
@pytest.mark.parametrize("start", [5, 60])
def test_trim_past_the_end_is_an_error(seekable_files, name, start):
    with pytest.raises(ValueError, match=rf"extend starts at {start} s .* ends at 5\.\d\d s"):
        FileSource(seekable_files[name], "extend", start, 1).count_frames(16)


def test_timestamps_that_restart_are_an_error(seekable_files):
    joined = seekable_files["a.ts"].read_bytes() * 2
    with pytest.raises(ValueError, match=r"timestamps jump from 11\.9 to 7\.0 s"):
        FileSource(joined, "extend").count_frames(10)


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_display_matrix_is_applied(tmp_path, degrees, is_mirrored):
    path = write_media(tmp_path / "a.mp4", video_stream(1, orientation=(degrees, is_mirrored)))
    # FFmpeg rotates counterclockwise, and then mirrors.
    expected = np.rot90(make_image(0), degrees // 90)[:, :: -1 if is_mirrored else 1]
    assert np.abs(read_first_image(path).numpy() - expected.astype(float)).mean() < 2


def test_crop_follows_rotation_and_non_square_pixels(tmp_path):
    stream = video_stream(2, orientation=(-90,), sample_aspect_ratio=Fraction(2))
    path = write_media(tmp_path / "a.mp4", stream)
    image = read_first_image(path)
    assert image.shape == (128, 32, 3)
    assert image[:12, -6:].min() > 230
    assert torch.equal(read_first_image(path, Box(4, 20, 10, 12)), image[8:28, 20:32])


@pytest.mark.parametrize(
    ("height", "width", "matrix", "tag"),
    [
        (720, 1280, "ITU709", 2),
        (1280, 720, "ITU709", 2),
        (576, 720, "ITU601", 2),
        (832, 480, "ITU601", 2),
        (720, 1280, "ITU601", 6),
        (32, 64, "ITU709", 1),
    ],
)
def test_color_matrix_follows_the_tag_or_else_the_size(tmp_path, height, width, matrix, tag):
    path = write_solid(tmp_path / "a.mp4", GREEN, height, width, matrix=matrix, colorspace=tag)
    assert read_first_image(path)[9, 9].tolist() == pytest.approx(GREEN, abs=2)


@pytest.mark.parametrize(
    ("primaries", "signal", "height", "settings"),
    [
        (12, (89, 177, 77), 32, {"colorspace": 1, "matrix": "ITU709"}),
        (9, (115, 174, 79), 32, {"colorspace": 9, "matrix": "BT2020"}),
        (12, (89, 177, 77), 33, {"pix_fmt": "yuv444p10le"}),
    ],
)
def test_wide_gamut_is_converted_to_srgb(tmp_path, primaries, signal, height, settings):
    path = write_solid(tmp_path / "a.mp4", signal, height, color_primaries=primaries, **settings)
    # Near the edge of the gamut, one level of the signal is several levels of red.
    assert read_first_image(path)[9, 9].tolist() == pytest.approx(GREEN, abs=6)


def test_hdr_is_tone_mapped(tmp_path):
    # The skin tone (208, 144, 112) in BT.2100 HLG.
    tags = {"color_trc": 18, "color_primaries": 9, "colorspace": 9}
    path = write_solid(tmp_path / "hlg.mp4", (158, 130, 102), **tags)
    assert read_first_image(path)[9, 9].tolist() == pytest.approx([208, 144, 112], abs=14)


def test_default_video_track_is_read(tmp_path):
    default = video_stream(3, first_index=20, disposition=Disposition.default)
    path = write_media(tmp_path / "a.mkv", video_stream(3), default, video_stream(3))
    assert read_indices(path) == [20, 21, 22]


def test_cover_art_is_not_a_video_track(tmp_path):
    disposition = Disposition.attached_pic
    cover = video_stream(1, first_index=40, codec="png", pix_fmt="rgb24", disposition=disposition)
    assert read_indices(write_media(tmp_path / "a.mp4", cover, video_stream(3))) == [0, 1, 2]
    song = write_media(tmp_path / "song.mp4", cover, audio_stream({0: make_beep(1, 0)}))
    with av.open(song) as container:
        assert container.streams.video
    with pytest.raises(ValueError, match="holds no video"):
        read_indices(song)


def test_mp4_truncated_between_two_packets_is_not_a_held_frame(tmp_path):
    path = write_media(tmp_path / "a.mp4", video_stream(max_b_frames=0), movflags="faststart")
    with av.open(path) as container:
        size = container.streams.video[0].index_entries[10].pos
    with pytest.raises(ValueError, match=r"it ends at 1\.0 s of 3\.0"):
        read_indices(path.read_bytes()[:size])


@pytest.mark.parametrize(
    ("name", "options"), [("cut.mp4", {}), ("cut.mp4", {"movflags": "faststart"}), ("cut.mkv", {})]
)
@pytest.mark.parametrize("fraction", [0, 0.3, 0.9])
def test_truncated_file_is_named(tmp_path, name, options, fraction):
    path = write_media(tmp_path / name, video_stream(), **options)
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size * 0.9)])
    with pytest.raises(ValueError, match=name), open_video(path) as video:
        list(video)
