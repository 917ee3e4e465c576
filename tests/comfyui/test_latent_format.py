"""A latent of an image or of another family is rejected, with the name of the right node."""

import pytest
import torch

SIZE = {"width": 128, "height": 64}


def test_demo_model_outputs_its_latent(run_node, demo):
    latent = run_node("DemoModel")[4]
    assert torch.equal(latent["samples"], demo[0]["latent_image"]["samples"])


def test_demo_model_rejects_other_latents(run_node, run_long_video, demo):
    latents = {
        "is not a video latent": run_node("EmptyLatentImage", **SIZE),
        "has 48 channels": run_node("Wan22ImageToVideoLatent", vae=demo[1], **SIZE),
    }
    for problem, (latent,) in latents.items():
        with pytest.raises(ValueError, match=f"{problem}.* Connect Demo Model's latent output"):
            run_long_video(latent_image=latent)


@pytest.mark.parametrize(
    ("family", "other_node", "expected_node"),
    [
        ("wan", "EmptyLTXVLatentVideo", "Empty Hunyuan Video 1.0 Latent"),
        ("wan 5b", "EmptyLTXVLatentVideo", "Wan22ImageToVideoLatent"),
        ("hunyuan 1.5", "EmptyLTXVLatentVideo", "Empty Hunyuan Video 1.5 Latent"),
        ("ltx", "EmptyHunyuanLatentVideo", "Empty LTXV Latent Video"),
        ("h3", "EmptyHunyuanVideo15Latent", "Empty MiniMax H3 AV Latent"),
    ],
)
def test_each_family_names_its_node(run_node, load_short_graph, family, other_node, expected_node):
    graph = load_short_graph(family)
    for node in ("EmptyLatentImage", other_node):
        with pytest.raises(ValueError, match=f"Connect {expected_node}"):
            graph.run_long_sampler(13, latent_image=run_node(node, **SIZE)[0])


def test_latent_that_comfyui_converts_exactly_is_accepted(run_node, load_short_graph):
    (latent,) = run_node("EmptyHunyuanLatentVideo", length=13, **SIZE)
    video = load_short_graph("wan 5b").run_long_sampler(13, latent_image=latent)[0]
    assert video.get_components().images.shape == (13, 64, 128, 3)
