"""Footage and Identity Report on each of ComfyUI's VIDEO implementations."""

import json
from fractions import Fraction
from importlib import import_module

import pytest
import torch
from media_files import (
    SAMPLE_RATE,
    audio_stream,
    find_beep_time,
    get_frame_index,
    make_beep,
    video_stream,
    write_media,
)

from temporal_id.core.video.writer import open_video_writer
from temporal_id.demo.world.references import render_reference_image


@pytest.fixture
def api(comfy):
    return import_module("comfy_api.latest")


@pytest.fixture
def load_video(api, tmp_path):
    def load_file(*streams):
        path = write_media(tmp_path / f"{len(list(tmp_path.iterdir()))}.mp4", *streams)
        return api.InputImpl.VideoFromFile(str(path))

    return load_file


@pytest.fixture
def create_video(api):
    return lambda images, audio=None: api.InputImpl.VideoFromComponents(
        api.Types.VideoComponents(images, Fraction(10), audio)
    )


@pytest.fixture
def create_source(run_node):
    return lambda video: run_node("Footage", extend=video)[0].prefix_video


def read_images(source, fps=10):
    return torch.stack([frame.image for frame in source.resample(fps)])


def read_indices(source):
    return [get_frame_index(frame.pixels) for frame in source.resample(10)]


def build_audio(waveform, sample_rate=SAMPLE_RATE):
    return {"waveform": waveform[None], "sample_rate": sample_rate}


@pytest.mark.parametrize("orientation", [None, (90,), (0, True), (270, True)])
@pytest.mark.parametrize("trim", [(0, 0), (1.03, 0.5), (-0.4, 0)])
def test_cropped_and_trimmed_file_matches_comfyui(load_video, create_source, orientation, trim):
    video = load_video(video_stream(orientation=orientation))
    video = video.as_cropped(2, 0, 30, 30).as_trimmed(*trim).as_cropped(0, 2, 28, 20)
    images, expected = read_images(create_source(video)), video.get_components().images
    assert images.shape == expected.shape
    assert (images - expected).abs().mean((1, 2, 3)).max() < 2 / 255


def test_created_video_is_read_without_encoding(create_video, create_source):
    images, waveform = torch.rand(6, 31, 33, 4), make_beep(1, 0.3, 24000)
    video = create_video(images, build_audio(waveform, 24000))
    source = create_source(video)
    assert torch.equal(read_images(source, 5), images[::2, ..., :3])
    assert torch.equal(source.read_audio(24000, 0.6), waveform[:, :14400].expand(2, -1))
    assert find_beep_time(source.read_audio(SAMPLE_RATE, 0.6)) == pytest.approx(0.3, abs=0.001)


def test_concatenation_keeps_each_parts_frames_and_audio(
    api, load_video, create_source, monkeypatch
):
    # The first part's audio outlasts its frames, the second has none, and the third's is late.
    parts = [
        load_video(video_stream(5), audio_stream({0: torch.zeros(1, 30000)})),
        load_video(video_stream(2, first_index=10, times=[0, 0.2, 0.4])).as_cropped(8, 8, 32, 16),
        load_video(video_stream(first_index=20), audio_stream({0.5: make_beep(2, 0.7)})),
    ]
    parts[2] = parts[2].as_trimmed(1, 0.4)
    monkeypatch.setattr(api.InputImpl.VideoFromList, "save_to", None)
    source = create_source(api.InputImpl.VideoFromList(parts))
    assert read_indices(source) == [0, 1, 2, 3, 4, 10, 10, 11, 11, 30, 31, 32, 33]
    assert read_images(source).shape == (13, 32, 64, 3)
    assert find_beep_time(source.read_audio(SAMPLE_RATE, 1.3)) == pytest.approx(1.1, abs=0.002)


def test_trimmed_concatenation_uses_its_complete_audio(api, load_video, create_source):
    parts = [load_video(video_stream(5, first_index=index)) for index in (0, 10)]
    video = api.InputImpl.VideoFromList(parts, build_audio(make_beep(1, 0.5)))
    source = create_source(video.as_trimmed(0.3, 0.4).as_cropped(16, 8, 20, 10))
    assert read_indices(source) == [3, 4, 10, 11]
    assert read_images(source).shape == (4, 10, 20, 3)
    assert find_beep_time(source.read_audio(SAMPLE_RATE, 0.4)) == pytest.approx(0.2, abs=0.001)


def test_concatenation_may_be_trimmed_between_two_parts(api, load_video, create_source):
    first = load_video(video_stream(5), audio_stream({0: torch.zeros(1, 30000)}))
    video = api.InputImpl.VideoFromList([first, load_video(video_stream(2, first_index=10))])
    source = create_source(video.as_trimmed(0.5))
    assert read_indices(source) == [10, 11]
    assert source.read_audio(SAMPLE_RATE, 0.2) is None


def test_footage_rejects_a_trim_past_the_end(api, run_node, load_video):
    video = load_video(video_stream(5))
    empty = video.as_trimmed(2, 1, strict_duration=False)
    with pytest.raises(ValueError, match="trim of control_masks starts at 2 s"):
        run_node("Footage", control_masks=empty)
    with pytest.raises(ValueError, match=r"trim of extend \(part 2\) starts at 2 s"):
        run_node("Footage", extend=api.InputImpl.VideoFromList([video, empty]))


def test_footage_downmixes_surround_audio_and_rejects_nan(run_node):
    voice = make_beep(1, 0.5, gains=[0, 0, 1, 0, 0, 0])
    stereo = run_node("Footage", audio=build_audio(voice))[0].audio
    torch.testing.assert_close(stereo, make_beep(1, 0.5, gains=[0.5**0.5] * 2))
    voice[4, 12000] = torch.nan
    with pytest.raises(ValueError, match=r"Footage's audio has NaN .* at 0\.25 s"):
        run_node("Footage", audio=build_audio(voice))


def test_report_measures_a_cropped_concatenation(api, run_node, subject, tmp_path):
    subject_image, impostor_image = render_reference_image(0), render_reference_image(3)
    parts = []
    for index, pair in enumerate(
        [(impostor_image, subject_image), (subject_image, impostor_image)]
    ):
        with open_video_writer(path := tmp_path / f"{index}.mp4", 2, 80, 256) as write:
            write(torch.cat(pair, 1)[None])
        parts.append(api.InputImpl.VideoFromFile(str(path)))

    def measure_metrics(**inputs):
        return json.loads(run_node("Report", identity=subject.identity, **inputs)[1])["over_time"]

    expected = measure_metrics(images=torch.stack([subject_image, impostor_image]), fps=2)
    actual = measure_metrics(video=api.InputImpl.VideoFromList(parts).as_cropped(128, 0, 128, 80))
    assert expected["likeness"][0] > expected["likeness"][1] + 0.2
    assert actual["seconds"] == [0, 0.5]
    assert actual["likeness"] == pytest.approx(expected["likeness"], abs=0.12)
