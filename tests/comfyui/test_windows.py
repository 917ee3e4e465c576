"""Each window's inputs: start and end frames, references, control, audio and stages."""

import random
from importlib import import_module

import pytest
import torch

from temporal_id.core.video.writer import open_video_writer
from temporal_id.demo.world.character import sample_character
from temporal_id.demo.world.references import render_portrait

from short_graphs import END_IMAGE, START_IMAGE, build_text_conditioning


@pytest.fixture
def sample_graph(load_short_graph):
    """Each window's first model call, and the sampler's outputs."""

    def run(name, frame_count, has_end_image=False, **changes):
        graph, calls = load_short_graph(name, has_end_image=has_end_image), []
        outputs = graph.run_long_sampler(
            frame_count, model=graph.build_recording_model(calls), **changes
        )
        return [call for call in calls if call["sigma"] == 1], outputs

    return run


@pytest.fixture
def create_video_file(comfy, tmp_path):
    def write_file(frames, fps, waveform=None):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.mp4"
        with open_video_writer(
            path, fps, *frames.shape[1:3], None if waveform is None else 48000
        ) as write_chunk:
            write_chunk(frames, waveform)
        return import_module("comfy_api.latest").InputImpl.VideoFromFile(str(path))

    return write_file


def build_ramp_frames(frame_count, height=32, width=64):
    return torch.linspace(0.1, 0.9, frame_count).view(-1, 1, 1, 1).expand(-1, height, width, 3)


def build_sine_wave(seconds, rate=48000):
    return 0.5 * torch.sin(
        torch.arange(round(seconds * rate)) * (440 * 2 * torch.pi / rate)
    ).expand(2, -1)


def test_wan_end_frame_applies_to_the_last_window(load_short_graph, sample_graph, window_requests):
    first, middle, last = (
        call["c_concat"][0] for call in sample_graph("wan 2.2 i2v", 27, has_end_image=True)[0]
    )
    calls = []
    graph = load_short_graph("wan 2.2 i2v", has_end_image=True)
    graph.run_stock_sampler(model=graph.build_recording_model(calls))
    stock_concat = calls[0]["c_concat"][0]
    assert [bool(window[:4, -1].any()) for window in (first, middle, last)] == [False, False, True]
    assert torch.equal(first[:, :-1], stock_concat[:, :-1])
    assert torch.equal(last[:, -1], stock_concat[:, -1])
    start_latent = graph.vae.encode(window_requests[-1].overlap_frames[:1])
    expected = graph.model.model.process_latent_in(start_latent)[0]
    torch.testing.assert_close(last[4:, :1], expected, atol=1e-4, rtol=0)
    assert (last[4:, 0] - stock_concat[4:, 0]).abs().max() > 1e-3


def test_ltx_guides_apply_to_the_first_and_last_windows(sample_graph):
    calls, _ = sample_graph("ltx guides", 50, has_end_image=True)
    times = [
        c["keyframe_idxs"][0, 0, :, 0].unique().tolist() if "keyframe_idxs" in c else []
        for c in calls
    ]
    assert times == [[8], [], [24]]
    assert [call["x"].shape[2] for call in calls] == [5, 4, 5]


def test_h3_uses_the_overlap_as_keyframe_and_drops_its_image_tokens(
    load_short_graph, sample_graph, window_requests
):
    calls, _ = sample_graph("h3", 50, has_end_image=True)
    keyframes = [call["minimax_payload"]["keyframes"] for call in calls]
    assert [[k["resolved_frame_index"] for k in window] for window in keyframes] == [
        [0],
        [0],
        [0, 21],
    ]
    vae = load_short_graph("h3", has_end_image=True).vae
    expected = vae.encode(window_requests[1].overlap_frames[:1])
    torch.testing.assert_close(keyframes[1][0]["latent"], expected)
    assert (keyframes[0][0]["latent"] - expected).abs().max() > 1e-3
    assert all(call["minimax_payload"]["text_token_tags"].all() for call in calls)


@pytest.mark.parametrize(
    ("name", "count_references"),
    [
        ("vace", lambda call: call["x"].shape[2] - 4),
        ("phantom", lambda call: call["time_dim_concat"].shape[2]),
        ("h3 references", lambda call: len(call["minimax_payload"]["cond_video_latents"])),
    ],
)
def test_top_anchors_are_added_to_the_models_reference_input(
    sample_graph, build_subject, name, count_references
):
    subject = build_subject(START_IMAGE[0], END_IMAGE[0], START_IMAGE[0].flip(1), threshold=2.0)
    assert set(map(count_references, sample_graph(name, 24, bank=subject)[0])) == {3}
    assert set(map(count_references, sample_graph(name, 24, bank=subject, strength=0.0)[0])) == {1}


def test_control_video_is_sliced_by_window(
    run_node, load_short_graph, sample_graph, create_video_file
):
    graph, video = load_short_graph("vace"), create_video_file(build_ramp_frames(58), 32)
    calls, _ = sample_graph("vace", 29, footage=run_node("Footage", control_video=video)[0])
    control = video.get_components().images[::2]
    for call, start in zip(calls, (0, 8, 16), strict=True):
        masks = (torch.arange(13) >= (5 if start else 0)).float().view(-1, 1, 1).expand(-1, 32, 64)
        inputs = {"control_video": control[start : start + 13], "control_masks": masks}
        expected = graph.run_conditioning_node("WanVaceToVideo", **inputs)[0][0][1]["vace_frames"][
            -1
        ]
        expected_context = graph.model.model.process_latent_in(expected[:, 16:])
        torch.testing.assert_close(
            call["vace_context"][:, 0, 16:32, 1:], expected_context, atol=5e-3, rtol=0
        )


def test_only_vace_accepts_a_control_video(run_node, sample_graph, create_video_file):
    with pytest.raises(ValueError, match="only a VACE model"):
        sample_graph(
            "wan",
            20,
            footage=run_node("Footage", control_video=create_video_file(build_ramp_frames(9), 16))[
                0
            ],
        )


def test_footage_is_extended_with_its_audio_and_updates_the_bank(
    run_node, run_long_video, subject, create_video_file
):
    character = sample_character(random.Random(0), held_out=True)
    yaws = [0.6] * 8 + torch.linspace(0.6, -2.5, 32).tolist() + [-2.5] * 16
    frames = torch.cat([render_portrait(character, "meadow", yaw).frames for yaw in yaws]).movedim(
        1, -1
    )
    footage = run_node("Footage", extend=create_video_file(frames, 16, build_sine_wave(3.5)))[0]
    video, _, updated_subject, audio, *_ = run_long_video(
        footage=footage, bank=subject, seconds=3.6
    )
    output_frames = video.get_components().images
    assert len(output_frames) == 58
    assert (output_frames[:56] - frames).abs().mean((1, 2, 3)).max() < 0.03
    assert len(updated_subject.bank.anchors) > 1
    assert audio["waveform"].shape == (1, 2, 174000)
    assert (
        audio["waveform"][0, :, 2000:160000] - build_sine_wave(3.5)[:, 2000:160000]
    ).abs().mean() < 0.02
    with pytest.raises(ValueError, match=r"already 3\.50 seconds long"):
        run_long_video(footage=footage, seconds=3.0)


@pytest.mark.parametrize("name", ["ltx-2", "h3"])
def test_window_audio_begins_with_the_previous_windows_overlap(load_short_graph, monkeypatch, name):
    graph, prefixes = load_short_graph(name), []
    codec = import_module("temporal_id.nodes.backend.sampling.audio").AudioCodec
    encode_prefix = codec.encode_prefix

    def record_call(self, waveform):
        prefixes.append((waveform.clone(), encode_prefix(self, waveform)))
        return prefixes[-1][1]

    monkeypatch.setattr(codec, "encode_prefix", record_call)
    first_window_audio = graph.run_long_sampler(graph.window_length)[3]
    graph.run_long_sampler(graph.window_length + 1)
    ((waveform, masked_latent),) = prefixes
    assert torch.equal(waveform, first_window_audio["waveform"][0, :, -waveform.shape[1] :])
    overlap = 9 if name == "ltx-2" else 5
    assert waveform.shape[1] == pytest.approx(
        overlap / 24 * first_window_audio["sample_rate"], abs=1
    )
    assert 0 < (masked_latent.mask == 0).float().mean() < overlap / graph.window_length


def test_footage_audio_is_preserved_and_conditions_every_window(run_node, sample_graph):
    footage = run_node(
        "Footage", audio={"waveform": build_sine_wave(9, 24000)[None, :1], "sample_rate": 24000}
    )[0]
    calls, (_, _, _, audio, *_) = sample_graph("ltx-2", 50, footage=footage)
    assert all(call["audio_denoise_mask"].mean() < 0.1 for call in calls)
    torch.testing.assert_close(audio["waveform"][0], build_sine_wave(50 / 24, 24000))


def test_fixed_audio_in_the_latent_is_sliced_on_the_videos_timeline(
    comfy, run_node, load_short_graph, sample_graph
):
    graph = load_short_graph("ltx-2")
    video = run_node("LTXVSeparateAVLatent", av_latent=graph.latent)[0]
    fixed_audio = {"samples": torch.randn(1, 8, 100, 16), "noise_mask": torch.zeros(1, 8, 100, 16)}
    latent = run_node("LTXVConcatAVLatent", video_latent=video, audio_latent=fixed_audio)[0]
    calls, (_, _, _, audio, *_) = sample_graph("ltx-2", 50, latent_image=latent)
    expected = run_node("LTXVAudioVAEDecode", samples=fixed_audio, audio_vae=graph.audio_vae)[0][
        "waveform"
    ]
    torch.testing.assert_close(audio["waveform"], expected[..., :50000])
    assert [call["latent_shapes"][1][2] for call in calls] == [26] * 3


def test_ltx_2_second_stage_upscales_each_window(
    run_node, load_small_model, load_short_graph, subject
):
    graph, calls = load_short_graph("ltx-2"), []
    second = graph.build_sampler_inputs(graph.build_recording_model(calls)) | {
        "sigmas": torch.tensor([0.85, 0.4, 0])
    }
    del second["latent_image"]
    upscaling = {"upscale_model": load_small_model("ltx upscaler"), "vae": graph.vae}
    stage = run_node(
        "Stage", **second, upscale_model=load_small_model("ltx upscaler"), start_image=START_IMAGE
    )[0]

    video, audio = run_node("LTXVSeparateAVLatent", av_latent=graph.run_stock_sampler())
    video = run_node("LTXVLatentUpsampler", samples=video, **upscaling)[0]
    video = run_node("LTXVImgToVideoInplace", vae=graph.vae, image=START_IMAGE, latent=video)[0]
    av_latent = run_node("LTXVConcatAVLatent", video_latent=video, audio_latent=audio)[0]
    stock = run_node("SamplerCustomAdvanced", **second, latent_image=av_latent)[0][
        "samples"
    ].unbind()
    actual = graph.run_long_sampler(graph.window_length, next_stage=stage)[1]["samples"].unbind()
    torch.testing.assert_close(actual, stock, atol=0.02, rtol=0)

    calls.clear()
    components = graph.run_long_sampler(30, next_stage=stage, bank=subject)[0].get_components()
    assert components.images.shape == (30, 128, 192, 3)
    assert [int((call["denoise_mask"][0, 0, :, 0, 0] == 0).sum()) for call in calls[::2]] == [1, 2]


def test_two_experts_at_four_steps_share_anchors_and_read_their_own_keys(
    run_node, load_small_model, load_short_graph, subject, reads, monkeypatch
):
    graph = load_short_graph("wan 2.2 i2v")
    low = load_small_model("wan 2.2 i2v", ffn_dim=48)
    inputs = {
        "positive": graph.positive,
        "latent_image": graph.latent,
        "vae": graph.vae,
        "bank": subject,
    }
    inputs |= {
        "steps": 4,
        "cfg": 1.0,
        "sampler_name": "euler",
        "scheduler": "simple",
        "resume": False,
    }
    encode, encoded_images = graph.vae.encode, []
    monkeypatch.setattr(graph.vae, "encode", lambda x: encoded_images.append(x) or encode(x))
    run_node("Sampler", model=graph.model, low_noise_model=low, seconds=0.8, **inputs)
    high, _, low, low_second_step = (read.groups[0].keys for read in reads)
    assert len(encoded_images) == 1
    assert torch.equal(low, low_second_step)
    assert (high - low).abs().max() > 0.1


@pytest.mark.parametrize(
    ("stage", "first_sigmas", "message"),
    [
        ({"sigmas": [0.5, 0]}, [1, 0.7], "continues from sigma 0.7, but its sigmas start at 0.5"),
        ({"sigmas": [0.7, 0.3]}, [1, 0.7], "sigmas stop at 0.3"),
        ({"sigmas": [0.7, 0], "start_image": START_IMAGE}, [1, 0], "Connect its noise"),
    ],
)
def test_incompatible_stages_are_rejected(run_node, load_short_graph, stage, first_sigmas, message):
    graph = load_short_graph("wan")
    inputs = {name: graph.build_sampler_inputs()[name] for name in ("guider", "sampler")}
    stage = run_node("Stage", **inputs, **stage | {"sigmas": torch.tensor(stage["sigmas"])})[0]
    with pytest.raises(ValueError, match=message):
        graph.run_long_sampler(20, sigmas=torch.tensor(first_sigmas), next_stage=stage)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"audio_vae": None}, "Connect the model's audio VAE"), ({"fps": 30.0}, "Set fps to 0")],
)
def test_invalid_audio_settings_are_rejected(load_short_graph, changes, message):
    with pytest.raises(ValueError, match=message):
        load_short_graph("ltx-2").run_long_sampler(30, **changes)


def test_shot_replaces_only_the_text_and_a_cut_drops_the_overlap(comfy, sample_graph):
    shot = import_module("temporal_id.nodes.backend.sampling.prompts").EncodedShot
    prompts = (
        shot(0.0, False, "", build_text_conditioning(10)),
        shot(13 / 16, False, "", build_text_conditioning(11)),
        shot(21 / 16, True, "", build_text_conditioning(12)),
        shot(30 / 16, True, "", build_text_conditioning(13), image=END_IMAGE[0]),
    )
    calls, _ = sample_graph("wan i2v", 36, prompts=prompts)
    assert all(
        torch.equal(c["c_crossattn"], s.conditioning[0][0])
        for c, s in zip(calls, prompts, strict=True)
    )
    assert all("clip_fea" in call for call in calls)
    assert [bool(call["c_concat"][0, :4].any()) for call in calls] == [True, True, False, True]


def test_stage_with_disable_noise_equals_one_without_noise(run_node, load_short_graph):
    graph = load_short_graph("wan")
    inputs = graph.build_sampler_inputs(steps=4)
    first, stage_inputs = (
        inputs["sigmas"][:3],
        {name: inputs[name] for name in ("guider", "sampler")},
    )
    stages = (
        run_node("Stage", **stage_inputs, sigmas=inputs["sigmas"][2:], noise=noise)[0]
        for noise in (None, run_node("DisableNoise")[0])
    )
    without_noise, with_disable_noise = (
        graph.run_long_sampler(13, sigmas=first, next_stage=s)[1]["samples"] for s in stages
    )
    assert torch.equal(without_noise, with_disable_noise)


def test_vace_reference_is_detected_in_half_precision(load_short_graph):
    graph = load_short_graph("vace")
    spec = import_module("temporal_id.nodes.backend.models").get_model_spec(graph.model, graph.vae)
    half_precision_cond = {"vace_frames": [graph.positive[0][1]["vace_frames"][0].half()]}
    assert spec.count_extra_frames(half_precision_cond) == (1, 0)
