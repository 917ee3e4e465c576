import random

import pytest
import torch

from temporal_id.benchmarks.demo_model.classifier import is_in_view, load_classifier
from temporal_id.benchmarks.demo_model.dataset import sample_clips
from temporal_id.demo import text, weights
from temporal_id.demo.world.animation import ACTIONS, sample_poses
from temporal_id.demo.world.character import Character, compute_label_visibility
from temporal_id.demo.world.references import render_portrait
from temporal_id.demo.world.renderer import render_frames


@pytest.fixture(scope="module")
def samples():
    labels, poses, scenes = sample_clips(300, 1, random.Random(1)).flatten_frames()
    return labels, poses, render_frames(labels, poses, scenes).frames.permute(0, 2, 3, 1)


def test_model_is_at_most_15_megabytes_and_adapter_at_most_5():
    sizes = {path: path.stat().st_size for path in weights.WEIGHTS_DIRECTORY.glob("*.safetensors")}
    assert 0 < sizes.pop(weights.ADAPTER_FILE) <= 5e6
    assert 0 < sum(sizes.values()) <= 15e6


def test_training_clips_exclude_held_out_characters(samples):
    labels, _, _ = samples
    assert not any(Character(*row).is_held_out for row in labels.tolist())


@pytest.mark.parametrize("action", ACTIONS)
def test_only_walking_and_turning_stay_in_view(action):
    poses = sample_poses(action, 1000, random.Random(0))
    assert is_in_view(poses).all() == (action in ("walks", "turns"))
    assert poses.diff(dim=0)[is_in_view(poses[1:])].abs().max() < 9, "poses must be continuous"


@pytest.mark.parametrize("yaw", [-1.5, 1.5])
@pytest.mark.parametrize("mark", ["earring", "flower", "mole"])
def test_mark_is_rendered_only_where_it_is_labeled_visible(mark, yaw):
    unmarked = Character(1, 0, 0, 0, 0, 0, 0)
    without_mark = render_portrait(unmarked, "snow", yaw).frames
    with_mark = render_portrait(unmarked._replace(**{mark: 1}), "snow", yaw).frames
    difference = (with_mark - without_mark).abs().max()
    if compute_label_visibility(torch.tensor(yaw))[Character._fields.index(mark)]:
        assert difference > 0.5
    else:
        assert difference == 0


def test_classifier_recovers_labels_after_vae_round_trip(samples):
    labels, poses, frames = samples
    vae = weights.load_vae()
    decoded = torch.cat([vae.decode(vae.encode(frame[None])) for frame in frames])
    prediction = load_classifier().classify_frames(decoded)
    assert (prediction.present == is_in_view(poses)).float().mean() > 0.97
    assert (prediction.labels == labels)[prediction.label_visibility].float().mean() > 0.99
    assert prediction.well_formed[prediction.present].float().mean() > 0.97


def test_classifier_rejects_sheared_characters(samples):
    _, poses, frames = samples
    frames = frames[is_in_view(poses)]
    sheared = torch.cat([frames[:, :32].roll(9, dims=2), frames[:, 32:]], dim=1)
    assert load_classifier().classify_frames(sheared).well_formed.float().mean() < 0.1


def test_vae_is_causal_and_has_wan_geometry():
    vae, frames = weights.load_vae(), torch.rand(13, 32, 48, 3)
    latents = vae.encode(frames)
    assert latents.shape == (1, 16, 4, 4, 6)
    torch.testing.assert_close(vae.encode(frames[:5]), latents[:, :, :2], atol=1e-4, rtol=0)
    torch.testing.assert_close(
        vae.decode(latents[:, :, :2]), vae.decode(latents)[:5], atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("Someone HIDING, on a snowy day.", ["snow", "hides"]),
        ("red hair", [text.ANY_SCENE, text.ANY_ACTION]),
        ("", [text.ANY_SCENE, text.ANY_ACTION]),
    ],
)
def test_tokenize_selects_scene_and_action(prompt, expected):
    assert [text.VOCABULARY[token] for token in text.tokenize(prompt)] == expected
