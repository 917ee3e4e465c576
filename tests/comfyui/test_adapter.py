import importlib
import shutil
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from temporal_id.cli.diffusers_backend.adapter import apply_adapter
from temporal_id.cli.diffusers_backend.attention import apply_memory
from temporal_id.cli.diffusers_backend.models import load_demo
from temporal_id.core.adapter.adapter import Adapter, AdapterConfig
from temporal_id.core.adapter.conditioning import compute_signature
from temporal_id.core.adapter.file import load_adapter, save_adapter
from temporal_id.core.memory.cast import CharacterAnchors
from temporal_id.core.memory.kv_cache import AnchorKVCache, WindowMemory
from temporal_id.core.memory.selection import AnchorSelector, rank_anchors
from temporal_id.core.memory.settings import MemorySettings

pytest_plugins = ["temporal_id.tests.trained"]

DEMO = "demo (for the Demo Model)"


def compute_relative_difference(actual, baseline):
    return float((actual - baseline).norm() / baseline.norm())


@pytest.fixture(scope="module")
def adapter_directory(run_node, tmp_path_factory):
    adapter_directory = tmp_path_factory.mktemp("adapters")
    importlib.import_module("folder_paths").add_model_folder_path(
        "temporal_id_adapters", str(adapter_directory)
    )
    return adapter_directory


@pytest.fixture
def add_adapter(run_node, demo, subject):
    defaults = {"model": demo[0]["model"], "identity": subject.identity, "adapter_name": DEMO}
    return lambda **overrides: run_node("ApplyAdapter", **defaults | overrides)[0]


@pytest.fixture
def add_memory(run_node, demo, subject):
    return lambda model: run_node("ApplyMemory", model=model, vae=demo[1], bank=subject)[0]


@pytest.fixture
def sample_latents(run_node, demo):
    return lambda **overrides: run_node("KSampler", **demo[0] | overrides)[0]["samples"]


@pytest.fixture
def save_random_adapter(adapter_directory, encoder):
    """Save an adapter for a model, with output weights of deviation `std`, and return its name."""

    def save_adapter_file(model, std=0.0):
        signature = compute_signature(
            block.modulation for block in model.model.diffusion_model.blocks
        )
        config = AdapterConfig("small", *signature.shape, encoder.semantic_name, 384, "none", 32)
        adapter = Adapter(config, signature, None)
        for block in adapter.blocks:
            block.out.weight += std * torch.randn_like(block.out.weight)
        save_adapter(adapter, adapter_directory / "random.safetensors", steps=0)
        return "random.safetensors"

    return save_adapter_file


@pytest.mark.parametrize("use_memory", [False, True])
def test_trained_adapter_gives_the_same_latents_in_both_backends(
    run_node, demo, add_adapter, add_memory, subject, adapter_path, adapter_directory, use_memory
):
    shutil.copy(adapter_path, adapter_directory)
    model = add_adapter(adapter_name=adapter_path.name, strength=0.8)
    sigmas = torch.tensor([1, 0.9, 0.6, 0])
    noise, text = run_node("RandomNoise")[0], demo[0]["positive"]
    (latent, _) = run_node(
        "SamplerCustomAdvanced",
        noise=noise,
        guider=run_node(
            "BasicGuider", model=add_memory(model) if use_memory else model, conditioning=text
        )[0],
        sampler=run_node("KSamplerSelect", sampler_name="euler")[0],
        sigmas=sigmas,
        latent_image=demo[0]["latent_image"],
    )
    comfy_latents = model.model.process_latent_in(latent["samples"])

    def sample_in_diffusers(strength):
        other, x, settings = load_demo("cpu"), noise.generate_noise(latent), MemorySettings()
        (wan,), call = other.experts, {"encoder_hidden_states": text[0][0]}
        selected = AnchorSelector(other.vae.encode, 8).select_tokens(
            [CharacterAnchors("", rank_anchors(subject.bank))], x.shape, settings.token_share
        )
        with ExitStack() as hooks:
            hooks.enter_context(
                apply_adapter([wan], load_adapter(adapter_path), subject.identity, strength)
            )
            if use_memory:
                memory = WindowMemory(AnchorKVCache(settings, 1.0, 5), selected, x.device)
                hooks.enter_context(apply_memory(wan, memory, sigmas.tolist(), text[0][0]))
            for sigma, step in zip(sigmas, sigmas.diff(), strict=False):
                x = x + step * wan(hidden_states=x, timestep=1000 * sigma[None], **call).sample
        return x

    torch.testing.assert_close(sample_in_diffusers(0.8), comfy_latents, atol=1e-3, rtol=0)
    assert (sample_in_diffusers(0.0) - comfy_latents).abs().max() > 0.05


def test_untrained_or_disabled_adapter_changes_nothing(
    demo, add_adapter, sample_latents, save_random_adapter
):
    baseline = sample_latents()
    assert compute_relative_difference(sample_latents(model=add_adapter()), baseline) > 0.3
    assert torch.equal(
        sample_latents(model=add_adapter(adapter_name=save_random_adapter(demo[0]["model"]))),
        baseline,
    )
    assert torch.equal(sample_latents(model=add_adapter(strength=0.0)), baseline)
    assert torch.equal(sample_latents(), baseline)


def test_demo_adapter_reproduces_the_reference_character(
    add_adapter, run_long_video, compute_color_error
):
    baseline, adapted = (
        run_long_video(steps=12, **overrides)[0] for overrides in ({}, {"model": add_adapter()})
    )
    assert compute_color_error(adapted.get_components().images, 0) < 0.3
    assert compute_color_error(baseline.get_components().images, 0) > 0.5


def test_adapter_and_memory_commute(demo, add_adapter, add_memory, sample_latents):
    combined = sample_latents(model=add_adapter(model=add_memory(demo[0]["model"])), cfg=2.0)
    assert torch.equal(combined, sample_latents(model=add_memory(add_adapter()), cfg=2.0))
    for alone in (add_adapter(), add_memory(demo[0]["model"])):
        assert compute_relative_difference(combined, sample_latents(model=alone, cfg=2.0)) > 0.1


def test_adapter_and_another_block_patch_commute(demo, add_adapter, sample_latents):
    def skip_block(model):
        model = model.clone()
        model.set_model_patch_replace(lambda inputs, _: inputs, "dit", "double_block", 2)
        return model

    combined = sample_latents(model=skip_block(add_adapter()))
    assert torch.equal(
        combined, sample_latents(model=add_adapter(model=skip_block(demo[0]["model"])))
    )
    for alone in (add_adapter(), skip_block(demo[0]["model"])):
        assert compute_relative_difference(combined, sample_latents(model=alone)) > 0.3


def test_patch_that_bypasses_the_blocks_is_an_error(add_adapter, sample_latents):
    model = add_adapter()
    model.set_model_unet_function_wrapper(lambda _, call: call["input"])
    with pytest.raises(RuntimeError, match="never used"):
        sample_latents(model=model)


@pytest.mark.parametrize("family", ["wan i2v", "wan 5b", "vace"])
def test_effect_is_proportional_to_strength_in_every_wan_variant(
    load_short_graph, add_adapter, save_random_adapter, family
):
    graph = load_short_graph(family)
    name = save_random_adapter(graph.model, std=0.3)
    baseline, differences = graph.run_stock_sampler()["samples"], []
    for strength in (0.1, 0.2):
        model = add_adapter(model=graph.model, adapter_name=name, strength=strength)
        differences.append(
            compute_relative_difference(graph.run_stock_sampler(model=model)["samples"], baseline)
        )
    assert differences[0] > 2e-3
    assert differences[1] / differences[0] == pytest.approx(2, rel=0.1)


def test_incompatible_model_or_encoder_is_rejected(add_adapter, load_small_model, subject):
    with pytest.raises(ValueError, match="trained for demo, and model, a WAN21_T2V, has 2 blocks"):
        add_adapter(model=load_small_model("wan"))
    with pytest.raises(ValueError, match="a LTXV, is not a Wan"):
        add_adapter(model=load_small_model("ltx"))
    other = replace(subject.encoder, clip=SimpleNamespace(name="clip-1024"))
    with pytest.raises(ValueError, match=r"dinov2-384-.*encoded with clip-1024"):
        add_adapter(identity=replace(subject.identity, encoder=other))
    with pytest.raises(ValueError, match="already been through Apply Adapter"):
        add_adapter(model=add_adapter())


def test_adapter_names_are_limited_to_the_model_directory(
    add_adapter, adapter_directory, adapter_path
):
    for name in (adapter_path.name, "run.checkpoint"):
        shutil.copy(adapter_path, adapter_directory / name)
    names = importlib.import_module(
        "temporal_id.nodes.backend.patches.adapter"
    ).list_adapter_names()
    assert {adapter_path.name, DEMO} <= set(names)
    assert "run.checkpoint" not in names
    with pytest.raises(FileNotFoundError):
        add_adapter(
            adapter_name=f"../{adapter_path.parent.parent.name}/adapters/{adapter_path.name}"
        )
