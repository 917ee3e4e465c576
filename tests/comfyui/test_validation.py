"""Inputs that would fail later, or give a wrong video, are rejected before the first step."""

import copy
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch

from temporal_id.tests.harness import NODE_ID

from short_graphs import START_IMAGE, StubH3Clip, build_text_conditioning


@pytest.fixture
def assert_rejected(load_short_graph):
    """Assert that a family's graph, with changes, is rejected before its model runs."""

    def check_rejection(message, name, frame_count=60, model=None, positive=None, **changes):
        graph, calls = copy.copy(load_short_graph(name)), []
        graph.model, graph.positive = model or graph.model, positive or graph.positive
        with pytest.raises(ValueError, match=message):
            graph.run_long_sampler(frame_count, model=graph.build_recording_model(calls), **changes)
        assert not calls

    return check_rejection


def add_keys(conditioning, **keys):
    return [[conditioning[0][0], conditioning[0][1] | keys]]


@pytest.mark.parametrize(
    ("sigmas", "message"),
    [
        ([14.6, 3.0, 0.5, 0], "sigmas reach 14.6 in stage 1"),
        ([1, float("nan"), 0], "sigmas reach nan"),
        ([0.6, 0], "sigmas start at 0.6"),
    ],
)
def test_unusable_sigmas(assert_rejected, subject, sigmas, message):
    assert_rejected(message, "wan", sigmas=torch.tensor(sigmas), bank=subject)


def test_schedule_that_never_reads(run_node, assert_rejected, subject):
    (settings,) = run_node("MemorySettings", highest_sigma=0.2)
    assert_rejected("would never be read", "wan", settings=settings, bank=subject)


@pytest.mark.parametrize("frame_count", [13, 60])
def test_first_stage_without_noise(run_node, assert_rejected, frame_count):
    assert_rejected("noise is DisableNoise", "wan", frame_count, noise=run_node("DisableNoise")[0])


def test_window_longer_than_the_latent(assert_rejected):
    assert_rejected("window_frames is 17, but latent_image has only 13", "wan", window_frames=17)


def test_h3_latent_without_audio(assert_rejected):
    latent = {"samples": torch.ones(1, 24, 7, 2, 4)}
    assert_rejected("latent_image holds no audio", "h3", latent_image=latent)


@pytest.mark.parametrize(
    ("name", "upscaler", "size", "message"),
    [
        ("h3", "ltx upscaler", {}, "upscale_model is a LatentUpsampler"),
        ("ltx-2", "h3 upscaler", {}, "upscale_model is a MiniMaxH3LatentUpscaler"),
        ("ltx-2", "ltx upscaler", {"width": 640}, "this LTX upscaler gives 192x128"),
        ("h3", None, {"width": 640}, "a width or a height, but no upscale_model"),
    ],
)
def test_incompatible_upscaling_stage(
    run_node, load_small_model, load_short_graph, assert_rejected, name, upscaler, size, message
):
    inputs = load_short_graph(name).build_sampler_inputs()
    del inputs["latent_image"]
    (stage,) = run_node(
        "Stage", **inputs, upscale_model=upscaler and load_small_model(upscaler), **size
    )
    assert_rejected(message, name, next_stage=stage)


def test_source_videos_that_end_before_the_video(run_node, load_short_graph, assert_rejected):
    video, wan, h3, ltx = torch.rand(90, 32, 64, 3), *map(load_short_graph, ("wan", "h3", "ltx"))
    positive, *_ = wan.run_conditioning_node("BerniniConditioning", source_video=video)
    message = "Bernini source_video .* has 13 frames, but the video has 60.* that length to 61"
    assert_rejected(message, "wan", positive=positive)

    inputs = {"clip": StubH3Clip(), "vae": h3.vae, "prompt": "a", "width": 64, "height": 32}
    positive, _ = run_node(
        "MiniMaxH3ReferenceToVideo", **inputs, length=22, ref_videos={"ref_video_0": video}
    )
    assert_rejected("H3 ref_video has 22 frames.* window_frames to 22", "h3", positive=positive)

    inputs = {"positive": ltx.positive, "negative": ltx.positive, "vae": ltx.vae}
    positive, _, latent = run_node("LTXVAddGuide", **inputs, latent=ltx.latent, image=video[:25])
    assert_rejected("LTXVAddGuide guide has 25", "ltx", positive=positive, latent_image=latent)

    hunyuan = load_short_graph("hunyuan 1.5")
    positive, *_ = hunyuan.run_conditioning_node("HunyuanVideo15ImageToVideo", start_image=video)
    assert_rejected("start_image video has 13 frames", "hunyuan 1.5", positive=positive)

    latent = wan.latent | {"noise_mask": torch.eye(4, 8)[None]}
    assert_rejected("noise mask of latent_image has 13 frames", "wan", latent_image=latent)


def test_h3_fun_controlnet(run_node, load_short_graph, assert_rejected):
    graph = load_short_graph("h3")
    controlnet = SimpleNamespace(model=SimpleNamespace(injection_layers=[0]))
    inputs = {"model_patch": controlnet, "vae": graph.vae, "control_video": START_IMAGE}
    (model,) = run_node("MiniMaxH3FunControlNetApply", model=graph.model, **inputs)
    assert_rejected("uses Apply MiniMax H3 Fun ControlNet", "h3", model=model)


def test_infinitetalk_and_uni3c(load_short_graph, assert_rejected):
    infinitetalk_model, uni3c_model = (load_short_graph("wan").model.clone() for _ in range(2))
    patch = import_module("comfy.ldm.wan.model_multitalk").MultiTalkCrossAttnPatch(None)
    infinitetalk_model.set_model_patch(patch, "attn2_patch")
    assert_rejected("uses WanInfiniteTalkToVideo", "wan", model=infinitetalk_model)
    patch = import_module("comfy_extras.nodes_model_patch").WanUni3CCnetPatch(
        None, START_IMAGE, *[None] * 5
    )
    uni3c_model.set_model_double_block_patch(patch)
    assert_rejected("uses WanUni3CControlnetApply", "wan", model=uni3c_model)


@pytest.mark.parametrize("class_type", ["WanTrackToVideo", "WanMoveTrackToVideo"])
def test_wan_track_nodes(load_short_graph, assert_rejected, class_type):
    """Their conditioning has the same keys as WanImageToVideo's, so only the graph shows them."""
    sampler = {"class_type": "TemporalIDSamplerCustom", "inputs": {"guider": ["guider", 0]}}
    api_graph = {
        "tracks": {"class_type": class_type, "inputs": {}},
        "guider": {"class_type": "BasicGuider", "inputs": {"conditioning": ["tracks", 0]}},
        NODE_ID: sampler,
    }
    message = rf"uses {class_type}, .* lower seconds to 0\.81"
    assert_rejected(message, "wan 2.2 i2v", api_graph=api_graph)

    graph = load_short_graph("wan 2.2 i2v")
    one_window = graph.run_long_sampler(13, api_graph=api_graph)[0]
    assert one_window.get_frame_count() == 13

    # The track node's empty latent holds no tracks.
    sampler["inputs"] = {"latent_image": ["tracks", 2]}
    two_windows = graph.run_long_sampler(14, api_graph=api_graph)[0]
    assert two_windows.get_frame_count() == 14


def patch_block(model, tensor):
    def add_tensor_mean(inputs, extras):
        return {
            "img": extras["original_block"](inputs)["img"] + tensor.mean() * inputs["img"].sin()
        }

    model = model.clone()
    model.set_model_patch_replace(add_tensor_mean, "dit", "double_block", 0)
    return model


@pytest.mark.parametrize("shape", [(13, 32, 64, 3), (40, 3, 32, 64), (1, 16, 4, 4, 8)])
def test_third_party_patch_that_holds_a_video(load_short_graph, assert_rejected, shape):
    graph = load_short_graph("wan")
    model = patch_block(graph.model, torch.ones(shape))
    assert_rejected("the model patch .*add_tensor_mean, with a video of shape", "wan", model=model)
    single = graph.run_long_sampler(graph.window_length, model=model)[1]["samples"]
    assert torch.equal(single, graph.run_stock_sampler(model=model)["samples"])


@pytest.mark.parametrize("shape", [(3, 32, 64, 3), (1, 16, 1, 4, 8), (1, 512, 128)])
def test_third_party_patch_without_a_video_applies_to_every_window(load_short_graph, shape):
    graph = load_short_graph("wan")
    baseline, patched = (
        graph.run_long_sampler(29, model=patch_block(graph.model, torch.full(shape, value)))[1][
            "samples"
        ]
        for value in (0.0, 1.0)
    )
    assert ((patched - baseline).abs().amax((0, 1, 3, 4)) > 0.01).all()


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("wan", {"control": object()}, "Apply ControlNet"),
        ("wan", {"mask": torch.eye(4)[:, :, None]}, "mask that changes over time"),
        ("wan", {"area": ("percentage", 0.5, 1, 1, 0, 0, 0)}, "AreaPercentageVideo"),
        ("ltx-2", {"generated_keyframes": {"num_keyframes": 1}}, "Add Generated Keyframes"),
    ],
)
def test_conditioning_that_cannot_be_sliced(load_short_graph, assert_rejected, name, keys, message):
    assert_rejected(message, name, positive=add_keys(load_short_graph(name).positive, **keys))


def test_conditioning_area_over_all_frames_is_accepted(load_short_graph):
    graph = copy.copy(load_short_graph("wan"))
    graph.positive = build_text_conditioning(0) + add_keys(
        build_text_conditioning(1), area=("percentage", 1, 1, 0.5, 0, 0, 0)
    )
    assert graph.run_long_sampler(21)[1]["samples"].shape[2] == 6
