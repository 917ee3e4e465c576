"""The memory combined with other model patches, in either order."""

import pytest
import torch

from temporal_id.demo.weights import TRANSFORMER_FILE


@pytest.fixture
def add_memory(run_node, demo, subject):
    return lambda model: run_node("ApplyMemory", model=model, vae=demo[1], bank=subject)[0]


@pytest.fixture
def sample_latents(run_node, demo):
    return lambda model: run_node("KSampler", **demo[0] | {"model": model, "steps": 8})[0][
        "samples"
    ]


@pytest.fixture
def patches(run_node):
    def add_lora(model):
        model, generator = model.clone(), torch.Generator().manual_seed(0)
        weight_delta = 0.02 * torch.randn(256, 256, generator=generator)
        model.add_patches(
            {"diffusion_model.blocks.4.self_attn.v.weight": ("diff", (weight_delta,))}
        )
        return model

    def add_override(model):
        def damp_self_attention(backend, query, key, *args, **kwargs):
            is_late = kwargs["transformer_options"]["block_index"] == 4 and key.shape == query.shape
            return backend(query, key, *args, **kwargs) * (0.5 if is_late else 1)

        model = model.clone()
        model.model_options["transformer_options"]["optimized_attention_override"] = (
            damp_self_attention
        )
        return model

    def add_easycache(model):
        return run_node("EasyCache", model=model, reuse_threshold=0.9)[0]

    return {"lora": add_lora, "override": add_override, "easycache": add_easycache}


@pytest.mark.parametrize("name", ["lora", "override", "easycache"])
def test_memory_and_another_patch_commute_and_both_apply(
    demo, add_memory, sample_latents, patches, name
):
    model, patch = demo[0]["model"], patches[name]
    combined = sample_latents(patch(add_memory(model)))
    assert torch.equal(combined, sample_latents(add_memory(patch(model))))
    assert (combined - sample_latents(patch(model))).abs().max() > 0.1
    assert (combined - sample_latents(add_memory(model))).abs().max() > 0.01


def test_fp8_weights_read_the_memory(comfy, demo, add_memory, sample_latents, compute_color_error):
    fp8_model = comfy.sd.load_diffusion_model(
        str(TRANSFORMER_FILE),
        {"dtype": torch.float8_e4m3fn},
    )
    assert fp8_model.model_dtype() == torch.float8_e4m3fn
    errors = [
        compute_color_error(demo[1].decode(sample_latents(m))[0], 0)
        for m in (add_memory(fp8_model), fp8_model)
    ]
    assert errors[0] < 0.3 < errors[1]


def test_compiled_model_never_reuses_a_graph_without_the_memory(
    run_node, demo, add_memory, sample_latents
):
    def compile_model(model):
        return run_node("TorchCompileModel", model=model, backend="eager")[0]

    model = demo[0]["model"]
    expected = sample_latents(add_memory(model))
    try:
        torch.testing.assert_close(
            sample_latents(compile_model(model)),
            baseline := sample_latents(model),
            atol=1e-3,
            rtol=0,
        )
        for combined in (compile_model(add_memory(model)), add_memory(compile_model(model))):
            torch.testing.assert_close(sample_latents(combined), expected, atol=1e-3, rtol=0)
        torch.testing.assert_close(
            sample_latents(compile_model(model)), baseline, atol=1e-3, rtol=0
        )
    finally:
        torch.compiler.reset()


def test_sampler_and_cache_state_is_reset_between_windows(run_node, demo, run_long_video, patches):
    """After a cut, a window is the stock sampler's clip for its seed."""
    inputs = {
        "model": patches["easycache"](demo[0]["model"]),
        "sampler_name": "dpmpp_2m",
        "steps": 8,
    }
    shots = "0 plays on the beach\n1.3125 cut to plays on the beach [seed 8]"
    prompts = run_node(
        "PromptSchedule", clip=[run_node("DemoModel")[1]], character=[""], shots=[shots]
    )[0]
    actual = run_long_video(**inputs, prompts=prompts, seconds=42 / 16)[1]["samples"]
    stock = run_node("KSampler", **demo[0] | inputs | {"seed": 8})[0]["samples"]
    assert torch.equal(actual[:, :, 6:], stock)


def test_patch_that_replaces_self_attention_is_an_error(demo, add_memory, sample_latents):
    model = demo[0]["model"].clone()
    layer = model.get_model_object(name := "diffusion_model.blocks.4.self_attn")
    model.add_object_patch(
        f"{name}.forward", lambda x, freqs, **_: type(layer).forward(layer, x, freqs)
    )
    with pytest.raises(RuntimeError, match="not being read"):
        sample_latents(add_memory(model))
