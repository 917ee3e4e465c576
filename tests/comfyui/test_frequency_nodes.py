"""Frequency Filter, Frequency Mix and Signal to Noise, which run no sampler."""

import torch

VIDEO = (2, 4, 8, 16, 16)


def test_mix_combines_bands_without_modifying_inputs(run_node, low_pass):
    flat = torch.arange(4.0).view(4, 1, 1, 1).expand(4, 4, 8, 8).half()
    stripes = (-1.0) ** torch.arange(8).expand(4, 4, 8, 8).half()
    high = {"samples": stripes + 5, "batch_index": [1]}
    inputs = {"low": {"samples": flat}, "high": high, "filter": low_pass}
    (mixed,) = run_node("FrequencyMix", **inputs)
    assert torch.allclose(mixed["samples"], flat + stripes, atol=0.01)
    assert mixed["batch_index"] == [1]
    assert torch.equal(high["samples"], stripes + 5)
    in_time = run_node("FrequencyMix", **inputs, batch_axis="frames")[0]["samples"]
    assert in_time.mean((1, 2, 3)).std() < 0.3


def test_response_plot_depends_on_filter(run_node):
    plots = [
        run_node("FrequencyFilter", **x)[1] for x in ({}, {"kind": "ideal"}, {"temporal_cutoff": 0})
    ]
    assert torch.cat(plots).unique(dim=0).shape == (3, 432, 768, 3)


def test_snr_detects_initialization_gap(run_node, gaussian, demo):
    latent = {"samples": gaussian.sample_prior(torch.randn(VIDEO))}
    plot, table = run_node("SignalToNoise", model=gaussian.load_prior(), latent=latent)
    assert plot.shape == (1, 432, 768, 3)
    assert "has an initialization gap" in table
    assert "14.61 |" in table
    image = {"samples": torch.randn(1, 16, 8, 8)}
    assert "No initialization" in run_node("SignalToNoise", model=demo[0]["model"], latent=image)[1]
