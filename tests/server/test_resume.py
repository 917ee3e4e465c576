"""A saved window is reused exactly when nothing that it depends on has changed."""

import copy
import itertools
import re
import shutil

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from temporal_id.demo.weights import TRANSFORMER_FILE

import small_models

SEEDS, RUN_NUMBERS = itertools.count(1000), itertools.count(1)


def build_node(class_type, **inputs):
    return {"class_type": class_type, "inputs": inputs}


def edit_graph(graph, node_id="sampler", **inputs):
    graph = copy.deepcopy(graph)
    graph[node_id]["inputs"] |= inputs
    return graph


def list_sampled(server, graph):
    """Run `graph`, and return the numbers of the windows that were sampled."""
    return run_graph(server, graph)[0]


def run_graph(server, graph):
    """Return the numbers of the windows that were sampled, and the video's path."""
    # ComfyUI skips a node whose inputs are unchanged. This offset is far less than a frame.
    seconds = graph["sampler"]["inputs"]["seconds"] - 1e-7 * next(RUN_NUMBERS)
    start = len(server.log)
    (video,) = server.run(edit_graph(graph, seconds=seconds))
    statuses = re.findall(r"Window (\d+) of \d+ \(.*?\) (is done|was already)", server.log[start:])
    assert statuses
    return [int(number) for number, status in statuses if status == "is done"], video


@pytest.fixture
def graph(demo_graph):
    """Three windows with an unused seed. The bank is frozen, as tracking is slow."""
    return edit_graph(demo_graph(seed=next(SEEDS), seconds=3.0), "bank", threshold=2.0)


@pytest.fixture
def assert_resumes(server, read_video):
    """Check the windows that a graph samples, and that its frames equal an uncached run's."""

    def check(graph, expected):
        sampled, video = run_graph(server, graph)
        assert sampled == expected
        uncached = run_graph(server, edit_graph(graph, resume=False))[1]
        assert torch.equal(read_video(video)[0], read_video(uncached)[0])

    return check


def get_model_path(server, directory, name):
    path = server.base / "models" / directory / name
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def write_lora(path, value):
    save_file({"diffusion_model.head.head.diff_b": torch.full((64,), value)}, path)


@pytest.fixture
def file_graph(server, graph, comfy):
    """One window, whose model, LoRA, VAE, image and mask come from files."""
    name = f"{graph['sampler']['inputs']['seed']}.safetensors"
    shutil.copy(TRANSFORMER_FILE, get_model_path(server, "diffusion_models", name))
    write_lora(get_model_path(server, "loras", name), 0.01)
    write_lora(get_model_path(server, "loras", "other.safetensors"), 0.02)
    for vae_name in (name, "other.safetensors"):
        small_models.write_model_file("wan vae", get_model_path(server, "vae", vae_name))
    for mask_name, box in (("mask.png", (40, 10, 90, 70)), ("other_mask.png", (40, 10, 90, 50))):
        mask = Image.new("RGB", (128, 80))
        mask.paste("white", box)
        mask.save(server.base / "input" / mask_name)
    graph |= {
        "model": build_node("UNETLoader", unet_name=name, weight_dtype="default"),
        "lora": build_node(
            "LoraLoaderModelOnly", model=["model", 0], lora_name=name, strength_model=1.0
        ),
        "vae": build_node("VAELoader", vae_name=name),
        "mask": build_node("LoadImageMask", image="mask.png", channel="red"),
    }
    graph = edit_graph(graph, "identity", mask=["mask", 0])
    return edit_graph(graph, model=["lora", 0], vae=["vae", 0], seconds=1.0)


def test_longer_video_samples_only_new_windows(server, graph, assert_resumes):
    graph = edit_graph(graph, "bank", threshold=0.15)
    assert list_sampled(server, edit_graph(graph, seconds=2.0)) == [1, 2]
    assert_resumes(graph, [3])


def test_edited_last_shot_keeps_earlier_windows(server, graph, assert_resumes):
    shots = "0 walks in the snow\n2.3 turns in the snow"
    schedule = build_node("TemporalIDPromptSchedule", clip=["demo", 1], character="", shots=shots)
    graph = edit_graph(graph, prompts=["shots", 0]) | {"shots": schedule}
    assert list_sampled(server, graph) == [1, 2, 3]
    assert_resumes(edit_graph(graph, "shots", shots=shots.replace("turns", "hides")), [3])


def test_redo_samples_from_its_window_and_keeps_the_first_attempt(server, graph, read_video):
    first = read_video(run_graph(server, graph)[1])[0]
    sampled, video = run_graph(server, edit_graph(graph, redo="2"))
    assert sampled == [2, 3]
    difference = (first - read_video(video)[0]).abs()
    assert difference[:12].mean() < 0.01 < difference[24:].mean()
    assert list_sampled(server, edit_graph(graph, redo="2=5")) == [2, 3]
    assert list_sampled(server, graph) == []


@pytest.mark.parametrize("error", ["cancel", "out of memory"])
def test_interrupted_run_keeps_finished_windows(server, graph, assert_resumes, error):
    graph["fail"] = build_node("StubFailOnce", model=["demo", 0], error=error, call_index=4)
    graph = edit_graph(graph, model=["fail", 0])
    assert server.wait(server.queue(graph))["status"]["status_str"] == "error"
    assert_resumes(graph, [3])


def test_private_model_state_does_not_affect_reuse(server, file_graph):
    assert list_sampled(server, file_graph) == [1]
    # ComfyUI's cache gives this node the sampler's own model object.
    mutation = build_node("StubDynamicVramState", model=["lora", 0])
    server.run({name: file_graph[name] for name in ("model", "lora")} | {"mutation": mutation})
    assert list_sampled(server, file_graph) == []


def test_unused_inputs_do_not_affect_reuse(server, graph):
    assert list_sampled(server, graph) == [1, 2, 3]
    graph |= {
        "negative": build_node("CLIPTextEncode", clip=["demo", 1], text="blur"),
        "music": build_node("EmptyAudio", duration=3.0, sample_rate=44100, channels=2),
        "footage": build_node("TemporalIDFootage", audio=["music", 0]),
    }
    for changes in ({"footage": ["footage", 0]}, {"fps": 16.0}, {"negative": ["negative", 0]}):
        assert list_sampled(server, edit_graph(graph, **changes)) == [], changes


def test_changed_input_is_never_reused(server, file_graph):
    file_graph |= {
        "negative": build_node("CLIPTextEncode", clip=["demo", 1], text="blur"),
        "noise": build_node("EmptyImage", width=128, height=80, batch_size=1, color=0x3060C0),
    }
    changes = [
        ("lora", {"lora_name": "other.safetensors"}),
        ("lora", {"strength_model": 0.5}),
        ("model", {"weight_dtype": "fp8_e4m3fn"}),
        ("vae", {"vae_name": "other.safetensors"}),
        ("mask", {"image": "other_mask.png"}),
        ("identity", {"images": ["noise", 0]}),
        ("prompt", {"text": "walks at night"}),
        ("window", {"width": 96}),
        ("sampler", {"seed": 4}),
        ("sampler", {"steps": 3}),
        ("sampler", {"strength": 0.9}),
        ("sampler", {"sampler_name": "heun"}),
        ("sampler", {"cfg": 2.0, "negative": ["negative", 0]}),
        ("sampler", {"cfg": 2.0, "negative": ["prompt", 0]}),
    ]
    assert list_sampled(server, file_graph) == [1]
    for node_id, inputs in changes:
        assert list_sampled(server, edit_graph(file_graph, node_id, **inputs)) == [1], inputs
    assert list_sampled(server, file_graph) == []


@pytest.mark.parametrize("directory", ["diffusion_models", "loras", "vae"])
def test_replaced_model_file_is_never_reused(server, file_graph, read_video, directory):
    old_video = run_graph(server, file_graph)[1]
    path = get_model_path(server, directory, file_graph["model"]["inputs"]["unet_name"])
    weights = {name: weight * 1.5 for name, weight in load_file(path).items()}
    path.unlink()
    save_file(weights, path)
    # The server still holds the old weights, so this window must not stand for the new file.
    assert list_sampled(server, file_graph) == [1]
    server.read("free", {"free_memory": True})
    server.run({"idle": build_node("PreviewAny", source=directory)})
    sampled, video = run_graph(server, file_graph)
    assert sampled == [1]
    assert (read_video(video)[0] - read_video(old_video)[0]).abs().mean() > 1e-3


def test_node_that_always_changes_disables_reuse(server, graph):
    graph["volatile"] = build_node("StubVolatile", model=["demo", 0])
    graph = edit_graph(graph, model=["volatile", 0], seconds=1.0)
    assert list_sampled(server, graph) == list_sampled(server, graph) == [1]
    assert "not being saved or reused: StubVolatile (node volatile) changes" in server.log


def test_list_items_have_separate_windows(server, graph, read_video):
    graph["models"] = build_node("StubModelList", model=["demo", 0])
    graph = edit_graph(graph, model=["models", 0], seconds=1.0)
    cached, uncached = (
        [read_video(video)[0] for video in server.run(edit_graph(graph, resume=resume))]
        for resume in (True, False)
    )
    assert (uncached[0] - uncached[1]).abs().mean() > 1e-3
    torch.testing.assert_close(cached, uncached, rtol=0, atol=0)


def test_old_temporary_videos_are_deleted(server, graph):
    for seed in range(4):
        run_graph(server, edit_graph(graph, seed=seed, seconds=0.5))
    server.read("free", {"free_memory": True})
    server.run({"idle": build_node("PreviewAny", source="temporary")})
    assert len(list(server.base.glob("temp/temporal_id_*.mp4"))) == 1


def test_killed_server_resumes_to_the_same_frames(server, demo_graph, read_video):
    graph = demo_graph(seed=2027, seconds=6.0, steps=4)
    start = len(server.log)
    server.queue(graph)
    server.wait_until(lambda: re.search(r"Window 2 of 6 .* is done", server.log[start:]))
    server.kill()
    finished_count = server.log[start:].count("is done")
    assert 2 <= finished_count < 6

    sampled, resumed = run_graph(server.start(), graph)
    assert sampled == list(range(sampled[0], 7))
    assert sampled[0] > finished_count
    uninterrupted = run_graph(server, edit_graph(graph, resume=False))[1]
    assert torch.equal(read_video(resumed)[0], read_video(uninterrupted)[0])


def test_updated_pack_never_reuses_older_windows(start_server, graph):
    graph = edit_graph(graph, seconds=1.0)
    del graph["sampler"]["inputs"]["bank"]
    server = start_server()

    def update_pack():
        with (server.base / "custom_nodes" / server.pack / "core" / "pipeline.py").open(
            "a"
        ) as file:
            file.write("\n")

    # The running server keeps the code that it imported.
    update_pack()
    assert list_sampled(server, graph) == [1]
    server.kill()
    assert list_sampled(server.start("--cache-none"), graph) == [1]
    assert list_sampled(server, graph) == []
    server.kill()
    update_pack()
    assert list_sampled(server.start(), graph) == [1]
    server.kill()
