"""MiniMax H3's guides, references and voices follow the whole video's timeline."""

from importlib import import_module

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from temporal_id.core.video.schedule import build_schedule

from short_graphs import END_IMAGE, START_IMAGE, StubH3Clip, build_audio, build_shots, build_video


@pytest.fixture
def build_h3(run_node, load_short_graph):
    """Return H3 conditioning with `guides` by frame index, and its latent."""

    def build(length=22, guides=(), size=(32, 64), **inputs):
        graph = load_short_graph("h3")
        vaes = {"vae": graph.vae, "audio_vae": graph.audio_vae}
        common = {"clip": StubH3Clip(), "prompt": "walks", "length": length}
        common |= {"height": size[0], "width": size[1]}
        if any(name.startswith("ref_") for name in inputs):
            positive, latent = run_node("MiniMaxH3ReferenceToVideo", **common, **vaes, **inputs)
        else:
            positive, latent = run_node("MiniMaxH3ImageToVideo", **common, vae=graph.vae, **inputs)
        for frame_index, guide in dict(guides).items():
            arguments = {"positive": positive, "latent": latent, "frame_idx": frame_index}
            (positive,) = run_node("MiniMaxH3AddGuide", **arguments, **vaes, **guide)
        return positive, latent

    return build


def find_keyframe(call, latent):
    """Return the frame indices at which a model call has a keyframe of `latent`."""
    keyframes = call["minimax_payload"].get("keyframes", ())
    return [
        keyframe["resolved_frame_index"]
        for keyframe in keyframes
        if "latent" in keyframe and torch.equal(keyframe["latent"], latent)
    ]


REFERENCE = {"ref_images": {"ref_image_0": START_IMAGE}}


@pytest.mark.parametrize("inputs", [{}, REFERENCE])
@pytest.mark.parametrize(
    ("length", "frame_index", "expected"),
    [
        (22, 10, [[10], [], []]),
        (22, 19, [[19], [], []]),
        (22, -1, [[], [], [21]]),
        (56, 22, [[], [5], []]),
        (56, 45, [[], [], [11]]),
        (56, -1, [[], [], [21]]),
    ],
)
def test_h3_guide_applies_once_at_its_frame_index(
    sample_windows, build_h3, inputs, length, frame_index, expected
):
    positive, latent = build_h3(length, {frame_index: {"image": END_IMAGE}}, **inputs)
    calls = sample_windows("h3", positive, 56, latent_image=latent, window_frames=22)
    guide = positive[0][1]["minimax_keyframes"][0]["latent"]
    assert [find_keyframe(call, guide) for call in calls] == expected
    assert all(len(call["minimax_payload"].get("refs", ())) == len(inputs) for call in calls)


def test_h3_guide_after_a_cut_does_not_apply_to_the_previous_shot(sample_windows, build_h3):
    positive, _ = build_h3(guides={15: {"image": END_IMAGE}})
    prompts = build_shots((0, False), (12 / 24, True), conditioning=positive)
    calls = sample_windows("h3", positive, 30, prompts=prompts)
    guide = positive[0][1]["minimax_keyframes"][0]["latent"]
    assert [find_keyframe(call, guide) for call in calls] == [[], [3]]


def test_moving_a_cut_past_a_guide_samples_the_window_again(
    sample_windows, build_h3, cache_inputs, window_requests
):
    positive, _ = build_h3(guides={15: {"image": END_IMAGE}})
    for cut_frame in (12, 13, 18):
        prompts = build_shots((0, False), (cut_frame / 24, True), conditioning=positive)
        sample_windows("h3", positive, 30, prompts=prompts, **cache_inputs)
    assert [request.window.start for request in window_requests] == [0, 12, 13, 0, 18]


def test_h3_guide_clip_and_audio_are_split_between_windows(sample_windows, build_h3):
    guide = {"image": build_video(39), "audio": build_audio(1.5)}
    positive, latent = build_h3(73, {6: guide}, **REFERENCE)
    (original,) = positive[0][1]["minimax_keyframes"]
    calls = sample_windows("h3", positive, 73, latent_image=latent, window_frames=22)
    videos = [(6, slice(0, 5)), (-11, slice(0, 10)), (-11, slice(5, 12))]
    audios = [(0, 27), (18, 55), (47, 60)]
    for call, start, (index, latents), (first, stop) in zip(
        calls[:3], (0, 17, 34), videos, audios, strict=True
    ):
        video, audio = call["minimax_payload"]["keyframes"]
        assert video["resolved_frame_index"] == index
        assert torch.equal(video["latent"], original["latent"][:, :, latents])
        assert audio["resolved_frame_index"] == pytest.approx(6 + first * 0.6 - start)
        assert torch.equal(audio["audio_latent"], original["audio_latent"][..., first:stop])
    assert "keyframes" not in calls[3]["minimax_payload"]


@pytest.mark.parametrize("has_window_input", [True, False])
def test_h3_reference_video_and_its_audio_are_sliced(sample_windows, build_h3, has_window_input):
    videos = {"ref_video_0": build_video(56)}
    audios = {"ref_video_audio_0": build_audio(56 / 24)}
    positive, latent = build_h3(56, ref_videos=videos, ref_video_audios=audios)
    changes = {"latent_image": latent, "window_frames": 22} if has_window_input else {}
    (original,) = positive[0][1]["minimax_refs"]
    calls = sample_windows("h3", positive, 56, **changes)
    for call, start, audio in zip(calls, (0, 5, 10), ((0, 37), (28, 65), (57, 93)), strict=True):
        (sliced,) = call["minimax_payload"]["refs"]
        assert torch.equal(sliced["latent"], original["latent"][:, :, start : start + 7])
        assert torch.equal(sliced["audio_latent"], original["audio_latent"][..., slice(*audio)])
        assert (sliced["latent_t"], sliced["ref_audio_t"]) == (7, audio[1] - audio[0])


def test_h3_voice_is_in_every_window_and_every_shot(run_node, sample_windows, build_h3, subject):
    positive, _ = build_h3(**REFERENCE, ref_audios={"ref_audio_0": build_audio(0.5)})
    clip, shots = StubH3Clip(), "0s: walks\n1s: cut to sits [ref 1, 2]"
    (prompts,) = run_node(
        "PromptSchedule",
        clip=[clip],
        character=[""],
        shots=[shots],
        images=[START_IMAGE, END_IMAGE],
    )
    calls = sample_windows("h3", positive, 46, prompts=prompts, bank=subject, strength=0.0)
    voice = positive[0][1]["minimax_refs"][1]["audio_latent"]
    kinds = [[block["kind"] for block in call["minimax_payload"]["refs"]] for call in calls]
    assert kinds == [["image", "audio"]] * 2 + [["image", "image", "audio"]]
    assert all(
        torch.equal(call["minimax_payload"]["cond_audio_latents"][0], voice) for call in calls
    )

    # The text is what the stock node would encode for those references and that prompt.
    module = import_module("temporal_id.nodes.backend.sampling.prompts")
    conds = {"positive": import_module("comfy.sampler_helpers").convert_cond(positive)}
    for shot, image_count in zip(module.encode_schedule(prompts, {}), (1, 2), strict=True):
        items = [*[{"type": "image", "data": START_IMAGE}] * image_count, {"type": "audio"}]
        tokens = clip.tokenize(shot.text, minimax_ref_items=items)
        (cond,) = module.replace_text(conds, shot.conditioning)["positive"]
        assert torch.equal(cond["cross_attn"], clip.encode_from_tokens_scheduled(tokens)[0][0])


def test_h3_text_encoder_only_references_apply_to_every_window(run_node, sample_windows):
    inputs = {"clip": StubH3Clip(), "prompt": "walks", "width": 64, "height": 32, "length": 22}
    positive, _ = run_node("MiniMaxH3ReferenceToVideo", **inputs, **REFERENCE)
    calls = sample_windows("h3", positive, 39)
    assert [int((call["minimax_payload"]["text_token_tags"] == 0).sum()) for call in calls] == [
        2,
        2,
    ]


def test_h3_keyframes_of_another_size_are_cropped_and_reencoded(
    run_node, load_short_graph, sample_windows, build_h3
):
    vae = load_short_graph("h3").vae
    positive, _ = build_h3(size=(64, 64), first_frame=START_IMAGE, last_frame=END_IMAGE)
    calls = sample_windows("h3", positive, 39)
    for call, keyframe, index in zip(
        calls, positive[0][1]["minimax_keyframes"], (0, 21), strict=True
    ):
        expected = vae.encode(vae.decode(keyframe["latent"])[0][:, 16:48])
        actual = call["minimax_payload"]["keyframes"][-1]
        assert actual["resolved_frame_index"] == index
        torch.testing.assert_close(actual["latent"], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("stage_size", "keyframe_size", "expected"),
    [({}, (32, 64), (64, 96)), ({}, (64, 128), (64, 128)), ({"width": 192}, (32, 64), (96, 192))],
)
def test_h3_upscaling_stage_equals_the_stock_second_pass(
    run_node, load_small_model, load_short_graph, build_h3, stage_size, keyframe_size, expected
):
    graph, upscaler = load_short_graph("h3"), load_small_model("h3 upscaler")
    positive, _ = build_h3(size=keyframe_size, first_frame=START_IMAGE)
    second = graph.build_sampler_inputs() | {"sigmas": torch.tensor([0.8, 0.4, 0])}
    second["guider"] = run_node("BasicGuider", model=graph.model, conditioning=positive)[0]
    del second["latent_image"]
    (stage,) = run_node("Stage", **second, upscale_model=upscaler, **stage_size)
    saved, latent, *_ = graph.run_long_sampler(22, next_stage=stage)
    assert saved.get_components().images.shape == (22, *expected, 3)

    first_pass = graph.run_stock_sampler()
    video, audio = latent["samples"].unbind()
    assert torch.equal(audio, first_pass["samples"].unbind()[1])
    if keyframe_size == expected:
        size = {"height": expected[0], "width": expected[1]}
        (larger,) = run_node(
            "MiniMaxH3LatentUpscaleWithModel", model=upscaler, samples=first_pass, **size
        )
        stock = run_node("SamplerCustomAdvanced", **second, latent_image=larger)[0]["samples"]
        assert torch.equal(video, stock.unbind()[0])


@given(
    frame_count=st.integers(23, 200),
    cuts=st.lists(st.integers(1, 199), max_size=3, unique=True),
    guide_frame=st.integers(1, 199),
)
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
def test_any_guide_falls_in_exactly_one_window(comfy, frame_count, cuts, guide_frame):
    inputs = import_module("temporal_id.nodes.backend.models.minimax_inputs")
    compression = import_module("temporal_id.nodes.backend.models.minimax").MiniMaxSpec.compression
    conditioning_class = import_module(
        "temporal_id.nodes.backend.sampling.conditioning"
    ).WindowConditioning
    shots = [(0, False), *((frame / 24, True) for frame in sorted(cuts))]
    schedule = build_schedule(frame_count / 24, 24, 22, compression=compression, shots=shots)
    guide_frame %= frame_count
    keyframe = {"resolved_frame_index": guide_frame, "latent": torch.zeros(1, 24, 1, 2, 2)}
    frames = []
    for window in schedule.windows:
        new_frames = range(window.start + window.overlap, schedule.get_guide_limit(window))
        shape = torch.Size([1, 24, 7, 2, 2])
        conditioning = conditioning_class(
            None, compression, shape, 1000, window.start, new_frames, False, False
        )
        selected = inputs.select_keyframes({"minimax_keyframes": [keyframe]}, conditioning)
        frames += [window.start + guide["resolved_frame_index"] for guide in selected]
    assert frames == [guide_frame]


def test_inputs_outside_the_video_are_logged(sample_windows, load_short_graph, build_h3, caplog):
    positive, latent = build_h3(56, {45: {"image": END_IMAGE}})
    with caplog.at_level("INFO"):
        sample_windows("h3", positive, 30, latent_image=latent, window_frames=22)
        sample_windows("vace", load_short_graph("vace").positive, 20)
    assert "The MiniMax H3 guide at frame 45 is outside the sampled frames." in caplog.text
    assert "Any control_video on WanVaceToVideo ends at 0.8 s." in caplog.text
