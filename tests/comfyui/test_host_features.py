"""The memory and the adapter under ComfyUI's caches, context windows and device management."""

import copy
import threading
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from temporal_id.core.memory.settings import MemorySettings

from short_graphs import START_IMAGE, StubH3Clip


@pytest.mark.parametrize("first_frame", [None, START_IMAGE])
def test_h3_context_windows_read_at_the_models_own_positions(
    run_node, load_short_graph, subject, reads, first_frame
):
    graph, layouts = copy.copy(load_short_graph("h3")), []
    inputs = {"clip": StubH3Clip(), "vae": graph.vae, "prompt": "walks", "first_frame": first_frame}
    graph.positive, graph.latent = run_node(
        "MiniMaxH3ImageToVideo", **inputs, width=64, height=32, length=56
    )
    (model,) = run_node(
        "MiniMaxH3ContextWindows", model=graph.model, context_length=22, context_overlap=5
    )
    settings = MemorySettings(highest_sigma=1.0)
    (model,) = run_node("ApplyMemory", model=model, vae=graph.vae, bank=subject, settings=settings)

    def record_layout(block_inputs, extras):
        layouts.append(block_inputs["layout"])
        return extras["original_block"](block_inputs)

    model.set_model_patch_replace(record_layout, "dit", "double_block", 1)
    graph.run_stock_sampler(model=model, steps=1)
    assert len(reads) == 3
    for call, layout in zip(reads, layouts, strict=True):
        start, _, _ = layout.segments[-1]
        assert call.start == start
        assert call.layout.times == layout.position_ids[start::2, 0].tolist()


def test_ltx_context_windows_read_in_every_video_frame_and_no_guide(
    run_node, load_short_graph, subject, reads
):
    graph = copy.copy(load_short_graph("ltx-2"))
    (latent,) = run_node("EmptyLTXVLatentVideo", width=96, height=64, length=57)
    inputs = {"positive": graph.positive, "negative": graph.positive, "vae": graph.vae}
    graph.positive, _, video = run_node("LTXVAddGuide", **inputs, latent=latent, image=START_IMAGE)
    (audio,) = run_node(
        "LTXVEmptyLatentAudio", audio_vae=graph.audio_vae, frames_number=57, frame_rate=24
    )
    (graph.latent,) = run_node("LTXVConcatAVLatent", video_latent=video, audio_latent=audio)
    (model,) = run_node(
        "LTXVContextWindows",
        model=graph.model,
        context_length=33,
        context_overlap=8,
        context_schedule="standard_static",
    )
    settings = MemorySettings(highest_sigma=1.0)
    (model,) = run_node("ApplyMemory", model=model, vae=graph.vae, bank=subject, settings=settings)
    graph.run_stock_sampler(model=model, steps=1)
    guide_counts = [call.inputs.key.shape[2] // 6 - len(call.layout.times) for call in reads]
    assert guide_counts == [1, 0]


def test_forecast_cache_may_skip_every_read_step_of_one_expert(
    run_node, demo, run_long_video, subject, reads, monkeypatch
):
    (cached,) = run_node("ForecastCache", model=demo[0]["model"])
    cache_class = type(cached.model_options["transformer_options"]["forecast_cache"])
    # At 12 steps the first two do not read. This expert forecasts the next two, which do.
    monkeypatch.setattr(cache_class, "is_full_step", lambda self, step, *_: step < 1.5)
    inputs = {"steps": 12, "switch_step": 4, "bank": subject, "seconds": 1.0}
    run_long_video(model=cached, low_noise_model=demo[0]["model"], **inputs)
    assert len(reads) == 2 * 8


def test_forecast_cache_keeps_the_character(
    run_node, demo, run_long_video, subject, reads, compute_color_error
):
    (cached,) = run_node("ForecastCache", model=demo[0]["model"], reuse_threshold=1.0)
    video, *_ = run_long_video(model=cached, steps=20, bank=subject, seconds=1.3)
    assert 0 < len(reads) < 2 * 16
    assert compute_color_error(video.get_components().images, 0) < 0.2


@pytest.mark.parametrize("name", ["h3", "ltx-2"])
def test_attention_in_head_groups_gives_the_same_latents(
    load_short_graph, subject, monkeypatch, name
):
    graph = load_short_graph(name)
    expected = graph.run_long_sampler(graph.window_length, bank=subject)[1]["samples"].unbind()[0]
    module = import_module(
        "comfy.ldm.minimax.model" if name == "h3" else "comfy.ldm.modules.attention"
    )
    attend = module.optimized_attention

    def attend_by_head(query, key, value, heads, **options):
        axis = 1 if options.get("skip_reshape") else 2
        tensors = (x if torch.is_tensor(x) else x.take() for x in (query, key, value))
        groups = zip(*(x.chunk(heads, axis) for x in tensors), strict=True)
        return torch.cat([attend(*group, 1, **options) for group in groups], dim=-1)

    monkeypatch.setattr(module, "optimized_attention", attend_by_head)
    grouped = graph.run_long_sampler(graph.window_length, bank=subject)[1]["samples"].unbind()[0]
    torch.testing.assert_close(grouped, expected, atol=1e-4, rtol=0)
    baseline = graph.run_long_sampler(graph.window_length)[1]["samples"].unbind()[0]
    assert (baseline - expected).abs().max() > 1e-3


def test_block_that_bypasses_the_memory_fails_at_that_step(load_short_graph, subject):
    graph, sigmas = load_short_graph("h3"), []

    def replace_attention(inputs, extras):
        sigmas.append(float(inputs["transformer_options"]["sigmas"]))
        if sigmas[-1] < 0.7:
            inputs = inputs | {"attention": lambda hidden, **_: hidden}
        return extras["original_block"](inputs)

    model = graph.model.clone()
    model.set_model_patch_replace(replace_attention, "dit", "double_block", 1)
    with pytest.raises(RuntimeError, match="not being read"):
        graph.run_long_sampler(22, model=model, bank=subject, sigmas=torch.linspace(1, 0, 6))
    assert sigmas == pytest.approx([1, 0.8, 0.6])


def test_one_gpu_thread_captures_with_its_own_replica(
    run_node, load_short_graph, subject, monkeypatch
):
    """Two CPU copies of the model, called from two threads as in ComfyUI's multi-GPU mode."""
    graph, captures = load_short_graph("wan"), []
    (model,) = run_node("ApplyMemory", model=graph.model, vae=graph.vae, bank=subject)
    memory = import_module("temporal_id.nodes.backend.patches.memory")
    replicas, barrier = [copy.copy(graph.model.model) for _ in range(2)], threading.Barrier(2)
    run_capture_pass = memory.run_capture_pass

    def record_capture(spec, *arguments):
        captures.append((threading.current_thread().name, spec.model))
        return run_capture_pass(spec, *arguments)

    def run_on_replicas(_, call):
        outputs = []

        def run(replica):
            barrier.wait()
            with torch.no_grad():
                outputs.append(replica.apply_model(call["input"], call["timestep"], **call["c"]))

        threads = [
            threading.Thread(target=run, args=[x], name=str(i)) for i, x in enumerate(replicas)
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert torch.equal(*outputs)
        return outputs[0]

    expected = graph.run_stock_sampler(model=model)["samples"]
    monkeypatch.setattr(memory, "run_capture_pass", record_capture)
    model.set_model_unet_function_wrapper(run_on_replicas)
    assert torch.equal(graph.run_stock_sampler(model=model)["samples"], expected)
    ((thread_name, capturing_model),) = captures
    assert capturing_model is replicas[int(thread_name)]


def test_adapter_runs_on_its_inputs_device_while_its_weights_are_offloaded(run_node, demo, subject):
    inputs = {"identity": subject.identity, "adapter_name": "demo (for the Demo Model)"}
    (model,) = run_node("ApplyAdapter", model=demo[0]["model"], **inputs)
    (patcher,) = model.get_additional_models_with_key("temporal_id_adapter")
    adapter, devices = patcher.model, set()
    patcher.model.to("cpu")

    def record_devices(hidden, weight, bias=None):
        devices.update(x.device for x in (hidden, weight, bias) if x is not None)
        return hidden @ weight.T

    device = torch.device("cuda:0" if torch.cuda.is_available() else "meta")
    hidden, identity = (
        torch.zeros(1, 4, width, device=device) for width in (256, adapter.config.hidden_size)
    )
    with mock.patch("torch.nn.functional.linear", record_devices):
        adapter.build_block_hooks(identity)[0](hidden)
    assert devices == {device}


def test_finished_expert_is_marked_inactive_before_the_next_one_loads(
    comfy, run_long_video, demo, monkeypatch
):
    """Dynamic VRAM needs CUDA, so a stub patcher holds the flag that loading sets."""
    pins, active_flags = {"active": False}, []
    patcher = SimpleNamespace(
        is_dynamic=lambda: True, load_device=0, model=SimpleNamespace(dynamic_pins={0: pins})
    )
    compat = import_module("temporal_id.nodes.backend.compat")
    management = SimpleNamespace(
        **vars(comfy.model_management) | {"loaded_models": lambda: [patcher]}
    )
    stub_modules = {
        "memory_management": SimpleNamespace(aimdo_enabled=True),
        "model_management": management,
    }
    monkeypatch.setattr(compat, "comfy", SimpleNamespace(**vars(comfy) | stub_modules))

    def load_expert(executor, *arguments, **options):
        active_flags.append(pins["active"])
        pins["active"] = True
        return executor(*arguments, **options)

    model = demo[0]["model"].clone()
    model.add_wrapper(comfy.patcher_extension.WrappersMP.OUTER_SAMPLE, load_expert)
    run_long_video(model=model, low_noise_model=model, steps=2)
    assert active_flags == [False] * 4


def test_decoder_noise_is_fixed_and_global_generators_are_untouched(comfy, monkeypatch):
    decode_seeded = import_module("temporal_id.nodes.backend.compat").decode_seeded
    device = comfy.model_management.get_torch_device()
    vae = SimpleNamespace(device=device, decode=lambda _: torch.randn(1, 4, device=device))
    frames, random_values = [], []
    for seed, should_decode in ((1, False), (1, True), (2, True)):
        torch.manual_seed(seed)
        with mock.patch("torch.cuda.manual_seed_all") as reseed_cuda:
            frames += [decode_seeded(vae, None)] if should_decode else []
        assert not reseed_cuda.called
        random_values.append((torch.rand(1).item(), torch.rand(1, device=device).item()))
    assert torch.equal(*frames)
    assert random_values[0] == random_values[1]


@pytest.mark.parametrize("name", ["ltx-2", "h3", "wan"])
def test_24_khz_audio_keeps_its_frequency(run_node, load_short_graph, name):
    graph = load_short_graph(name)
    tone = 0.5 * torch.sin(2 * torch.pi * 440 * torch.arange(48000) / 24000).expand(1, 1, -1)
    (footage,) = run_node("Footage", audio={"waveform": tone, "sample_rate": 24000})
    audio = graph.run_long_sampler(graph.fps + 8, footage=footage)[0].get_components().audio
    one_second = audio["waveform"][0, 0, : audio["sample_rate"]]
    assert int(torch.fft.rfft(one_second).abs().argmax()) == 440
