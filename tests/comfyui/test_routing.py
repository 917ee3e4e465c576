"""Several characters in one shot, through the samplers."""

import pytest
import torch

from temporal_id.core.memory import routing
from temporal_id.core.memory.settings import MemorySettings


@pytest.fixture(autouse=True)
def _skip_tracking(monkeypatch):
    """One window does not depend on its tracking, which takes longer than sampling it."""
    monkeypatch.setattr("temporal_id.core.pipeline.track_cast", lambda *_, **__: {})


@pytest.fixture
def routed_affinities(monkeypatch):
    """The affinities [character, frame, y, x] behind each routing during the test."""
    calls, route_tokens = [], routing.route_tokens

    def record_call(affinities, seeds):
        calls.append(affinities)
        return route_tokens(affinities, seeds)

    monkeypatch.setattr(routing, "route_tokens", record_call)
    return calls


@pytest.mark.parametrize("index", [0, 1])
def test_lone_figure_is_the_masked_character_and_no_hybrid(
    run_long_video, build_cast, compute_color_error, index
):
    cast = list(build_cast(2))
    cast[index] = cast[index]._replace(mask=torch.ones(80, 128))
    frames = run_long_video(cast=tuple(cast), seconds=21 / 16, steps=12)[0].get_components().images
    assert compute_color_error(frames, index) < 0.1
    assert compute_color_error(frames, 1 - index) > 0.3


def test_second_expert_continues_the_routing_once_per_step_under_cfg(
    load_small_model, load_short_graph, run_node, build_cast, routed_affinities
):
    graph = load_short_graph("wan 2.2 i2v")
    inputs = {
        "model": graph.model,
        "low_noise_model": load_small_model("wan 2.2 i2v", ffn_dim=48),
        "positive": graph.positive,
        "negative": graph.positive,
        "latent_image": graph.latent,
        "vae": graph.vae,
        "cast": build_cast(2),
        "settings": MemorySettings(highest_sigma=1.0),
        "seconds": graph.window_length / graph.fps,
    }
    options = {"steps": 4, "cfg": 2.0, "sampler_name": "euler", "scheduler": "simple"}
    first = run_node("Sampler", **inputs, **options, resume=False)[1]["samples"]
    assert len(routed_affinities) == options["steps"] - 1
    assert torch.equal(run_node("Sampler", **inputs, **options, resume=False)[1]["samples"], first)


def test_context_windows_vote_in_every_frame(
    run_node, run_long_video, demo, build_cast, routed_affinities
):
    (model,) = run_node(
        "ContextWindowsManual", model=demo[0]["model"], context_length=3, context_overlap=1, dim=2
    )
    run_long_video(model=model, cast=build_cast(2), seconds=21 / 16, steps=3)
    assert [x.shape for x in routed_affinities] == [(2, 6, 5, 8)] * 2
