"""The installed pack on a server: its nodes, its validation, and its effect on stock nodes."""

import shutil
from itertools import combinations

import psutil
import pytest
import torch
from safetensors.torch import load_file

from temporal_id.demo.weights import TRANSFORMER_FILE


def build_node(class_type, **inputs):
    return {"class_type": class_type, "inputs": inputs}


def test_every_node_loads_with_tooltips_and_a_help_page(server, object_info, project):
    ours = {k: v for k, v in object_info.items() if k.startswith("TemporalID")}
    assert set(ours) == {page.stem for page in (project / "web" / "docs").glob("*.md")}
    for name, info in ours.items():
        inputs = [
            spec
            for group in ("required", "optional")
            for spec in info["input"].get(group, {}).values()
        ]
        assert all(options["tooltip"] for _, options in inputs), name
        assert server.read(f"extensions/{server.pack}/docs/{name}.md").startswith(b"# "), name


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cfg": 5.0}, "cfg is 5, which needs a negative"),
        ({"cfg": 101.0, "negative": ["prompt", 0]}, "cfg is 101, but must be from 0 to 100"),
        ({"prompts": ["shots", 0]}, r"shots, line 2 .*strength"),
    ],
)
def test_bad_inputs_are_refused_when_queued(server, demo_graph, changes, message):
    shots = "0s: walks\n1s: turns [strength 50]"
    schedule = build_node("TemporalIDPromptSchedule", clip=["demo", 1], character="", shots=shots)
    graph = demo_graph(**changes) | {"shots": schedule}
    # ComfyUI refuses a job only if none of its outputs is valid, and Encode Identity is one.
    del graph["identity"], graph["bank"], graph["sampler"]["inputs"]["bank"]
    with pytest.raises(AssertionError, match=f"/prompt: 400 .*{message}"):
        server.queue(graph)


def test_linked_values_pass_the_checks_at_queue_time(server, demo_graph):
    graph = demo_graph(cfg=["cfg", 0], negative=["prompt", 0], prompts=["shots", 0], seconds=0.3)
    graph["cfg"] = build_node("PrimitiveFloat", value=2.0)
    graph["text"] = build_node("PrimitiveString", value="0s: walks [start 1]")
    inputs = {"clip": ["demo", 1], "character": "", "shots": ["text", 0], "images": ["demo", 3]}
    assert len(server.run(graph | {"shots": build_node("TemporalIDPromptSchedule", **inputs)})) == 1


def test_fifty_jobs_run_in_constant_memory(server, demo_graph, read_video):
    def run(seeds):
        graphs = [demo_graph(seed=seed, seconds=0.25) for seed in seeds]
        for graph in graphs:
            graph["window"]["inputs"]["length"] = 5
        videos = [server.list_outputs(queued)[0] for queued in list(map(server.queue, graphs))]
        return videos, psutil.Process(server.process.pid).memory_info().rss

    first, warm = run(range(10))
    rest, after = run(range(10, 50))
    assert after - warm < 20 * 2**20
    frames = [read_video(video)[0][-1] for video in first + rest]
    assert min((one - other).abs().mean() for one, other in combinations(frames, 2)) > 1e-3


def test_disconnected_bank_has_no_effect(server, demo_graph, read_video, compute_color_error):
    def render(*, with_bank, resume):
        graph = demo_graph(seed=77, steps=4, resume=resume)
        if not with_bank:
            del graph["sampler"]["inputs"]["bank"]
        return read_video(*server.run(graph))[0]

    before = render(with_bank=False, resume=False)
    with_bank = render(with_bank=True, resume=True)
    assert compute_color_error(with_bank, 0) < 0.2 < compute_color_error(before, 0)
    assert torch.equal(render(with_bank=False, resume=True), before)


def test_pack_does_not_change_stock_results(server, start_server, demo_graph):
    stock = demo_graph()
    stock = {
        "model": build_node("UNETLoader", unet_name="wan.safetensors", weight_dtype="default"),
        "clip": build_node("StubClip", kind=""),
        "prompt": build_node("CLIPTextEncode", clip=["clip", 0], text="waves"),
        "window": stock["window"],
        "sampler": build_node(
            "KSampler",
            **{"model": ["model", 0], "positive": ["prompt", 0], "negative": ["prompt", 0]},
            **{"latent_image": ["window", 0], "seed": 1, "steps": 3, "cfg": 1.0, "denoise": 1.0},
            **{"sampler_name": "euler_ancestral", "scheduler": "simple"},
        ),
        "save": build_node("SaveLatent", samples=["sampler", 0], filename_prefix="stock"),
    }

    def sample_latent(server, graph):
        (server.base / "models" / "diffusion_models").mkdir(parents=True, exist_ok=True)
        shutil.copy(TRANSFORMER_FILE, server.base / "models" / "diffusion_models")
        server.run(graph)
        return load_file(max(server.base.glob("output/stock*.latent")))["latent_tensor"]

    bare = start_server(with_pack=False)
    expected = sample_latent(bare, stock)
    bare.kill()

    # First the pack patches this very model, which ComfyUI keeps loaded for the next run.
    patched = demo_graph() | stock
    patched["memory"] = build_node(
        "TemporalIDApplyMemory",
        **{"model": ["model", 0], "vae": ["demo", 2], "bank": ["bank", 0]},
        **{"strength": 1.0, "top_k": 16},
    )
    patched["sampler"] = build_node(
        "KSampler", **stock["sampler"]["inputs"] | {"model": ["memory", 0]}
    )
    assert (sample_latent(server, patched) - expected).abs().mean() > 0.02 * expected.std()
    assert torch.equal(sample_latent(server, stock), expected)
