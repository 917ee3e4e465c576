"""The graphs of ComfyUI's most used video templates, with the pack's sampler, on small models.

Each keeps its template's patches, guiders, samplers, sigmas and stages, and runs three windows.
"""

from collections import Counter

import pytest
import torch

from temporal_id.core.memory import kv_cache

from short_graphs import END_IMAGE, START_IMAGE, StubH3Clip, build_text_conditioning

LTX_SIGMAS = "1.0, 0.99375, 0.9875, 0.98125, 0.975, 0.909375, 0.725, 0.421875, 0.0"
LTX_UPSCALE_SIGMAS = "0.85, 0.7250, 0.4219, 0.0"


@pytest.fixture
def run_template(run_node, frozen_subject, window_requests, monkeypatch):
    """Run a sampler, check its file, and return the outputs and each window's reads by size."""

    reads, compute = Counter(), kv_cache.compute_memory_attention

    def record_read(groups, layout, *arguments):
        reads[window_requests[-1].window.index, layout.frame_tokens] += 1
        return compute(groups, layout, *arguments)

    monkeypatch.setattr(kv_cache, "compute_memory_attention", record_read)

    def run(sampler_id, frame_count, fps, size, **inputs):
        outputs = run_node(sampler_id, bank=frozen_subject, seconds=frame_count / fps, **inputs)
        components = outputs[0].get_components()
        assert [request.window.index for request in window_requests] == [0, 1, 2]
        assert components.images.shape == (frame_count, *size, 3)
        assert components.frame_rate == fps
        if "audio_vae" in inputs:
            waveform, rate = components.audio["waveform"], components.audio["sample_rate"]
            assert waveform.shape[-1] / rate == pytest.approx(frame_count / fps, abs=1 / fps)
            assert all(part.std() > 0 for part in outputs[3]["waveform"].chunk(3, dim=-1))
        return outputs, reads

    return run


@pytest.fixture
def apply_lora(comfy):
    """Patch the first attention projection of a model through ComfyUI's LoRA loader."""

    def load_lora(model, strength=1.0):
        weights = model.model.state_dict()
        name = next(
            k for k in weights if k.endswith(("q.weight", "qkv_proj.weight")) and "norm" not in k
        )
        outputs, inputs = weights[name].shape
        factors = {"up": torch.randn(outputs, 2), "down": torch.randn(2, inputs)}
        layer = name.removesuffix(".weight")
        lora = {f"{layer}.lora_{direction}.weight": 0.05 * x for direction, x in factors.items()}
        patched, _ = comfy.sd.load_lora_for_models(model, None, lora, strength, 0)
        assert list(patched.patches) == [name]
        return patched

    return load_lora


def build_expected_reads(*stages):
    """Each stage is its tokens per frame, and its reads in one window."""
    return {(window, tokens): count for window in range(3) for tokens, count in stages}


@pytest.mark.parametrize(("steps", "cfg", "read_count"), [(20, 3.5, 16), (4, 1.0, 4)])
def test_video_wan2_2_14b_i2v(
    run_node, load_small_model, apply_lora, run_template, steps, cfg, read_count
):
    experts = [load_small_model("wan 2.2 i2v"), load_small_model("wan 2.2 i2v", ffn_dim=48)]
    if steps == 4:
        experts = map(apply_lora, experts)
    high, low = (run_node("ModelSamplingSD3", model=model, shift=5.0)[0] for model in experts)
    vae = load_small_model("wan vae")
    positive, negative, latent = run_node(
        "WanImageToVideo",
        **{
            "positive": build_text_conditioning(0),
            "negative": build_text_conditioning(1),
            "vae": vae,
            "start_image": START_IMAGE,
        },
        **{"width": 64, "height": 32, "length": 13},
    )
    _, reads = run_template(
        "Sampler",
        *(29, 16, (32, 64)),
        **{"model": high, "low_noise_model": low, "switch_step": steps // 2, "vae": vae},
        **{"positive": positive, "negative": negative, "latent_image": latent},
        **{"steps": steps, "cfg": cfg, "sampler_name": "euler", "scheduler": "simple"},
    )
    assert reads == build_expected_reads((8, read_count))


@pytest.mark.parametrize("version", ["2.3", "2.5"])
def test_video_ltx2_i2v(run_node, load_small_model, apply_lora, run_template, version):
    model, audio_vae = load_small_model(f"ltx-{version}"), load_small_model("ltx audio vae")
    prompt = [[torch.randn(1, 6, 96), {"unprocessed_ltxav_embeds": True}]]
    if version == "2.3":
        model, vae, fps, sampler_name = (
            apply_lora(model, 0.5),
            load_small_model("ltx vae"),
            25,
            "euler",
        )
        (negative,) = run_node("ConditioningZeroOut", conditioning=prompt)
        guider_id, scales = "CFGGuider", {"cfg": 1.0}
    else:
        vae, fps, sampler_name = load_small_model("ltx diffusion vae"), 24, "euler_ancestral"
        negative = [[torch.randn(1, 6, 96), prompt[0][1]]]
        guider_id, scales = "LTXVDualCFGGuider", {"video_cfg": 1.0, "audio_cfg": 1.0}
    positive, negative = run_node(
        "LTXVConditioning", positive=prompt, negative=negative, frame_rate=float(fps)
    )
    (image,) = run_node("LTXVPreprocess", image=START_IMAGE, img_compression=18)
    (video,) = run_node("EmptyLTXVLatentVideo", width=96, height=64, length=25)
    (video,) = run_node("LTXVImgToVideoInplace", vae=vae, image=image, latent=video, strength=0.7)
    (audio,) = run_node(
        "LTXVEmptyLatentAudio", audio_vae=audio_vae, frames_number=25, frame_rate=fps
    )

    def build_stage(seed, sigmas):
        return {
            "noise": run_node("RandomNoise", noise_seed=seed)[0],
            "guider": run_node(
                guider_id, model=model, positive=positive, negative=negative, **scales
            )[0],
            "sampler": run_node("KSamplerSelect", sampler_name=sampler_name)[0],
            "sigmas": run_node("ManualSigmas", sigmas=sigmas)[0],
        }

    upscaling = {"upscale_model": load_small_model("ltx upscaler"), "start_image": image}
    _, reads = run_template(
        "SamplerCustom",
        *(57, fps, (128, 192)),
        **build_stage(1, LTX_SIGMAS),
        **{"vae": vae, "audio_vae": audio_vae},
        latent_image=run_node("LTXVConcatAVLatent", video_latent=video, audio_latent=audio)[0],
        next_stage=run_node("Stage", **build_stage(42, LTX_UPSCALE_SIGMAS), **upscaling)[0],
    )
    assert reads == build_expected_reads((6, 4), (24, 3))


@pytest.fixture
def h3(run_node, load_small_model, apply_lora):
    """The parts that H3's templates share."""

    class Graph:
        vae, audio_vae = load_small_model("h3 vae"), load_small_model("h3 audio vae")

        def build_conditioning(self, task, width=64, height=64, length=39):
            inputs = {"clip": StubH3Clip(), "vae": self.vae, "prompt": "walks"}
            inputs |= {"width": width, "height": height, "length": length}
            if task == "r2v":
                images = {"ref_image_0": START_IMAGE, "ref_image_1": END_IMAGE}
                inputs |= {"audio_vae": self.audio_vae, "ref_images": images}
                return run_node("MiniMaxH3ReferenceToVideo", **inputs)
            first_frame = START_IMAGE if task == "i2v" else None
            return run_node("MiniMaxH3ImageToVideo", **inputs, first_frame=first_frame)

        def build_sampling(self, positive, *, turbo_steps=0, context_windows=False):
            model = load_small_model("h3 pruned")
            model = apply_lora(model) if turbo_steps else model
            if context_windows:
                lengths = {"context_length": 22, "context_overlap": 5}
                (model,) = run_node("MiniMaxH3ContextWindows", model=model, **lengths)
            schedule = {"scheduler": "simple", "steps": turbo_steps or 20}
            return {
                "noise": run_node("RandomNoise", noise_seed=1)[0],
                "guider": run_node("BasicGuider", model=model, conditioning=positive)[0],
                "sampler": run_node("KSamplerSelect", sampler_name="res_multistep")[0],
                "sigmas": run_node("BasicScheduler", model=model, **schedule)[0],
            }

    return Graph()


@pytest.mark.parametrize("task", ["i2v", "r2v", "t2v"])
def test_video_minimax_h3_at_its_defaults(h3, run_template, task):
    positive, latent = h3.build_conditioning(task, length=22)
    inputs = {"latent_image": latent, "vae": h3.vae, "audio_vae": h3.audio_vae}
    _, reads = run_template(
        "SamplerCustom", 56, 24, (64, 64), **h3.build_sampling(positive), **inputs
    )
    assert reads == build_expected_reads((4, 14))


@pytest.mark.parametrize(
    ("task", "steps", "counts"), [("i2v", 8, (6, 4)), ("r2v", 4, (3, 2)), ("t2v", 8, (6, 4))]
)
def test_video_minimax_h3_with_turbo_context_windows_and_upscale(
    run_node, load_small_model, h3, run_template, task, steps, counts
):
    positive, latent = h3.build_conditioning(task)
    first = h3.build_sampling(positive, turbo_steps=steps, context_windows=True)
    second = first | {"sigmas": run_node("SplitSigmas", sigmas=first["sigmas"], step=steps // 2)[1]}
    if task != "r2v":
        upscaled_positive, _ = h3.build_conditioning(task, width=96, height=96)
        model = first["guider"].model_patcher
        second["guider"] = run_node("BasicGuider", model=model, conditioning=upscaled_positive)[0]
    (stage,) = run_node(
        "Stage", **second, upscale_model=load_small_model("h3 upscaler"), width=96, height=96
    )
    inputs = {"latent_image": latent, "vae": h3.vae, "audio_vae": h3.audio_vae}
    _, reads = run_template("SamplerCustom", 75, 24, (96, 96), **first, **inputs, next_stage=stage)
    # Each step reads once in each of two context windows.
    assert reads == build_expected_reads((4, 2 * counts[0]), (9, 2 * counts[1]))


def test_video_minimax_h3_multiframe_reference(run_node, h3, run_template):
    positive, latent = h3.build_conditioning("r2v", length=22)
    for frame_index in (6, 13, 20):
        guide = {
            "image": END_IMAGE,
            "frame_idx": frame_index,
            "vae": h3.vae,
            "audio_vae": h3.audio_vae,
        }
        (positive,) = run_node("MiniMaxH3AddGuide", positive=positive, latent=latent, **guide)
    inputs = {"latent_image": latent, "vae": h3.vae, "audio_vae": h3.audio_vae}
    _, reads = run_template(
        "SamplerCustom", 56, 24, (64, 64), **h3.build_sampling(positive), **inputs
    )
    assert reads == build_expected_reads((4, 14))
