"""Footage's source: an existing video goes through the sampler at a low denoise."""

import json
import random
from fractions import Fraction
from importlib import import_module

import pytest
import torch
from media_files import find_beep_time, make_beep

from temporal_id.core.image_ops import resize
from temporal_id.core.video.writer import open_video_writer
from temporal_id.demo.world.animation import sample_poses
from temporal_id.demo.world.character import sample_character
from temporal_id.demo.world.renderer import render_frames

from short_graphs import END_IMAGE, FAMILIES, build_text_conditioning, get_video_latents

ONE_STEP = torch.tensor([0.5, 0])


@pytest.fixture
def build_footage(run_node):
    api = import_module("comfy_api.latest")

    def build(frames, fps=16, track=None, **inputs):
        components = api.Types.VideoComponents(frames, Fraction(fps), track)
        source = api.InputImpl.VideoFromComponents(components)
        return run_node("Footage", source=source, **inputs)[0]

    return build


def build_scenes(size, *frame_counts):
    """Return frames that pan across another texture in each scene."""
    (height, width), frames = size, []
    for seed, frame_count in enumerate(frame_counts):
        colors = torch.rand(3, 6, 3, generator=torch.Generator().manual_seed(seed))
        texture = resize(colors, height, width + 64)
        frames += [texture[:, index : index + width] for index in range(frame_count)]
    return torch.stack(frames)


def render_scenes(character_seed, *frame_counts):
    labels = torch.tensor(sample_character(random.Random(character_seed), held_out=True))
    scenes = []
    for scene, count in enumerate(frame_counts):
        poses = sample_poses("plays", count, random.Random(scene))
        scenes.append(render_frames(labels.expand(count, -1), poses, torch.full((count,), scene)))
    return torch.cat([scene.frames for scene in scenes]).movedim(1, -1)


@pytest.mark.parametrize("family", FAMILIES)
def test_output_has_the_sources_frames_rate_cuts_and_audio(
    load_short_graph, build_footage, frozen_subject, window_requests, reads, family
):
    graph, waveform = load_short_graph(family), make_beep(2, 0.2, 22050, (1.0, 0.5))
    first_count, (height, width) = graph.window_length + 2, graph.size
    frames = build_scenes((height // 2, width // 2), first_count, 3)
    footage = build_footage(frames, 30, {"waveform": waveform[None], "sample_rate": 22050})
    video, _, _, audio, *_ = graph.run_long_sampler(
        1, footage=footage, bank=frozen_subject, sigmas=ONE_STEP
    )
    components = video.get_components()
    assert (components.images.shape, components.frame_rate) == ((len(frames), *graph.size, 3), 30)
    windows = [request.window for request in window_requests]
    assert [(x.end, bool(x.overlap)) for x in windows[1:]] == [
        (first_count, True),
        (len(frames), False),
    ]
    assert audio["sample_rate"] == 22050
    assert torch.equal(audio["waveform"][0], waveform[:, : 735 * len(frames)])
    assert reads


def test_demo_video_stays_close_to_its_source_and_keeps_its_cut(
    run_node, run_long_video, build_prompts, tmp_path, caplog
):
    original, path = render_scenes(0, 26, 9), tmp_path / "source.mp4"
    with open_video_writer(path, 24, 40, 64, 48000) as write_chunk:
        write_chunk(
            torch.stack([resize(x, 40, 64) for x in original]), make_beep(1.5, 1, gains=(1, 1))
        )
    source = import_module("comfy_api.latest").InputImpl.VideoFromFile(str(path))
    with caplog.at_level("INFO"):
        footage = run_node("Footage", source=source)[0]
        prompts = build_prompts("0s: plays in the meadow", "1s: plays on the beach")
        video, *_ = run_long_video(footage=footage, prompts=prompts, denoise=0.04)
    components = video.get_components()
    errors = (components.images - original).abs().mean((1, 2, 3))
    assert errors.max() < 0.04 < (original[25] - original[26]).abs().mean() / 2
    assert find_beep_time(components.audio["waveform"][0]) == pytest.approx(1, abs=0.004)
    assert "35 frames at 24 fps (1.46 s), in 2 scenes. seconds and fps are not used." in caplog.text


def test_memory_changes_the_character_below_its_fade_sigma(
    run_long_video, build_footage, frozen_subject, reads
):
    """At this denoise, no step would give the memory any weight without a source."""
    inputs = {"footage": build_footage(render_scenes(1, 9)), "denoise": 0.03, "steps": 1}
    without_memory = run_long_video(**inputs)[1]["samples"]
    with_memory = run_long_video(**inputs, bank=frozen_subject)[1]["samples"]
    assert reads
    assert (with_memory - without_memory).abs().max() > 1e-3


def test_window_starts_from_the_source_and_continues_the_refined_overlap(
    load_short_graph, build_footage, window_requests
):
    graph, calls = load_short_graph("wan 2.2 i2v", has_end_image=True), []
    frames = build_scenes(graph.size, 15, 3)
    model, footage = graph.build_recording_model(calls), build_footage(frames)
    graph.run_long_sampler(1, model, footage=footage, sigmas=torch.tensor([1e-4, 0]))
    overlap = window_requests[1].overlap_frames
    expected_windows = [
        frames[:13],
        torch.cat([overlap, frames[[13, *[14] * 7]]]),
        frames[[15, 16, *[17] * 11]],
    ]
    assert (overlap - frames[8:13]).abs().mean() > 0.05

    def encode_frames(frames):
        return graph.model.model.process_latent_in(graph.vae.encode(frames))

    for call, expected in zip(calls, expected_windows, strict=True):
        torch.testing.assert_close(call["x"], encode_frames(expected), atol=1e-3, rtol=0)
        concat = encode_frames(torch.cat([expected[:1], torch.full_like(expected[1:], 0.5)]))
        torch.testing.assert_close(call["c_concat"][:, 4:], concat)
        assert call["c_concat"][0, :4].mean((0, 2, 3)).tolist() == [1, 0, 0, 0]


def test_text_to_video_refines_its_first_frame_and_vace_starts_from_its_references(
    load_short_graph, build_footage
):
    graph, calls = load_short_graph("vace"), []
    frames = build_scenes(graph.size, 13)
    model, footage = graph.build_recording_model(calls), build_footage(frames)
    graph.run_long_sampler(1, model, footage=footage, sigmas=torch.tensor([1e-4, 0]))
    context = calls[0]["vace_context"][:, 0]
    torch.testing.assert_close(calls[0]["x"][:, :, 0], context[:, :16, 0], atol=1e-3, rtol=0)
    assert context[:, 32:, 1:].all()
    latents = graph.run_long_sampler(1, footage=footage, sigmas=ONE_STEP)[1]["samples"]
    assert (latents - graph.vae.encode(frames))[:, :, 0].abs().max() > 0.1


@pytest.mark.parametrize("family", ["ltx-2", "h3"])
def test_audio_model_reads_the_sources_audio_at_its_own_frame_rate_until_the_cut(
    load_short_graph, build_footage, monkeypatch, family
):
    graph, encoded = load_short_graph(family), []
    codec = import_module("temporal_id.nodes.backend.sampling.audio").AudioCodec
    encode_prefix = codec.encode_prefix

    def record_call(self, waveform):
        latent = encode_prefix(self, waveform)
        encoded.append(((waveform[0].abs() > 0.15).nonzero() / self.sample_rate, latent.mask))
        return latent

    monkeypatch.setattr(codec, "encode_prefix", record_call)
    frames = build_scenes(graph.size, 6, 6)
    track = {"waveform": make_beep(1, 9 / 12)[None], "sample_rate": 48000}
    graph.run_long_sampler(1, footage=build_footage(frames, 12, track), sigmas=ONE_STEP)
    (first_times, first_mask), (second_times, second_mask) = encoded
    assert not len(first_times)
    assert float(second_times[0]) == pytest.approx(3 / 24, abs=0.005)
    assert not first_mask.any()
    assert not second_mask.any()

    video, _, _, audio, *_ = graph.run_long_sampler(
        1, footage=build_footage(frames[:6]), sigmas=ONE_STEP
    )
    assert audio is video.get_components().audio is None


def test_shots_keep_their_prompts_and_models_across_the_sources_cuts(
    load_short_graph, build_footage
):
    graph, calls, shot_calls = load_short_graph("wan"), [], []
    prompts = import_module("temporal_id.nodes.backend.sampling.prompts")
    models = prompts.ShotModels(graph.build_recording_model(shot_calls))
    shots = (
        prompts.EncodedShot(0, False, "", build_text_conditioning(10), end_image=END_IMAGE[0]),
        prompts.EncodedShot(18 / 16, True, "", build_text_conditioning(11), models=models),
    )
    footage = build_footage(build_scenes(graph.size, 7, 9, 6, 6))
    outputs = graph.run_long_sampler(
        1, graph.build_recording_model(calls), footage=footage, prompts=shots, sigmas=ONE_STEP
    )
    plan = json.loads(outputs[6])
    windows = [(window["shot"], window["start_frame"]) for window in plan["windows"]]
    assert windows == [(1, 0), (1, 7), (2, 16), (2, 22)]
    assert [shot["scene"] for shot in plan["shots"]] == [1, 3]
    for shot, recorded in zip(shots, (calls, shot_calls), strict=True):
        assert [torch.equal(x["c_crossattn"], shot.conditioning[0][0]) for x in recorded] == [
            True
        ] * 2


@pytest.mark.parametrize(("denoise", "high_noise_step_count"), [(0.3, 0), (0.6, 1)])
def test_experts_switch_at_the_whole_schedules_sigma(
    comfy, run_node, load_short_graph, build_footage, frozen_subject, denoise, high_noise_step_count
):
    graph, high_calls, low_calls = load_short_graph("wan"), [], []
    run_node(
        "Sampler",
        model=graph.build_recording_model(high_calls),
        low_noise_model=graph.build_recording_model(low_calls),
        **{"positive": graph.positive, "latent_image": graph.latent, "vae": graph.vae},
        **{"steps": 4, "cfg": 1.0, "sampler_name": "euler", "scheduler": "simple"},
        **{"footage": build_footage(build_scenes(graph.size, 5)), "denoise": denoise},
        **{"bank": frozen_subject, "resume": False},
    )
    sigmas = comfy.samplers.KSampler(graph.model, 4, "cpu", "euler", "simple").sigmas
    assert (len(high_calls), len(low_calls)) == (high_noise_step_count, 4 - high_noise_step_count)
    assert all(call["sigma"] > sigmas[2] for call in high_calls)
    assert all(call["sigma"] <= sigmas[2] + 1e-6 for call in low_calls)


def test_edited_source_frame_samples_only_the_windows_that_depend_on_it(
    load_short_graph, build_footage, cache_inputs, window_requests
):
    graph = load_short_graph("wan")
    frames = build_scenes(graph.size, 18, 6)

    def list_sampled_windows(frames):
        window_requests.clear()
        graph.run_long_sampler(1, footage=build_footage(frames), sigmas=ONE_STEP, **cache_inputs)
        return [request.window.index for request in window_requests]

    assert list_sampled_windows(frames) == [0, 1, 2]
    for frame_index, expected in [(17, [1]), (18, [2]), (3, [0, 1])]:
        frames[frame_index, 0, 0] += 0.01
        assert list_sampled_windows(frames) == expected


def test_upscaling_stage_follows_the_source(
    run_node, load_small_model, load_short_graph, build_footage
):
    graph = load_short_graph("ltx-2")
    inputs = {name: graph.build_sampler_inputs()[name] for name in ("noise", "guider", "sampler")}
    upscaler = load_small_model("ltx upscaler")
    (stage,) = run_node("Stage", **inputs, sigmas=ONE_STEP, upscale_model=upscaler)
    footage = build_footage(build_scenes(graph.size, 9))
    latent = graph.run_long_sampler(1, footage=footage, sigmas=ONE_STEP, next_stage=stage)[1]
    assert get_video_latents(latent).shape[2:] == (2, 4, 6)


def test_unusable_inputs_are_rejected_before_sampling(
    run_node, load_short_graph, build_footage, window_requests
):
    graph = load_short_graph("wan")
    footage = build_footage(build_scenes(graph.size, 5))
    masked = graph.latent | {"noise_mask": torch.eye(8)[None, :4]}
    for message, changes in {
        "sigmas start at 1, where noise replaces all": {"sigmas": torch.tensor([1.0, 0])},
        "source must be noised": {"noise": run_node("DisableNoise")[0]},
        "latent_image holds a masked video": {"latent_image": masked},
        "50% of each frame .* such as 32x32": {"footage": build_footage(build_scenes((8, 8), 5))},
    }.items():
        with pytest.raises(ValueError, match=message):
            graph.run_long_sampler(1, **{"footage": footage, "sigmas": ONE_STEP} | changes)
    with pytest.raises(ValueError, match="source and extend are both connected"):
        build_footage(build_scenes(graph.size, 5), extend=object())
    assert not window_requests
