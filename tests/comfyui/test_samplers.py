import gc
import random
import types

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from temporal_id.benchmarks.demo_model.classifier import load_classifier
from temporal_id.demo.world.character import sample_character
from temporal_id.demo.world.references import render_portrait, render_reference_image


def get_latents(outputs):
    return outputs[1]["samples"]


def test_strength_zero_is_bit_identical_to_no_memory(run_long_video, subject):
    baseline = get_latents(run_long_video())
    assert torch.equal(get_latents(run_long_video(bank=subject, strength=0.0)), baseline)
    assert (get_latents(run_long_video(bank=subject)) - baseline).abs().max() > 0.5


def test_seed_determines_the_video(run_long_video, subject):
    first, second, other = (
        run_long_video(bank=subject, seed=seed, sampler_name="euler_ancestral")
        for seed in (5, 5, 6)
    )
    assert torch.equal(first[0].get_components().images, second[0].get_components().images)
    assert torch.equal(get_latents(first), get_latents(second))
    assert (get_latents(first) - get_latents(other)).abs().max() > 0.5


@pytest.mark.parametrize("sampler_name", ["euler", "uni_pc", "dpmpp_2m_sde"])
def test_first_window_equals_the_stock_sampler(run_node, demo, run_long_video, sampler_name):
    changes = {"sampler_name": sampler_name, "cfg": 2.0}
    stock = run_node("KSampler", **demo[0] | changes)[0]["samples"]
    assert torch.equal(get_latents(run_long_video(**changes))[:, :, :6], stock)


def test_every_stock_sampler_and_scheduler_runs(comfy, run_node, run_long_video, frozen_subject):
    (latent,) = run_node("EmptyHunyuanLatentVideo", width=48, height=32, length=13)
    inputs = {"bank": frozen_subject, "latent_image": latent, "seconds": 1.0}
    choices = [{"sampler_name": name} for name in comfy.samplers.KSampler.SAMPLERS]
    choices += [{"scheduler": name} for name in comfy.samplers.KSampler.SCHEDULERS]
    for choice in choices:
        latents = get_latents(run_long_video(**inputs, **choice))
        assert latents.shape[2] == 5, choice


@pytest.mark.parametrize(
    ("seconds", "fps", "frame_count"), [(0.01, 0, 1), (1, 0, 16), (2.3, 24, 55)]
)
def test_video_has_the_requested_duration(run_long_video, seconds, fps, frame_count):
    video = run_long_video(seconds=seconds, fps=fps)[0].get_components()
    assert video.images.shape == (frame_count, 80, 128, 3)
    assert video.frame_rate == (fps or 16)


@pytest.mark.parametrize("seed", [2, 5])
def test_video_shows_the_banks_character(run_long_video, build_subject, compute_color_error, seed):
    subject = build_subject(render_reference_image(seed))
    video, *_ = run_long_video(bank=subject, seconds=5.0, steps=20)
    frames = video.get_components().images
    assert compute_color_error(frames, seed) < 0.2
    assert compute_color_error(frames, 7 - seed) > 0.5
    assert len(subject.bank.anchors) == 1


def test_custom_sampler_equals_the_basic_sampler(run_node, demo, run_long_video, subject):
    inputs, vae = demo
    guider = run_node("BasicGuider", model=inputs["model"], conditioning=inputs["positive"])[0]
    custom_inputs = {
        "noise": run_node("RandomNoise", noise_seed=inputs["seed"])[0],
        "guider": guider,
        "sampler": run_node("KSamplerSelect", sampler_name="euler")[0],
        "sigmas": run_node("BasicScheduler", model=inputs["model"], scheduler="simple", steps=4)[0],
        "latent_image": inputs["latent_image"],
    }
    stock = run_node("SamplerCustomAdvanced", **custom_inputs)[0]["samples"]
    actual = run_node("SamplerCustom", **custom_inputs, vae=vae, seconds=2.0, bank=subject)
    assert torch.equal(get_latents(actual), get_latents(run_long_video(bank=subject)))
    assert torch.equal(run_node("SamplerCustomAdvanced", **custom_inputs)[0]["samples"], stock)


def test_two_experts_with_the_same_weights_equal_one(demo, run_long_video, frozen_subject):
    # The bank is frozen, as rounding could change whether a borderline anchor is written.
    expected = get_latents(run_long_video(bank=frozen_subject))
    actual = get_latents(
        run_long_video(bank=frozen_subject, low_noise_model=demo[0]["model"].clone())
    )
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=0)


def test_image_to_video_conditions_each_window_on_its_overlap(
    run_node, demo, load_small_wan, wan_vae, subject, window_requests
):
    model, concat_latents = load_small_wan(model_type="i2v", in_dim=36), []

    def record_call(apply_model, call):
        concat_latents.append(call["c"]["c_concat"][0])
        return apply_model(call["input"], call["timestep"], **call["c"])

    model.set_model_unet_function_wrapper(record_call)
    positive, negative, latent = run_node(
        "WanImageToVideo",
        **{name: demo[0][name] for name in ("positive", "negative")},
        vae=wan_vae,
        width=48,
        height=32,
        length=13,
        start_image=render_reference_image(0)[None],
        clip_vision_output=types.SimpleNamespace(
            penultimate_hidden_states=torch.randn(1, 257, 1280)
        ),
    )
    changes = {"model": model, "positive": positive, "negative": negative, "latent_image": latent}
    inputs = demo[0] | changes | {"steps": 2, "vae": wan_vae, "seconds": 1.5}
    video, result, *_ = run_node("Sampler", **inputs, bank=subject)

    assert video.get_components().images.shape == (24, 32, 48, 3)
    assert all(torch.equal(x[:4], concat_latents[0][:4]) for x in concat_latents), (
        "the mask must not change"
    )
    assert len(window_requests) == 3
    for concat, request in zip(concat_latents[2::2], window_requests[1:], strict=True):
        expected = model.model.process_latent_in(wan_vae.encode(request.overlap_frames[:1]))
        torch.testing.assert_close(concat[4:, :1], expected[0], atol=1e-4, rtol=0)
        assert (concat[4:, 0] - concat_latents[0][4:, 0]).abs().max() > 1e-3

    baseline = get_latents(run_node("Sampler", **inputs))
    stock = run_node("KSampler", **demo[0] | changes | {"steps": 2})[0]["samples"]
    assert torch.equal(baseline[:, :, :4], stock)
    assert (result["samples"][:, :, :4] - stock).abs().max() > 1e-3


def test_one_progress_bar_with_previews_covers_the_video(comfy, run_long_video, monkeypatch):
    updates, arguments = [], comfy.cli_args
    monkeypatch.setattr(arguments.args, "preview_method", arguments.LatentPreviewMethod.Auto)
    monkeypatch.setattr(comfy.utils, "PROGRESS_BAR_HOOK", lambda *a, **_: updates.append(a))
    run_long_video(seconds=3.0)
    steps = [update[:2] for update in updates if update[2][1].size == (16, 10)]
    assert steps == [(step, 12) for step in range(1, 13)]
    # Contact sheets arrive from the background thread, at any later step.
    sizes = [update[2][1].size for update in updates if update[2][1].size != (16, 10)]
    assert sizes == [(384, 160)] * 3


def test_interrupt_stops_immediately_and_leaves_no_state(
    comfy, run_long_video, subject, monkeypatch
):
    expected, steps = get_latents(run_long_video(bank=subject)), []

    def cancel_at_step_six(step, *_, **__):
        steps.append(step)
        comfy.model_management.interrupt_current_processing(step == 6)

    with monkeypatch.context() as patch:
        patch.setattr(comfy.utils, "PROGRESS_BAR_HOOK", cancel_at_step_six)
        patch.setattr(comfy.utils, "PROGRESS_THROTTLE_MIN_INTERVAL", 0)
        with pytest.raises(comfy.model_management.InterruptProcessingException):
            run_long_video(bank=subject, seconds=10.0)
    assert steps[-1] == 6
    assert torch.equal(get_latents(run_long_video(bank=subject)), expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"negative": None, "cfg": 4.0}, "cfg is 4, which needs a negative"),
        ({"latent_image": {"samples": torch.zeros(2, 16, 6, 10, 16)}}, "batch_size of 2"),
        (
            {"latent_image": {"samples": torch.ones(1, 4, 10, 16)}},
            "not a video latent.*Demo Model",
        ),
        ({"latent_image": {"samples": torch.zeros(1, 16, 1, 10, 16)}}, "window of 1 frames"),
        ({"overlap": 13}, "overlap of 13"),
    ],
)
def test_error_names_the_invalid_input(run_long_video, changes, message):
    with pytest.raises(ValueError, match=message):
        run_long_video(**changes)


@pytest.mark.parametrize(
    ("config", "name"),
    [({"in_dim": 48, "model_type": "i2v"}, "WAN21_FunControl2V"), ({"in_dim": 32}, "WAN21")],
)
def test_error_names_the_unsupported_model(run_long_video, load_small_wan, config, name):
    with pytest.raises(ValueError, match=f"model is a {name}.*does not support"):
        run_long_video(model=load_small_wan(**config))


def test_decoded_frames_are_freed_before_the_next_decode(
    demo, run_long_video, subject, monkeypatch
):
    """RAM use must not grow with the video's length."""
    decode, decoded, live_counts = demo[1].decode, [], []

    def record_decode(latents):
        live_counts.append(sum(not frames.expired() for frames in decoded))
        frames = decode(latents)
        decoded.append(StorageWeakRef(frames.untyped_storage()))
        return frames

    monkeypatch.setattr(demo[1], "decode", record_decode)
    run_long_video(bank=subject, seconds=4.0)
    assert live_counts == [0] * 4


def test_kv_is_freed_after_a_run(run_long_video, subject, reads):
    outputs = run_long_video(bank=subject)
    key_references = [StorageWeakRef(read.groups[0].keys.untyped_storage()) for read in reads]
    reads.clear()
    gc.collect()
    assert key_references
    assert all(keys.expired() for keys in key_references), outputs


def test_anchors_transfer_neither_their_position_nor_their_background(
    run_long_video, build_subject
):
    character = sample_character(random.Random(0), held_out=True)
    poses = {"night": (0.8, 34), "meadow": (-0.8, 94)}
    images = [
        render_portrait(character, s, *pose).frames[0].permute(1, 2, 0) for s, pose in poses.items()
    ]
    baseline, with_memory = (
        run_long_video(steps=12, seconds=6.0, **changes)[0].get_components().images
        for changes in ({}, {"bank": build_subject(*images)})
    )
    prediction = load_classifier().classify_frames(with_memory)
    x_positions = prediction.poses[prediction.present, 0]
    assert ((x_positions[:, None] - torch.tensor([34, 94])).abs().amin(1) < 5).float().mean() < 0.5
    assert x_positions.diff().abs().mean() > 0.3
    assert (with_memory.median(0).values - baseline.median(0).values).abs().median() < 0.02
