"""The FreeInit node under ComfyUI's samplers, on the demo model and on an exact Gaussian prior."""

import importlib

import pytest
import torch

PROMPT = [[torch.zeros(1, 1, 1), {}]]
VIDEO = (2, 4, 8, 16, 16)


@pytest.fixture(scope="module")
def freeinit(comfy):
    return importlib.import_module("temporal_id.nodes.backend.patches.freeinit")


@pytest.fixture
def apply_freeinit(run_node, low_pass):
    return lambda model, **inputs: run_node("FreeInit", model=model, filter=low_pass, **inputs)[0]


@pytest.fixture
def run_sampler(run_node):
    def sample(model, latent, sampler="KSampler", **changes):
        latent = {"samples": torch.zeros(latent)} if isinstance(latent, tuple) else latent
        inputs = {"positive": PROMPT, "negative": PROMPT, "cfg": 1.0, "steps": 12}
        inputs |= {"sampler_name": "dpmpp_2m", "scheduler": "karras"} | changes
        return run_node(sampler, model=model, latent_image=latent, **inputs)[0]["samples"]

    return sample


@pytest.fixture
def sample_demo(run_node, demo):
    return lambda model, **changes: run_node("KSampler", **demo[0] | {"model": model} | changes)[0]


def compute_brightness_std(videos):
    return videos.mean((2, 3, 4)).std()


def test_single_pass_is_bit_identical_to_unpatched_model(demo, apply_freeinit, sample_demo):
    model = demo[0]["model"]
    patched = apply_freeinit(model)
    baseline = sample_demo(model)["samples"]
    assert (sample_demo(patched)["samples"] - baseline).std() > 0.2 * baseline.std()
    assert torch.equal(sample_demo(apply_freeinit(patched, passes=1))["samples"], baseline)


def test_passes_converge_to_prior_brightness(comfy, gaussian, apply_freeinit, run_sampler):
    model, latent = gaussian.load_prior(), torch.zeros(6, 4, 16, 24, 24)
    truth = compute_brightness_std(gaussian.sample_prior(comfy.sample.prepare_noise(latent, 0)))

    def compute_std_ratio(**inputs):
        patched = apply_freeinit(model, draft_steps=0.7, **inputs)
        return compute_brightness_std(run_sampler(patched, {"samples": latent})) / truth

    assert (
        1.3 * compute_std_ratio(passes=1)
        < compute_std_ratio(passes=3)
        < compute_std_ratio(passes=8)
        < 1.05
    )
    assert compute_std_ratio(passes=5, limit_contrast=False) > 1.4


@pytest.mark.parametrize(
    ("kind", "zero_snr"),
    [("EPS", False), ("V_PREDICTION", False), ("V_PREDICTION", True), ("FLOW", False)],
)
def test_low_band_is_kept_and_high_band_is_resampled(
    comfy, gaussian, apply_freeinit, run_sampler, low_pass, kind, zero_snr
):
    model = gaussian.load_prior(kind)
    if zero_snr:
        sampling = model.model.model_sampling
        sampling.set_sigmas(comfy.model_sampling.rescale_zero_terminal_snr_sigmas(sampling.sigmas))
    first, last = (
        run_sampler(m, VIDEO, scheduler="simple") for m in (model, apply_freeinit(model))
    )
    lows = [low_pass.mix(video, 0 * video) for video in (first, last)]
    assert torch.cosine_similarity(*(x.flatten() for x in lows), dim=0) > 0.8
    assert torch.cosine_similarity((first - lows[0]).flatten(), last.flatten(), dim=0) < 0.4
    assert 0.9 < last.std() / first.std() < 1.15


def test_stock_samplers_agree(run_node, gaussian, apply_freeinit, run_sampler):
    model, latent = apply_freeinit(gaussian.load_prior()), {"samples": torch.zeros(VIDEO)}
    expected = run_sampler(model, latent, seed=5)
    full_range = {"add_noise": "enable", "return_with_leftover_noise": "disable", "noise_seed": 5}
    assert torch.equal(run_sampler(model, latent, "KSamplerAdvanced", **full_range), expected)
    output, denoised = run_node(
        "SamplerCustomAdvanced",
        noise=run_node("RandomNoise", noise_seed=5)[0],
        guider=run_node("BasicGuider", model=model, conditioning=PROMPT)[0],
        sampler=run_node("KSamplerSelect", sampler_name="dpmpp_2m")[0],
        sigmas=run_node("BasicScheduler", model=model, scheduler="karras", steps=12)[0],
        latent_image=latent,
    )
    assert torch.allclose(output["samples"], expected, atol=1e-5)
    assert torch.allclose(denoised["samples"], expected, atol=1e-5)


@pytest.mark.parametrize("sampler", ["uni_pc", "euler_ancestral", "dpmpp_2m_sde", "dpm_adaptive"])
def test_one_progress_bar_covers_all_passes(comfy, gaussian, apply_freeinit, sampler):
    model, noise, steps = apply_freeinit(gaussian.load_prior()), torch.randn(1, 4, 2, 8, 8), []
    arguments = model, noise, 12, 1.0, sampler, "simple", PROMPT, PROMPT, 0 * noise
    result = comfy.sample.sample(
        *arguments, callback=lambda step, _, __, total: steps.append((step, total)), seed=0
    )
    assert result.std() < 1.2
    assert steps == sorted(steps)
    assert {total for _, total in steps} == {18}
    assert sampler == "dpm_adaptive" or [step for step, _ in steps] == list(range(18))


def test_second_order_drafts_have_less_error_than_euler(
    freeinit, gaussian, apply_freeinit, run_sampler, monkeypatch
):
    model, euler = gaussian.load_prior(), {"sampler_name": "euler", "scheduler": "simple"}
    full = run_sampler(apply_freeinit(model, coarse_to_fine=False), VIDEO, steps=20, **euler)

    def compute_error():
        return (run_sampler(apply_freeinit(model), VIDEO, steps=20, **euler) - full).square().mean()

    draft_error = compute_error()
    monkeypatch.setattr(freeinit, "get_draft_sampler", lambda sampler, _: sampler)
    assert draft_error < compute_error() / 2


@pytest.mark.parametrize("name", ["euler_ancestral", "euler_cfg_pp", "lcm", "uni_pc"])
def test_drafts_keep_other_samplers(comfy, freeinit, name):
    sampler = comfy.samplers.sampler_object(name)
    assert freeinit.get_draft_sampler(sampler, torch.tensor([2.0, 1, 0])) is sampler


def test_drafts_keep_euler_for_repeated_sigma(comfy, freeinit):
    euler = comfy.samplers.sampler_object("euler")
    assert freeinit.get_draft_sampler(euler, torch.tensor([2.0, 2, 1, 0])) is euler


@pytest.mark.parametrize("cache_first", [True, False])
def test_wrapper_equals_separate_runs(
    comfy, run_node, freeinit, demo, apply_freeinit, sample_demo, cache_first
):
    inputs, _ = demo

    def apply_cache(model):
        return run_node("EasyCache", model=model, reuse_threshold=1.0, start_percent=0.0)[0]

    model = (
        apply_freeinit(apply_cache(inputs["model"]))
        if cache_first
        else apply_cache(apply_freeinit(inputs["model"]))
    )
    latent, mask = torch.randn(1, 16, 3, 6, 8), torch.tensor([0.0, 1, 1]).view(1, 1, 3, 1, 1)
    wrapped = sample_demo(model, latent_image={"samples": latent, "noise_mask": mask}, steps=8)
    assert torch.allclose(wrapped["samples"][:, :, 0], latent[:, :, 0], atol=1e-5)

    model = model.clone()
    settings = freeinit.get_freeinit_settings(model.model_options)
    freeinit.remove_freeinit(model.model_options)
    assert freeinit.get_freeinit_settings(model.model_options) is None
    prompts = inputs["positive"], inputs["negative"]

    def run_pass(noise, latent, sigmas, seed, is_draft):
        solver = comfy.samplers.sampler_object("dpmpp_2m" if is_draft else "euler")
        return comfy.sample.sample_custom(model, noise, 1.0, solver, sigmas, *prompts, latent, mask)

    sigmas = run_node("BasicScheduler", model=model, scheduler="simple", steps=8)[0]
    noise = comfy.sample.prepare_noise(latent, inputs["seed"])
    with torch.inference_mode():
        separate = freeinit.sample_in_passes(
            settings, model, run_pass, noise, latent, sigmas, 0, mask
        )
    assert torch.equal(separate, wrapped["samples"])


def test_flow_model_is_renoised_in_its_latent_space(freeinit, demo, low_pass):
    model, noise, noises = demo[0]["model"], torch.randn(1, 16, 2, 4, 4), []
    model_space_zeros = model.model.process_latent_out(0 * noise)
    for result in (model_space_zeros, 0 * noise):
        calls = []
        freeinit.sample_in_passes(
            freeinit.FreeInitSettings(passes=2, limit_contrast=False),
            model,
            lambda noise, *_, calls=calls, result=result: (calls.append(noise), result)[1],
            noise,
            0 * noise,
            torch.tensor([1.0, 0]),
            0,
        )
        noises.append(calls[1].mean((2, 3, 4)))
    assert torch.allclose(noises[0], noise.mean((2, 3, 4)), atol=1e-5)
    # The VAE's zero is not the model's zero. At sigma 0.97, its weight is 0.03 / 0.97.
    offset = model.model.process_latent_in(0 * noise).mean((2, 3, 4))
    assert offset.abs().max() > 0.1
    torch.testing.assert_close(noises[1] - noises[0], offset * 0.03 / 0.97, atol=1e-5, rtol=0)


def test_partial_denoise_keeps_distance_from_input(gaussian, apply_freeinit, run_sampler):
    model, source = gaussian.load_prior(), gaussian.sample_prior(torch.randn(VIDEO))
    baseline, refined = (
        run_sampler(m, {"samples": source}, denoise=0.5) for m in (model, apply_freeinit(model))
    )
    assert 0.9 < (refined - source).std() / (baseline - source).std() < 1.15
    assert 0.95 < refined.std() / baseline.std() < 1.05


def test_image_is_independent_of_its_batch(gaussian, apply_freeinit, run_sampler):
    model = apply_freeinit(gaussian.load_prior())
    alone = run_sampler(model, {"samples": torch.zeros(1, 4, 16, 16), "batch_index": [2]})
    assert torch.allclose(run_sampler(model, (3, 4, 16, 16))[2], alone[0], atol=1e-5)
    assert run_sampler(model, (1, 4, 1, 15, 17)).isfinite().all()


@pytest.mark.parametrize("time_marker", ["widget", "animatediff", "stable video", None])
def test_frames_on_batch_axis_are_filtered_in_time(freeinit, gaussian, time_marker):
    model = gaussian.load_prior()
    if time_marker == "animatediff":
        model.set_additional_models("ADE", [gaussian.load_prior()])
    model.model.diffusion_model.use_temporal_resblocks = time_marker == "stable video"
    settings = freeinit.FreeInitSettings(
        passes=2, batch_axis="frames" if time_marker == "widget" else "auto"
    )
    flicker = 10 * (-1) ** torch.arange(8).view(8, 1, 1, 1)
    noise, calls = torch.randn(8, 4, 8, 8) + flicker, []

    def run_pass(noise, latent, *_):
        calls.append(noise)
        return latent

    freeinit.sample_in_passes(
        settings, model, run_pass, noise, 0 * noise, torch.tensor([14.0, 0]), 0
    )
    assert float(calls[1].std()) == pytest.approx(1 if time_marker else 10, rel=0.1)


def test_nested_latent_keeps_video_low_band_and_masked_audio_noise(
    comfy, freeinit, gaussian, apply_freeinit, run_sampler
):
    model, nest = gaussian.load_prior("FLOW"), comfy.nested_tensor.NestedTensor
    shapes, denoise = [(1, 4, 4, 8, 8), (1, 2, 64, 16)], model.model._apply_model

    def denoise_streams(x, *args, **kwargs):
        video, audio = comfy.utils.unpack_latents(x, shapes)
        return comfy.utils.pack_latents([denoise(part, *args) for part in (video, audio)])[0]

    model.model._apply_model = denoise_streams
    audio, mask = torch.randn(shapes[1]), nest([torch.ones(shapes[0]), torch.zeros(shapes[1])])
    latent, options = {"samples": nest([torch.zeros(shapes[0]), audio])}, {"scheduler": "simple"}
    first, last = (
        run_sampler(m, latent, **options).unbind() for m in (model, apply_freeinit(model))
    )
    assert torch.cosine_similarity(*(x[0].mean((2, 3, 4)) for x in (first, last))) > 0.95
    assert 0.9 < last[1].std() / first[1].std() < 1.1
    masked_result = run_sampler(
        apply_freeinit(model), latent | {"noise_mask": mask}, **options
    ).unbind()
    assert torch.allclose(masked_result[1], audio, atol=1e-5)

    noise, calls = comfy.sample.prepare_noise(latent["samples"], 0), []

    def run_pass(noise, latent, *_):
        calls.append(noise.unbind())
        return latent

    sigmas, settings = torch.tensor([1.0, 0]), freeinit.FreeInitSettings(passes=2)
    freeinit.sample_in_passes(settings, model, run_pass, noise, latent["samples"], sigmas, 0, mask)
    # The video noise is a new sample, except in its low band.
    original, renewed = calls[0][0].flatten(), calls[1][0].flatten()
    assert torch.cosine_similarity(original, renewed, dim=0) < 0.3
    assert float(renewed.std()) == pytest.approx(1, abs=0.1)
    assert torch.equal(calls[1][1], calls[0][1])


@pytest.mark.parametrize(
    "step_range",
    [
        {"add_noise": "enable", "end_at_step": 6, "return_with_leftover_noise": "enable"},
        {"add_noise": "disable", "start_at_step": 6, "return_with_leftover_noise": "disable"},
    ],
)
def test_partial_run_error_names_long_video_sampler(
    gaussian, apply_freeinit, run_sampler, step_range
):
    with pytest.raises(ValueError, match=r"Long Video Sampler.*low_noise_model"):
        run_sampler(
            apply_freeinit(gaussian.load_prior("FLOW")), VIDEO, "KSamplerAdvanced", **step_range
        )


def test_invalid_latents_are_named(run_node, gaussian, apply_freeinit, run_sampler, low_pass):
    model, valid = gaussian.load_prior(), {"samples": torch.randn(VIDEO)}
    non_finite = {"samples": valid["samples"].log()}
    mix, snr = {"filter": low_pass, "low": valid, "high": valid}, {"model": model}
    cases = [
        ("FrequencyMix", mix | {"low": non_finite}, "low has .* NaN"),
        ("FrequencyMix", mix | {"high": {"samples": torch.ones(1, 4, 8, 8)}}, "low .* but high"),
        ("SignalToNoise", snr | {"latent": non_finite}, "latent has .* NaN"),
        ("SignalToNoise", snr | {"latent": {"samples": torch.zeros(VIDEO)}}, "latent is empty"),
        ("SignalToNoise", snr | {"latent": {"samples": torch.ones(1, 16, 8, 8)}}, "16 channels"),
    ]
    for name, inputs, message in cases:
        with pytest.raises(ValueError, match=message):
            run_node(name, **inputs)
    with pytest.raises(ValueError, match=r"latent has .* NaN"):
        run_sampler(apply_freeinit(model), non_finite)
    with pytest.raises(ValueError, match="neither images nor video"):
        run_sampler(apply_freeinit(model), (1, 4, 100))


def test_passes_span_two_experts(demo, apply_freeinit, run_long_video):
    model = demo[0]["model"]
    options = {"seconds": 1.5, "steps": 6, "resume": False}
    baseline, alone, two_experts = (
        run_long_video(**options | models)[1]["samples"]
        for models in (
            {},
            {"model": apply_freeinit(model)},
            {"model": apply_freeinit(model), "low_noise_model": model},
        )
    )
    assert (alone - baseline).std() > 0.2
    assert (alone - two_experts).std() < 0.01


def test_every_input_id_reaches_its_setting(freeinit, gaussian, apply_freeinit, low_pass):
    inputs = {"passes": 4, "coarse_to_fine": False, "drafts": "linear", "draft_steps": 0.5}
    inputs |= {"batch_axis": "frames"}
    for switch in ("preserve_variance", "limit_contrast", "whole_signal"):
        model = apply_freeinit(gaussian.load_prior(), reentry=0.9, **inputs, **{switch: False})
        expected = freeinit.FreeInitSettings(
            low_pass, max_start_sigma=0.9, **inputs, **{switch: False}
        )
        assert freeinit.get_freeinit_settings(model.model_options) == expected
