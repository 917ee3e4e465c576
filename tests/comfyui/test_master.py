"""The film's VIDEO, its shots and its LATENT, through ComfyUI's own nodes."""

from importlib import import_module
from pathlib import Path

import pytest
import torch

from temporal_id.core.video.latents import Latents
from temporal_id.core.video.schedule import build_schedule
from temporal_id.core.video.sources import FileSource
from temporal_id.core.video.writer import QUALITIES

FPS, SAMPLE_RATE, SHOT_STARTS, FRAME_COUNT = 16, 32000, [0, 7, 8], 20


@pytest.fixture
def master(run_node, tmp_path, monkeypatch):
    monkeypatch.setattr("folder_paths.temp_directory", str(tmp_path / "temp"))
    monkeypatch.setattr("folder_paths.output_directory", str(tmp_path / "output"))
    return import_module("temporal_id.nodes.backend.sampling.master")


@pytest.fixture
def write_film(master):
    def write_frames(quality):
        frames = torch.rand(FRAME_COUNT, 32, 48, 3)
        waveform = torch.rand(2, FRAME_COUNT * SAMPLE_RATE // FPS) - 0.5
        with master.FilmWriter(FPS, (32, 48), SAMPLE_RATE, quality, SHOT_STARTS) as film:
            for chunk in zip(frames.chunk(4), waveform.chunk(4, dim=1), strict=True):
                film.write_chunk(*chunk)
        return film, frames, waveform

    return write_frames


@pytest.fixture
def save_and_load(master, tmp_path):
    """Return the images and the waveform of a VIDEO after Save Video at its defaults."""
    nodes = import_module("comfy_extras.nodes_video")

    def run_nodes(video, codec="auto"):
        save = nodes.SaveVideo.PREPARE_CLASS_CLONE({"hidden_inputs": {}})
        save.execute(video, "film", {"format": "auto", "codec": {"codec": codec}})
        path = max((tmp_path / "output").iterdir())
        loaded = import_module("comfy_api.latest").InputImpl.VideoFromFile(str(path))
        images, audio, fps, *_ = nodes.GetVideoComponents.execute(loaded).result
        assert fps == FPS
        return images, audio["waveform"][0]

    return run_nodes


def test_lossless_film_equals_its_frames_after_save_video(write_film, save_and_load):
    film, frames, waveform = write_film("lossless")
    images, saved_waveform = save_and_load(film.video)
    # ComfyUI converts the 16-bit samples to float through YUV, with up to this error.
    assert (images - frames).abs().max() < 0.15 / 255
    assert (saved_waveform - waveform).abs().max() <= 2**-23


def test_lossless_film_keeps_its_colors_as_prores(master, save_and_load):
    frames = torch.tensor([0.9, 0.3, 0.1]).expand(2, 32, 48, 3)
    with master.FilmWriter(FPS, (32, 48), SAMPLE_RATE, "lossless", [0]) as film:
        film.write_chunk(frames, torch.zeros(2, 2 * SAMPLE_RATE // FPS))
    assert (save_and_load(film.video, "prores")[0] - frames).abs().max() < 0.002


@pytest.mark.parametrize("quality", QUALITIES)
def test_saved_shots_add_up_to_the_film(write_film, save_and_load, quality):
    film, *_ = write_film(quality)
    components = film.video.get_components()
    images, waveforms = zip(*map(save_and_load, film.shot_videos), strict=True)
    assert list(map(len, images)) == [7, 1, 12]
    assert torch.equal(torch.cat(images), components.images)
    assert torch.equal(save_and_load(film.video)[0], components.images)
    waveform = torch.cat(waveforms, dim=1)
    assert waveform.shape == components.audio["waveform"][0].shape
    assert quality == "standard" or torch.equal(waveform, components.audio["waveform"][0])


def test_shot_has_a_file_only_while_it_is_in_use(write_film, master):
    film, *_ = write_film("lossless")
    directory, shot = film.directory, film.shot_videos[2]
    master._latest_paths.clear()
    del film
    assert len(list(directory.iterdir())) == 1
    assert shot.as_trimmed(0.25, 0.25).get_frame_count() == 4
    assert len(list(directory.iterdir())) == 2
    del shot
    assert not list(directory.iterdir())


@pytest.fixture
def two_scenes(master, demo):
    """A LATENT whose windows are slices of two scenes, and each scene's frames from VAE Decode."""
    schedule = build_schedule(4.5, FPS, 21, shots=[(0, False), (14 / FPS, True)])
    scenes = {0: torch.randn(1, 16, 6, 4, 6), 14: torch.randn(1, 16, 18, 4, 6)}
    results = []
    for window in schedule.windows:
        scene_start = 14 if window.shot_index else 0
        latents = scenes[scene_start][:, :, (window.start - scene_start) // 4 :][:, :, :6]
        results.append((window, Latents(latents)))
    first, second = (demo[1].decode(latents)[0] for latents in scenes.values())
    return master.build_latent_output(schedule, results, None), torch.cat([first[:14], second[:58]])


def test_decode_film_equals_decoding_each_scene_whole(run_node, demo, two_scenes):
    latent, expected = two_scenes
    (images,) = run_node("Decode", samples=latent, vae=demo[1])
    torch.testing.assert_close(images, expected, atol=1 / 255, rtol=0)


def test_decode_film_refuses_a_latent_whose_cuts_are_unknown(run_node, demo, two_scenes):
    latent, _ = two_scenes
    with pytest.raises(ValueError, match=r"has 20 latent frames, but the sampler's scenes have 21"):
        run_node("Decode", samples=latent | {"samples": latent["samples"][:, :, 1:]}, vae=demo[1])
    with pytest.raises(ValueError, match="does not record its cuts"):
        run_node("Decode", samples={"samples": latent["samples"]}, vae=demo[1])


def test_lossless_master_equals_the_samplers_decoded_latent(run_node, demo, run_long_video):
    clip = run_node("DemoModel")[1]
    shots = "0s: plays\n0.4s: cut to the snow"
    prompts = run_node("PromptSchedule", clip=[clip], character=[""], shots=[shots])[0]
    options = {"prompts": prompts, "quality": "lossless", "hold_colour": 0.0}
    video, latent, *_ = run_long_video(seconds=1.0, steps=1, **options)
    (expected,) = run_node("Decode", samples=latent, vae=demo[1])
    frames = FileSource(Path(video.get_stream_source()), "video").read_frames()
    images = torch.stack([frame.image for frame in frames])
    torch.testing.assert_close(images, expected, atol=1 / 65535, rtol=0)
