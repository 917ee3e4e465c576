import math
from dataclasses import replace

import pytest
import torch
from diffusers import DDIMScheduler
from diffusers.pipelines.free_init_utils import FreeInitMixin
from hypothesis import given
from hypothesis import strategies as st

from temporal_id.core.freeinit import loop
from temporal_id.core.freeinit.filters import (
    FrequencyFilter,
    compute_fft,
    compute_frequencies,
    compute_inverse_fft,
)
from temporal_id.core.freeinit.loop import add_as_independent, generate_pass_noise
from temporal_id.core.freeinit.schedule import FLOW_SCHEDULE, NoiseSchedule, compute_pass_sigmas
from temporal_id.core.freeinit.settings import FreeInitSettings
from temporal_id.core.freeinit.snr import compute_band_powers, compute_snr

KINDS = ["gaussian", "butterworth", "ideal"]
FULL_PASSES = FreeInitSettings(coarse_to_fine=False)
cutoffs = st.integers(0, 40).map(lambda n: n / 40)
filters = st.builds(FrequencyFilter, st.sampled_from(KINDS), cutoffs, cutoffs, st.integers(1, 32))
sizes = st.tuples(*[st.integers(1, 11)] * 3)


def extract_low_band(low_pass, video):
    return low_pass.mix(video, torch.zeros_like(video))


def record_pass_inputs(settings, result, noise, latent, sigmas, **options):
    """Return each pass's noise and seed, when every pass returns `result`."""
    calls = []

    def run_pass(noise, _, sigmas, seed, is_draft):
        calls.append((noise, seed))
        return result

    loop.sample_in_passes(settings, run_pass, noise, latent, torch.tensor(sigmas), 7, **options)
    return list(zip(*calls, strict=True))


@given(filters, sizes)
def test_dc_gain_is_one_at_every_size(low_pass, size):
    assert torch.allclose(
        extract_low_band(low_pass, torch.ones(1, 1, *size)), torch.ones(()), atol=1e-5
    )


@given(filters, sizes, st.sampled_from([2, 3, 4]))
def test_filter_is_invariant_to_flip_and_transpose(low_pass, size, axis):
    video = torch.randn(1, 1, *size)
    expected = extract_low_band(low_pass, video)
    assert torch.allclose(
        extract_low_band(low_pass, video.flip(axis)).flip(axis), expected, atol=1e-5
    )
    assert torch.allclose(extract_low_band(low_pass, video.mT).mT, expected, atol=1e-5)


@given(st.integers(1, 20), st.integers(1, 20), st.tuples(*[st.sampled_from([1, 5, 8, 10, 20])] * 3))
def test_ideal_filter_passes_exactly_its_radius(spatial, temporal, size):
    # Integer arithmetic: all cutoffs and bin frequencies are multiples of 1/20.
    t, y, x = (torch.tensor([min(k, n - k) * 40 // n for k in range(n)]) for n in size)
    radius = (t[:, None, None] * spatial) ** 2 + (y[:, None] ** 2 + x**2) * temporal**2
    inside = (radius <= (spatial * temporal) ** 2)[..., : size[2] // 2 + 1]
    assert torch.equal(
        FrequencyFilter("ideal", spatial / 20, temporal / 20).build_mask(size) > 0, inside
    )


@given(filters, st.sampled_from([1, 4, 5]))
def test_mixed_noise_keeps_unit_variance(low_pass, frames):
    mixed = low_pass.mix(*torch.randn(2, 200 // frames, 4, frames, 9, 12), preserve_variance=True)
    assert mixed.var() == pytest.approx(1, abs=0.02)


def test_zero_cutoff_keeps_mean_along_that_axis():
    video = torch.randn(1, 2, 5, 6, 7)
    flat = extract_low_band(FrequencyFilter("gaussian", 0, 0), video)
    assert torch.allclose(flat, video.mean((2, 3, 4), keepdim=True), atol=1e-6)
    static = extract_low_band(FrequencyFilter("gaussian", 0.25, 0), video)
    assert torch.allclose(
        static, extract_low_band(FrequencyFilter(), video.mean(2, True)), atol=1e-6
    )


@pytest.mark.parametrize("kind", KINDS[:2])
@pytest.mark.parametrize("cutoffs", [(0.25, 0.25), (0.5, 0.125)])
def test_mask_and_reinitialization_match_diffusers(kind, cutoffs, monkeypatch):
    shape, low_pass, diffusers_mixin = (
        (2, 4, 8, 12, 16),
        FrequencyFilter(kind, *cutoffs, 3),
        FreeInitMixin(),
    )
    expected = diffusers_mixin._get_free_init_freq_filter(shape[2:], "cpu", kind, 3, *cutoffs)
    assert (torch.fft.ifftshift(expected)[..., :9] - low_pass.build_mask(shape)).abs().max() < 1e-5

    diffusers_mixin.scheduler = DDIMScheduler(
        beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear"
    )
    diffusers_mixin.enable_free_init(2, False, kind, 3, *cutoffs)
    noise, result = torch.randn(2, *shape)
    diffusers_mixin._apply_free_init(noise, 0, 4, "cpu", torch.float32, None)
    expected, _ = diffusers_mixin._apply_free_init(
        result, 1, 4, "cpu", torch.float32, torch.manual_seed(1)
    )

    fresh = torch.randn(shape, generator=torch.manual_seed(1))
    monkeypatch.setattr(loop, "generate_pass_noise", lambda *_: fresh)
    sigma_max = math.sqrt(1 / diffusers_mixin.scheduler.alphas_cumprod[-1] - 1)
    paper = FreeInitSettings(low_pass, 2).with_published_renoising()
    noises, _ = record_pass_inputs(
        paper,
        result,
        noise,
        0 * noise,
        [sigma_max, 0],
        noise_schedule=NoiseSchedule(False, sigma_max),
    )
    assert (noises[1] - expected).abs().max() < 1e-5


@given(st.floats(0.1, 5), sizes)
def test_correlated_signal_adds_only_its_power(gain, size):
    noise = torch.randn(1, 4, *size)
    total = add_as_independent(gain * noise, noise)
    assert torch.allclose(total, math.hypot(1, gain) * noise, atol=1e-4)


@pytest.mark.parametrize("active_channel_count", [1, 3, 16])
def test_four_flow_passes_keep_low_band_contrast(active_channel_count):
    """On a Gaussian prior whose power is in some of its 16 channels, with the exact flow map."""
    noise = torch.randn(16, 16, 6, 12, 12, generator=torch.Generator().manual_seed(0))
    temporal, spatial = compute_frequencies(noise.shape)
    channel_power = torch.where(torch.arange(16) < active_channel_count, 1, 1e-4).view(-1, 1, 1, 1)
    power = channel_power / (temporal**2 + spatial**2 + 0.02) ** 2

    def run_pass(noise, _, sigmas, *__):
        sigma = float(sigmas[0])
        gain = (power / ((1 - sigma) ** 2 * power + sigma**2)).sqrt()
        return compute_inverse_fft(gain * compute_fft(sigma * noise), noise.shape)

    def compute_contrast(**fields):
        settings, sigmas = replace(FULL_PASSES, **fields), torch.tensor([1, 0.9, 0])
        result = loop.sample_in_passes(settings, run_pass, noise, 0 * noise, sigmas, 0)
        return float(extract_low_band(FrequencyFilter(), result).std())

    expected = compute_contrast(passes=1)
    assert compute_contrast(passes=4) == pytest.approx(expected, rel=0.1)
    assert compute_contrast(passes=4, limit_contrast=False) > 1.5 * expected


@given(st.integers(1, 60), st.integers(1, 6), st.sampled_from(["front-loaded", "linear"]))
def test_pass_sigmas_decrease_to_zero_through_input_sigmas(steps, passes, drafts):
    sigmas = torch.linspace(1, 0, steps + 1)
    settings = FreeInitSettings(passes=passes, drafts=drafts)
    schedules = compute_pass_sigmas(settings, sigmas, FLOW_SCHEDULE)
    assert [float(s[0]) for s in schedules] == pytest.approx([1] + [0.97] * (passes - 1))
    for schedule in schedules:
        assert schedule[-1] == 0
        assert (schedule.diff() < 0).all()
        assert torch.isin(schedule[1:], sigmas).all()


@given(st.integers(8, 200))
def test_three_passes_cost_at_most_one_and_a_half_runs(steps):
    sigmas = torch.linspace(14, 0, steps + 1)
    schedules = compute_pass_sigmas(FreeInitSettings(), sigmas, NoiseSchedule(False))
    assert sum(len(schedule) - 1 for schedule in schedules) <= 1.5 * steps
    assert torch.equal(schedules[-1], sigmas)


def test_linear_drafts_follow_equation_6():
    settings = FreeInitSettings(passes=4, drafts="linear")
    schedules = compute_pass_sigmas(settings, torch.linspace(14, 0, 51), NoiseSchedule(False))
    assert [len(schedule) - 1 for schedule in schedules] == [12, 25, 37, 50]


@given(st.integers(0, 2**64 - 1), st.booleans())
def test_single_pass_forwards_its_inputs(seed, coarse):
    inputs = torch.randn(1, 1, 2, 2, 2), torch.zeros(1, 1, 2, 2, 2), torch.linspace(1, 0, 9)
    settings = FreeInitSettings(passes=1, coarse_to_fine=coarse)
    *received, received_seed, is_draft = loop.sample_in_passes(
        settings, lambda *x: x, *inputs, seed
    )
    assert all(map(torch.equal, received, inputs))
    assert received_seed == seed
    assert not is_draft


@given(st.integers(1, 5), st.booleans())
def test_all_coarse_passes_but_the_last_are_drafts(passes, coarse):
    noise, drafts = torch.randn(1, 1, 2, 2, 2), []

    def run_pass(noise, *rest):
        drafts.append(rest[-1])
        return noise

    settings = FreeInitSettings(passes=passes, coarse_to_fine=coarse)
    loop.sample_in_passes(settings, run_pass, noise, 0 * noise, torch.linspace(1, 0, 9), 0)
    assert drafts == [coarse] * (passes - 1) + [False]


def test_passes_have_distinct_noise_and_seeds_outside_the_mask():
    result, noise, latent = torch.randn(3, 1, 4, 4, 16, 16)
    mask = torch.tensor([0, 1, 1, 1]).view(4, 1, 1)
    noises, seeds = record_pass_inputs(FULL_PASSES, result, noise, latent, [1, 0.5, 0], mask=mask)
    assert seeds[0] == 7
    assert len({*seeds, 8}) == 4
    assert all(torch.equal(later[:, :, 0], noise[:, :, 0]) for later in noises)
    assert (noises[1] - noises[2])[:, :, 1:].std() > 1


def test_float16_input_is_transformed_in_float32():
    halves = torch.randn(3, 1, 4, 5, 6, 10).half()
    ((_, half), _), ((_, single), _) = (
        record_pass_inputs(replace(FULL_PASSES, passes=2), *inputs, [1, 0.5, 0])
        for inputs in (halves, halves.float())
    )
    assert torch.equal(half, single.half())


def test_input_latent_does_not_leak_at_full_denoise():
    result, noise, latent = torch.randn(3, 1, 4, 4, 8, 8)
    first, second = (
        x.lerp(
            record_pass_inputs(FULL_PASSES, result, noise, x, [1, 0.5, 0])[0][1],
            FULL_PASSES.max_start_sigma,
        )
        for x in (latent, 0 * latent)
    )
    assert torch.allclose(first, second, atol=1e-5)


def test_partial_denoise_mixes_result_low_band_with_latent_high_band():
    low_pass = FrequencyFilter("ideal", 0.5, 0.5)
    result, noise, latent = torch.randn(3, 1, 4, 4, 8, 8)
    settings = replace(FULL_PASSES, filter=low_pass, limit_contrast=False)
    start = latent.lerp(record_pass_inputs(settings, result, noise, latent, [0.6, 0])[0][1], 0.6)
    expected = low_pass.mix(
        result.lerp(noise, 0.6), latent.lerp(generate_pass_noise(noise, 1), 0.6)
    )
    assert torch.allclose(start, expected, atol=1e-5)


@pytest.mark.parametrize("whole_signal", [True, False])
def test_whole_signal_keeps_result_high_band(whole_signal):
    noise, stripes = torch.randn(1, 4, 4, 8, 8), (-1.0) ** torch.arange(8).expand(1, 4, 4, 8, 8)
    settings = replace(FULL_PASSES, whole_signal=whole_signal)
    noises, _ = record_pass_inputs(
        settings, 50 * stripes, noise, 0 * noise, [10.0, 0], noise_schedule=NoiseSchedule(False)
    )
    assert float((noises[1] * stripes).mean()) == pytest.approx(5 * whole_signal, abs=0.2)


def test_snr_follows_equation_5():
    video = (2 * torch.cos(torch.arange(16) * math.tau * 3 / 16) + 0.5).expand(1, 2, 4, 8, 16)
    snr = compute_snr(video, torch.tensor([0.5, 4.0]), NoiseSchedule(False, 4.0))
    assert snr.bands["mean"].tolist() == pytest.approx([27.09, 9.03], abs=0.01)
    signal_bands = [band for band, decibels in snr.bands.items() if decibels[0] > 0]
    assert signal_bands == ["mean", "0.25 to 0.5"]
    assert "89% of the power in band 'mean'" in snr.format_summary()
    assert "No init" in compute_snr(video, torch.tensor([0.5, 1]), FLOW_SCHEDULE).format_summary()
    for power in compute_band_powers(torch.randn(500, 4, 3, 16, 16)).values():
        assert power == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        (FrequencyFilter, {"kind": "box"}),
        (FrequencyFilter, {"spatial_cutoff": -0.1}),
        (FrequencyFilter, {"temporal_cutoff": math.nan}),
        (FrequencyFilter, {"order": 0}),
        (FreeInitSettings, {"passes": 0}),
        (FreeInitSettings, {"draft_steps": 0}),
    ],
)
def test_invalid_setting_is_named(kind, fields):
    with pytest.raises(ValueError, match=f"{next(iter(fields))} is"):
        kind(**fields)


def test_invalid_max_start_sigma_is_named_by_its_input_id():
    with pytest.raises(ValueError, match="reentry is 1"):
        FreeInitSettings(max_start_sigma=1)


def test_non_finite_result_stops_the_run():
    noise = torch.randn(1, 1, 2, 2, 2)
    with pytest.raises(ValueError, match="pass 1 has 8 NaN"):
        record_pass_inputs(FULL_PASSES, noise / 0, noise, noise, [1.0, 0])
