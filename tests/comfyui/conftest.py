"""Runs the pack's nodes and ComfyUI's in the test process."""

import copy
import functools
import importlib
import uuid
from dataclasses import replace
from typing import Any, NamedTuple

import pytest
import torch

from temporal_id.core.memory import kv_cache
from temporal_id.core.memory.bank import MAX_THRESHOLD
from temporal_id.demo.world.references import render_reference_image
from temporal_id.tests import harness

import small_models
from short_graphs import ShortGraph


@pytest.fixture(scope="session")
def run_node(comfy):
    return harness.run_node


@pytest.fixture(autouse=True)
def _drop_dead_models(comfy):
    """ComfyUI runs a full garbage collection at every load while it lists a deleted patcher."""
    loaded = comfy.model_management.current_loaded_models
    loaded[:] = [entry for entry in loaded if not entry.is_dead()]


@pytest.fixture(scope="session")
def demo(run_node):
    """The demo model's KSampler inputs, which the Long Video Sampler shares, and its VAE."""
    model, clip, vae, *_ = run_node("DemoModel")
    inputs = {
        "model": model,
        "positive": run_node("CLIPTextEncode", clip=clip, text="plays on the beach")[0],
        "negative": run_node("CLIPTextEncode", clip=clip, text="")[0],
        "latent_image": run_node("EmptyHunyuanLatentVideo", width=128, height=80, length=21)[0],
        "seed": 3,
        "steps": 4,
        "cfg": 1.0,
        "sampler_name": "euler",
        "scheduler": "simple",
    }
    return inputs, vae


@pytest.fixture
def run_long_video(run_node, demo):
    inputs, vae = demo
    return lambda **changes: run_node(
        "Sampler", **inputs | {"vae": vae, "seconds": 2.0, "resume": False} | changes
    )


@pytest.fixture(scope="session")
def build_prompts(run_node):
    """A Prompt Schedule for the demo model, from its lines."""
    clip = run_node("DemoModel")[1]
    return lambda *lines, **inputs: run_node(
        "PromptSchedule", clip=[clip], character=[""], shots=list(lines), **inputs
    )[0]


@pytest.fixture(scope="session")
def build_cast(run_node, subject, build_subject):
    """Anna, Ben and Cleo are the demo's characters 0, 1 and 2. Any others repeat them."""
    subjects = [subject, *(build_subject(render_reference_image(seed)) for seed in (1, 2))]

    def build(count=3, *, is_frozen=True, **inputs):
        cast = None
        for index in range(count):
            own = subjects[index % 3]
            if is_frozen:
                own = own._replace(bank=replace(own.bank, threshold=MAX_THRESHOLD))
            name = ("Anna", "Ben", "Cleo")[index] if index < 3 else f"extra{index}"
            (cast,) = run_node("Character", bank=own, name=name, cast=cast, **inputs)
        return cast

    return build


@pytest.fixture
def window_requests(run_node, monkeypatch):
    """The request of each window that is denoised, and so not loaded from the window cache."""
    module = importlib.import_module("temporal_id.nodes.backend.sampling.comfy_backend")
    requests, denoise = [], module.ComfyBackend.denoise

    def record_request(backend, request):
        requests.append(request)
        return denoise(backend, request)

    monkeypatch.setattr(module.ComfyBackend, "denoise", record_request)
    return requests


@pytest.fixture
def cache_inputs(comfy, tmp_path, monkeypatch):
    """Sampler inputs that enable the window cache, under `tmp_path`. It needs a graph."""
    monkeypatch.setattr("folder_paths.user_directory", str(tmp_path))
    sampler = {"class_type": "TemporalIDSampler", "inputs": {}}
    return {"resume": True, "api_graph": {harness.NODE_ID: sampler}}


@pytest.fixture(scope="session")
def load_small_model(comfy, run_node, tmp_path_factory):
    """A model, VAE or upscaler from `small_models`, through ComfyUI's own loader."""
    directory, folder_paths = (
        tmp_path_factory.mktemp("models"),
        importlib.import_module("folder_paths"),
    )
    for name in ("checkpoints", "diffusion_models", "vae", "latent_upscale_models"):
        folder_paths.add_model_folder_path(name, str(directory))

    @functools.cache
    def load(kind, **config):
        if kind in small_models.FIXED_SIZE_VAES:
            return small_models.load_vae(kind)
        name = small_models.write_model_file(
            kind, directory / f"{uuid.uuid4()}.safetensors", **config
        ).name
        if kind == "ltx audio vae":
            return run_node("LTXVAudioVAELoader", ckpt_name=name)[0]
        if kind.endswith("upscaler"):
            return run_node("LatentUpscaleModelLoader", model_name=name)[0]
        if kind.endswith("vae"):
            return run_node("VAELoader", vae_name=name)[0]
        return run_node("UNETLoader", unet_name=name, weight_dtype="default")[0]

    return load


@pytest.fixture(scope="session")
def load_short_graph(comfy, run_node, load_small_model):
    """A user's graph for one short clip, by family."""
    return functools.cache(
        lambda name, **options: ShortGraph(name, run_node, load_small_model, **options)
    )


@pytest.fixture
def load_small_wan(load_small_model):
    return lambda **config: load_small_model("wan", **config).clone()


@pytest.fixture(scope="session")
def wan_vae(load_small_model):
    return load_small_model("wan vae")


class Read(NamedTuple):
    """The arguments of one call of `compute_memory_attention`."""

    groups: Any
    layout: Any
    rotation: Any
    top_k: int
    inputs: Any

    @property
    def start(self):
        return self.layout.start % self.inputs.key.shape[2]


@pytest.fixture
def reads(monkeypatch):
    """Each block's read of the memory during the test, in order."""
    calls, compute = [], kv_cache.compute_memory_attention

    def record_read(*arguments):
        calls.append(Read(*arguments))
        return compute(*arguments)

    monkeypatch.setattr(kv_cache, "compute_memory_attention", record_read)
    return calls


@pytest.fixture(scope="module")
def gaussian(comfy):
    return importlib.import_module("temporal_id.benchmarks.freeinit.gaussian")


@pytest.fixture(scope="module")
def low_pass(run_node):
    return run_node("FrequencyFilter")[0]


@pytest.fixture
def sample_windows(load_short_graph):
    """Run a family's graph on other conditioning, and return each window's first model call."""

    def sample(name, positive, frame_count, model=None, **changes):
        graph, calls = copy.copy(load_short_graph(name)), []
        graph.positive, graph.model = positive, model or graph.model
        sigmas = torch.tensor([1.0, 0.0])
        graph.run_long_sampler(
            frame_count, model=graph.build_recording_model(calls), **{"sigmas": sigmas} | changes
        )
        return calls

    return sample
