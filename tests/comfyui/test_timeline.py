"""Wan's and LTX's guides, source videos and voices follow the whole video's timeline."""

import pytest
import torch

from short_graphs import (
    END_IMAGE,
    START_IMAGE,
    build_audio,
    build_shots,
    build_text_conditioning,
    build_video,
)


def test_bernini_source_video_is_sliced_and_its_image_is_kept(load_short_graph, sample_windows):
    graph = load_short_graph("wan")
    inputs = {
        "source_video": build_video(29),
        "reference_images": {"reference_image_0": START_IMAGE},
    }
    positive, _, latent = graph.run_conditioning_node("BerniniConditioning", length=29, **inputs)
    source, image = map(graph.model.model.process_latent_in, positive[0][1]["context_latents"])
    calls = sample_windows("wan", positive, 29, latent_image=latent, window_frames=13)
    for call, start in zip(calls, (0, 2, 4), strict=True):
        assert torch.equal(call["context_latents"][0], source[:, :, start : start + 4])
        assert torch.equal(call["context_latents"][1], image)


def test_source_video_stays_frame_exact_after_a_cut_inside_a_latent(
    run_node, demo, load_short_graph, sample_windows
):
    vae, graph = demo[1], load_short_graph("wan")
    brightness = torch.linspace(0.2, 0.8, 25)
    source = brightness.view(-1, 1, 1, 1).expand(-1, 32, 64, 3)
    positive, *_ = graph.run_conditioning_node(
        "BerniniConditioning", vae=vae, length=25, source_video=source
    )
    prompts = build_shots((0, False), (10 / 16, True))
    _, second = sample_windows("wan", positive, 23, vae=vae, prompts=prompts)
    frames = vae.decode(positive[0][1]["context_latents"][0])[0]
    expected = graph.model.model.process_latent_in(vae.encode(frames[10:23]))
    torch.testing.assert_close(second["context_latents"][0], expected)


@pytest.mark.parametrize("factor", [1, 2])
def test_ltx_control_video_guide_is_sliced(run_node, load_short_graph, sample_windows, factor):
    graph = load_short_graph("ltx")
    (latent,) = run_node("EmptyLTXVLatentVideo", width=128, height=64, length=57)
    positive, _, latent = run_node(
        "LTXVAddGuide",
        **{"positive": graph.positive, "negative": graph.positive, "vae": graph.vae},
        **{"latent": latent, "image": build_video(57), "frame_idx": 0, "strength": 1.0},
        attention_mask=(torch.arange(57) >= 29).float().view(-1, 1, 1).expand(-1, 8, 8),
        iclora_parameters={"reference_downscale_factor": factor},
    )
    calls = sample_windows("ltx", positive, 57, latent_image=latent, window_frames=25)
    guide = latent["samples"][:, :, 8:, ::factor, ::factor]
    masks = []
    for call, start in zip(calls, (0, 2, 4), strict=True):
        torch.testing.assert_close(
            call["x"][:, :, 4:, ::factor, ::factor], guide[:, :, start : start + 4]
        )
        assert call["keyframe_idxs"][0, 0, ::8].tolist() == [[0, 1], [1, 9], [9, 17], [17, 25]]
        masks.append(call["guide_attention_entries"][0]["pixel_mask"].mean().item())
    assert masks == pytest.approx([0, 0.5, 1], abs=0.05)


def test_ltx_guide_applies_once_at_its_frame_index(run_node, load_short_graph, sample_windows):
    graph = load_short_graph("ltx")
    positive, (latent,) = (
        graph.positive,
        run_node("EmptyLTXVLatentVideo", width=96, height=64, length=57),
    )
    for frame_index in (20, 30, -1):
        positive, _, latent = run_node(
            "LTXVAddGuide",
            **{"positive": positive, "negative": positive, "vae": graph.vae},
            **{"latent": latent, "image": END_IMAGE, "frame_idx": frame_index},
        )
    calls = sample_windows("ltx", positive, 57, latent_image=latent, window_frames=25)
    assert [call["keyframe_idxs"][0, 0, ::6, 0].tolist() for call in calls] == [[20], [14], [24]]


def test_vace_control_video_on_its_own_node_is_sliced(load_short_graph, sample_windows):
    graph = load_short_graph("vace")
    inputs = {
        "positive": build_text_conditioning(0),
        "control_video": build_video(29),
        "reference_image": START_IMAGE,
    }
    positive, _, latent, _ = graph.run_conditioning_node("WanVaceToVideo", length=29, **inputs)
    original = graph.model.model.process_latent_in(positive[0][1]["vace_frames"][0][:, 16:])
    calls = sample_windows("vace", positive, 29, latent_image=latent, window_frames=13)
    for call, start in zip(calls, (0, 2, 4), strict=True):
        context = call["vace_context"][:, 0, 16:32]
        assert torch.equal(context[:, :, 0], original[:, :, 0])
        assert torch.equal(context[:, :, 3:], original[:, :, start + 3 : start + 5])


@pytest.mark.parametrize("name", ["id-v2v", "wan 2.2 i2v"])
@pytest.mark.parametrize("padding", [None, 0.9])
def test_later_windows_start_from_the_video_and_keep_the_padding(
    demo, load_short_graph, sample_windows, monkeypatch, name, padding
):
    graph, vae, encoded = load_short_graph(name), demo[1], []
    pad_image = None if padding is None else torch.full((1, 32, 64, 3), padding)
    inputs = {"vae": vae, "start_image": torch.zeros(1, 32, 64, 3), "ref_pad_image": pad_image}
    positive, *_ = graph.run_conditioning_node(
        "WanImageToVideo", positive=build_text_conditioning(0), **inputs
    )
    if name == "id-v2v":
        positive, *_ = graph.run_conditioning_node("WanVaceToVideo", positive=positive, vae=vae)
    encode = vae.encode
    monkeypatch.setattr(vae, "encode", lambda frames: encoded.append(frames) or encode(frames))
    _, second = sample_windows(name, positive, 21, vae=vae)
    overlap = encoded[0]
    padded = torch.full((13, 32, 64, 3), 0.5)
    if padding:
        padded[:] = vae.decode(positive[0][1]["concat_latent_image"])[0, -1]
        assert padded.mean() > 0.8
    padded[0] = overlap[0]
    torch.testing.assert_close(
        second["c_concat"][:, 4:], graph.model.model.process_latent_in(encode(padded))
    )


def test_ltx_reference_voice_is_in_every_window(run_node, load_short_graph, sample_windows):
    graph = load_short_graph("ltx-2")
    model, positive, _ = run_node(
        "LTXVReferenceAudio",
        **{"model": graph.model, "positive": graph.positive, "negative": graph.positive},
        **{"reference_audio": build_audio(0.5), "audio_vae": graph.audio_vae},
    )
    calls = sample_windows("ltx-2", positive, 57, model=model)
    # Identity guidance runs each step again without the voice.
    assert [call.get("ref_audio") for call in calls] == [positive[0][1]["ref_audio"], None] * 3
