import random

import pytest
import torch

from temporal_id.benchmarks.demo_model import latent_codes
from temporal_id.benchmarks.demo_model.classifier import is_in_view
from temporal_id.benchmarks.demo_model.dataset import sample_clips
from temporal_id.benchmarks.demo_model.latent_codes import decode_labels, encode_labels
from temporal_id.demo.vae import LATENT_SCALE, compute_mean_colors
from temporal_id.demo.world.character import compute_label_visibility
from temporal_id.demo.world.renderer import render_frames


@pytest.fixture(scope="module")
def clips():
    return sample_clips(150, 2, random.Random(0), stride=4)


@pytest.fixture(autouse=True)
def _skip_compilation(monkeypatch):
    monkeypatch.setattr(latent_codes, "compiled_render", render_frames)


def compute_exact_latents(clips):
    labels, poses, scenes = clips.flatten_frames()
    colors = compute_mean_colors(render_frames(labels, poses, scenes).frames)
    latents = LATENT_SCALE * torch.cat([colors, encode_labels(labels, poses)], dim=1)
    return latents.unflatten(0, (len(clips.labels), -1)).transpose(1, 2)


def compute_posterior(clips, sigma):
    clean = compute_exact_latents(clips)
    noise = torch.randn(clean.shape, generator=torch.Generator().manual_seed(0))
    coverage = latent_codes.compute_part_coverage(*clips.flatten_frames())
    coverage = coverage.unflatten(0, (len(clean), -1)).transpose(1, 2)
    sigmas = torch.full((len(clean),), sigma)
    return latent_codes.compute_label_posterior(clean, noise, sigmas, clips.labels, coverage)


def test_decode_labels_inverts_encode_labels_despite_wrong_defaults(clips):
    labels, poses, _ = clips.flatten_frames()
    in_view = is_in_view(poses)
    labels, poses = labels[in_view], poses[in_view]
    codes = encode_labels(labels, poses)
    decoded_labels, decoded_poses = decode_labels(codes, labels.flip(0), poses + 3)
    assert (decoded_poses - poses)[:, :2].abs().max() < 0.1
    assert (decoded_poses - poses)[:, 2].cos().min() > 0.999
    assert (decoded_labels == labels)[:, 3:][compute_label_visibility(poses[:, 2])[:, 3:]].all()


def test_label_probabilities_are_calibrated(clips):
    posterior = compute_posterior(clips, 0.93)
    for probabilities, expected in zip(posterior.probabilities, clips.labels.T, strict=True):
        accuracy = (probabilities.argmax(1) == expected).float().mean()
        assert float(accuracy) == pytest.approx(float(probabilities.amax(1).mean()), abs=0.08)


def test_posterior_mean_equals_weighted_mean_of_rendered_alternatives():
    clips = sample_clips(4, 2, random.Random(0))
    clips.labels[:, 3:] = 0
    posterior, clean = compute_posterior(clips, 0.97), compute_exact_latents(clips)
    expected = clean.clone()
    for index, probabilities in enumerate(posterior.probabilities):
        # A mark also changes the colors under it, which the posterior does not model.
        channels = slice(3) if index < 3 else slice(3, None)
        for value, probability in enumerate(probabilities.T):
            labels = clips.labels.index_fill(1, torch.tensor(index), value)
            delta = compute_exact_latents(clips._replace(labels=labels)) - clean
            expected[:, channels] += probability.view(-1, 1, 1, 1, 1) * delta[:, channels]
    assert (expected - clean).abs().max() > 1
    torch.testing.assert_close(posterior.mean_latents, expected, atol=1e-3, rtol=0)
