"""A shot's start image and end image, its characters' references, and its position in the film."""

import copy
from importlib import import_module

import pytest
import torch

from temporal_id.core.image_ops import center_crop_and_resize
from temporal_id.core.memory.cast import Character

from short_graphs import (
    END_IMAGE,
    START_IMAGE,
    build_text_conditioning,
    get_video_latents,
)

FAMILIES_WITHOUT_END_IMAGE = [
    *("wan", "wan 5b", "id-v2v", "phantom", "bernini"),
    *("hunyuan", "hunyuan i2v", "hunyuan replace", "hunyuan 1.5"),
]


@pytest.fixture
def sample_shots():
    """Run `shots`, each a start frame and settings. Return the model calls and the outputs."""

    def sample(graph, frame_count, shots, **changes):
        shot_class = import_module("temporal_id.nodes.backend.sampling.prompts").EncodedShot
        text, extras = graph.positive[0]
        keys = "pooled_output", "attention_mask", "minimax_token_tags"
        conditioning = [[text, {key: extras[key] for key in keys if key in extras}]]
        prompts = tuple(
            shot_class(frame / graph.fps, text="", conditioning=conditioning, **{"cut": False} | x)
            for frame, x in shots.items()
        )
        calls = []
        model, sigmas = graph.build_recording_model(calls), torch.tensor([1.0, 0])
        return calls, graph.run_long_sampler(
            frame_count, model, prompts=prompts, sigmas=sigmas, **changes
        )

    return sample


def fit_image(image, graph):
    return center_crop_and_resize(image[0], *graph.size)[None]


def run_stock_call(graph, positive, latent):
    graph, calls = copy.copy(graph), []
    graph.positive, graph.latent = positive, latent
    graph.run_stock_sampler(model=graph.build_recording_model(calls), steps=1)
    return calls[0]


@pytest.mark.parametrize("family", ["wan 2.2 i2v", "vace"])
@pytest.mark.parametrize(("frame_count", "held_count"), [(7, 7), (12, 2), (18, 1)])
def test_wan_end_image_equals_the_stock_nodes(
    load_short_graph, sample_shots, window_requests, family, frame_count, held_count
):
    graph, image = load_short_graph(family), END_IMAGE[0].flip(1)
    shots = {0: {"image": image, "end_image": END_IMAGE[0]}, frame_count: {}}
    *_, call, next_call = sample_shots(graph, frame_count + 1, shots)[0]
    request, next_request = window_requests[-2:]
    assert request.window.end == next_request.window.start + 5 == frame_count
    prefix = request.overlap_frames if request.window.overlap else fit_image(image[None], graph)
    end_frames = fit_image(END_IMAGE, graph).expand(held_count, -1, -1, -1)
    if family == "vace":
        frames, masks = torch.full((13, *graph.size, 3), 0.5), torch.ones(13, *graph.size)
        frames[: len(prefix)], masks[: len(prefix)] = prefix, 0
        frames[-held_count:], masks[-held_count:] = end_frames, 0
        inputs = {"control_video": frames, "control_masks": masks, "reference_image": START_IMAGE}
        name, key = "WanVaceToVideo", "vace_context"
    else:
        inputs = {"start_image": prefix[:1], "end_image": end_frames}
        name, key = "WanFirstLastFrameToVideo", "c_concat"
    text = build_text_conditioning(0)
    positive, _, latent, *_ = graph.run_conditioning_node(name, positive=text, **inputs)
    torch.testing.assert_close(call[key], run_stock_call(graph, positive, latent)[key])
    is_fixed = next_call[key][0, 0, 32:, -1] == 0 if family == "vace" else next_call[key][0, :4, -1]
    assert not is_fixed.any()


@pytest.mark.parametrize(
    ("family", "key"),
    [("wan i2v", "c_concat"), ("wan 5b inpaint", "c_concat"), ("vace", "vace_context")],
)
def test_first_shots_end_image_joins_the_graphs_inputs(load_short_graph, sample_shots, family, key):
    graph = load_short_graph(family)
    (plain,), _ = sample_shots(graph, 13, {0: {}})
    (call,), _ = sample_shots(graph, 13, {0: {"end_image": END_IMAGE[0]}})
    assert torch.equal(call[key][..., :-1, :, :], plain[key][..., :-1, :, :])
    assert not torch.equal(call[key], plain[key])


@pytest.mark.parametrize(
    ("family", "expected"),
    [("ltx", [[10], [], [24]]), ("ltx guides", [[8, 10], [], [24]]), ("ltx-2", [[10], [], [24]])],
)
def test_ltx_end_image_is_a_guide(load_short_graph, sample_shots, family, expected):
    graph = load_short_graph(family, has_end_image=True)
    shots = {0: {"end_image": END_IMAGE[0]}, 11: {"cut": True, "end_image": END_IMAGE[0]}}
    calls, (_, latent, *_) = sample_shots(graph, 41, shots)
    times = [
        x["keyframe_idxs"][0, 0, ::6, 0].tolist() if "keyframe_idxs" in x else [] for x in calls
    ]
    assert times == expected
    assert [len(x.get("guide_attention_entries", ())) for x in calls] == list(map(len, expected))
    guide = graph.vae.encode(fit_image(END_IMAGE, graph)).flatten()
    for call in calls[::2]:
        shape = call["denoise_mask"].shape[2:]
        video = call["x"].flatten()[: 128 * shape.numel()].view(128, *shape)
        torch.testing.assert_close(video[:, -1].flatten(), guide)
        assert not call["denoise_mask"][:, :, -1].any()
    assert get_video_latents(latent).shape[2] == 3 + 5


@pytest.mark.parametrize(
    ("family", "expected"),
    [("h3", [[0, 10], [0], [0, 21]]), ("h3 references", [[10], [], [21]])],
)
def test_h3_end_image_is_a_keyframe(load_short_graph, sample_shots, family, expected):
    graph = load_short_graph(family)
    shots = {0: {"end_image": END_IMAGE[0]}, 11: {"end_image": END_IMAGE[0]}}
    calls, _ = sample_shots(graph, 35, shots)
    keyframes = [call["minimax_payload"].get("keyframes", ()) for call in calls]
    assert [[x["resolved_frame_index"] for x in window] for window in keyframes] == expected
    for window in keyframes[::2]:
        assert torch.equal(window[-1]["latent"], graph.vae.encode(fit_image(END_IMAGE, graph)))


@pytest.mark.parametrize("family", FAMILIES_WITHOUT_END_IMAGE)
def test_end_image_is_rejected_where_the_model_has_no_input_for_it(
    load_short_graph, sample_shots, window_requests, family
):
    with pytest.raises(ValueError, match="Shot 2 has an end image, which this model cannot take"):
        sample_shots(load_short_graph(family), 30, {0: {}, 15: {"end_image": END_IMAGE[0]}})
    assert not window_requests


@pytest.mark.parametrize("family", ["wan", "wan i2v", "vace", "ltx guides", "h3"])
def test_start_image_is_the_first_latent_of_any_shot(load_short_graph, sample_shots, family):
    graph = load_short_graph(family)
    shots = {0: {"image": END_IMAGE[0]}, 5: {"cut": True, "image": END_IMAGE[0]}}
    latents = get_video_latents(sample_shots(graph, 10, shots)[1][1])
    expected = graph.vae.encode(fit_image(END_IMAGE, graph))[:, :, 0]
    for index in (0, latents.shape[2] // 2):
        torch.testing.assert_close(latents[:, :, index], expected, atol=1e-4, rtol=1e-3)


def test_reference_input_gets_each_characters_best_anchor(
    load_short_graph, sample_shots, build_subject
):
    images = {"anna": START_IMAGE[0], "ben": END_IMAGE[0]}
    cast = tuple(
        Character(name, build_subject(image, image.flip(1), threshold=2.0))
        for name, image in images.items()
    )
    settings = [{"characters": x} for x in [("anna",), ("ben",), ("anna", "ben"), ()]]
    settings.append({"characters": ("anna",), "strength": 0.0})
    shots = {index: {"cut": True} | shot for index, shot in enumerate(settings)}
    calls, _ = sample_shots(load_short_graph("phantom"), 5, shots, cast=cast)
    anna, ben, both, nobody, unread = (call["time_dim_concat"][0, :, 1:] for call in calls)
    assert [x.shape[1] for x in (anna, ben, nobody, unread)] == [2, 2, 0, 0]
    assert torch.equal(both, torch.stack([anna[:, 0], ben[:, 0]], dim=1))


@pytest.mark.parametrize("family", ["wan i2v", "vace", "ltx-2"])
def test_scene_without_timed_inputs_is_the_same_at_any_position(
    load_short_graph, sample_shots, cache_inputs, window_requests, family
):
    def sample_scene(cut_frame, **changes):
        window_requests.clear()
        shots = {0: {}, cut_frame: {"cut": True}}
        latent = sample_shots(load_short_graph(family), cut_frame + 5, shots, **changes)[1][1]
        return get_video_latents(latent)[:, :, -2:]

    assert torch.equal(sample_scene(9, **cache_inputs), sample_scene(13))
    sample_scene(13, **cache_inputs)
    assert not window_requests


def test_moved_scene_is_sampled_again_where_the_graphs_control_video_reaches_it(
    load_short_graph, sample_shots, cache_inputs, window_requests
):
    graph = copy.copy(load_short_graph("vace"))
    graph.positive, _, graph.latent, _ = graph.run_conditioning_node(
        "WanVaceToVideo",
        positive=build_text_conditioning(0),
        control_video=START_IMAGE.repeat(13, 1, 1, 1),
    )
    for cut_frame in (4, 8):
        sample_shots(graph, cut_frame + 5, {0: {}, cut_frame: {"cut": True}}, **cache_inputs)
    assert [request.window.start for request in window_requests] == [0, 4, 8]


def test_moved_end_image_samples_its_window_again(
    load_short_graph, sample_shots, cache_inputs, window_requests
):
    for frame_count in (9, 9, 10):
        shots = {0: {"end_image": END_IMAGE[0]}}
        sample_shots(load_short_graph("wan 2.2 i2v"), frame_count, shots, **cache_inputs)
    assert [request.window.end for request in window_requests] == [9, 10]
