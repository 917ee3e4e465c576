"""The shipped workflows. Those on random weights prove the wiring, and nothing about quality."""

import json
import re
from importlib.resources import files
from itertools import combinations
from pathlib import Path

import av
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from temporal_id.cli.batch.object_info import get_widgets, is_link
from temporal_id.cli.batch.table import read_cell
from temporal_id.cli.batch.workflow import Workflow
from temporal_id.cli.batch.workflow_converter import to_api
from temporal_id.core.video.writer import open_video_writer
from temporal_id.demo.world.references import render_reference_image

import small_models

DIRECTORY = Path(__file__).parents[2] / "workflows"
RELEASED_DIRECTORY = Path(__file__).parents[1] / "released" / "workflows"
NAMES = sorted(path.stem for path in DIRECTORY.glob("*.json"))
NOTE = "MarkdownNote"
# The official template whose model files and settings each workflow has.
TEMPLATES = {
    "wan21-from-one-photo": "text_to_video_wan",
    "wan22-image-to-video": "video_wan2_2_14B_i2v",
    "ltx23-with-sound": "video_ltx2_3_i2v",
    "ltx25-with-sound": "video_ltx2_5_i2v",
    "h3-image-to-video": "video_minimax_h3_i2v",
    "h3-references": "video_minimax_h3_r2v",
    "fasth3-image-to-video": "video_fastvideo_fasth3_i2v",
    "dialogue": "video_minimax_h3_r2v",
    "film-with-takes": "video_wan2_2_14B_t2v",
    "extend-footage": "video_wan2_2_14B_i2v",
    "upscale-video": "video_wan2_2_14B_t2v",
    "chain-of-stock-samplers": "video_wan2_2_5B_ti2v",
    "freeinit-video": "text_to_video_wan",
}
SETTING_NODES = """ModelSamplingSD3 MiniMaxH3SigmaShift ModelAttentionBackend BlockSparseAttention
    KSamplerSelect ManualSigmas CFGGuider LTXVDualCFGGuider LTXVPreprocess LTXVImgToVideoInplace"""
# A substring of a model's filename, and the small model that is written under that name.
SMALL_FILES = {
    "lightx2v": "wan lora",
    "distilled_1.1_lora": "ltx lora",
    "wan2.1_t2v": "wan",
    "wan2.2_t2v": "wan",
    "wan2.2_i2v": "wan 2.2 i2v",
    "ti2v_5B": "wan 5b",
    "wan_2.1_vae": "wan vae",
    "ltx-2.3-22b": "ltx-2.3 checkpoint",
    "ltx-2.5-22b": "ltx-2.5",
    "ltx-2.5-video-vae": "ltx diffusion vae",
    "ltx-2.5-audio-vae": "ltx audio vae",
    "upscaler": "ltx upscaler",
    "pruned": "h3 pruned",
}
# No small file can replace these, so their loaders are swapped.
STUB_LOADERS = {
    "umt5": ("StubClip", ""),
    "gemma": ("StubClip", "ltx"),
    "qwen3vl": ("StubClip", ""),
    "sd_xl": ("StubSdxl", ""),
    "wan2.2_vae": ("StubVae", "wan 5b vae"),
    "h3_video_vae": ("StubVae", "h3 vae"),
    "h3_audio_vae": ("StubVae", "h3 audio vae"),
}
# The layer that each small LoRA patches, and its width.
LORA_LAYERS = {
    "wan lora": ("blocks.0.self_attn.q", 128),
    "ltx lora": ("transformer_blocks.0.attn1.to_q", 64),
}
# Tracking and encoding an image take longer than sampling a small model. So a threshold of 2
# freezes each bank, and one image, which the server encodes once, serves every workflow.
SMALL_INPUTS = {
    "image": "example.png",
    "width": 64,
    "height": 64,
    "megapixels": 0.01,
    "resolution_steps": 64,
    "resize_type.longer_size": 128,
    "steps": 2,
    "switch_step": 1,
    "face_model": "none",
    "threshold": 2.0,
}
# The reference image at that `megapixels` and `resolution_steps`, as (height, width).
IMAGE_TO_VIDEO_SIZE = (64, 128)
# Inputs whose choices are the server's files or hardware.
SERVER_DEPENDENT_INPUTS = ("image", "file", "bank_name", "attention")


def load_workflow(name):
    return json.loads((DIRECTORY / f"{name}.json").read_bytes())


def list_models(node):
    return node["properties"].get("models", [])


def find_match(table, name):
    return next((value for word, value in table.items() if word in name), None)


def test_template_browser_lists_workflows_with_thumbnails(server):
    assert sorted(server.get("workflow_templates")[server.pack]) == NAMES
    for name in NAMES:
        assert server.read(f"api/workflow_templates/{server.pack}/{name}.jpg")[:2] == b"\xff\xd8"


@pytest.mark.parametrize("name", NAMES)
def test_workflow_has_clean_layout_notes_and_fixed_seeds(name):
    workflow = load_workflow(name)
    boxes = [
        (x, y - 30, x + w, y + h)
        for x, y, w, h in (n["pos"] + n["size"] for n in workflow["nodes"])
    ]
    for a, b in combinations(boxes, 2):
        assert a[2] <= b[0] or b[2] <= a[0] or a[3] <= b[1] or b[3] <= a[1]
    groups = [group["bounding"] for group in workflow["groups"]]
    for left, top, right, bottom in boxes:
        assert any(
            x <= left and y <= top and right <= x + w and bottom <= y + h for x, y, w, h in groups
        )

    notes = "".join(n["widgets_values"][0] for n in workflow["nodes"] if n["type"] == NOTE)
    assert notes
    for node in workflow["nodes"]:
        values = node.get("widgets_values") or []
        assert not {"randomize", "increment", "decrement"} & set(map(str, values))
        assert all(model["url"] in notes and model["name"] in values for model in list_models(node))


@pytest.mark.parametrize(
    "path",
    [*sorted(DIRECTORY.glob("*.json")), *sorted(RELEASED_DIRECTORY.glob("*.json"))],
    ids=lambda path: f"{'current' if path.parent == DIRECTORY else 'released'}-{path.stem}",
)
def test_workflow_matches_node_schemas(path, object_info):
    workflow = json.loads(path.read_bytes())
    linked = {model["name"] for node in workflow["nodes"] for model in list_models(node)}
    graph = to_api(workflow, object_info)
    for node in (node for node in graph.values() if node["class_type"] != NOTE):
        info = object_info[node["class_type"]]
        is_core = not info["python_module"].startswith("custom_nodes")
        assert is_core or node["class_type"].startswith("TemporalID")
        assert not info.get("deprecated")
        assert set(info["input"].get("required", ())) - {"images"} <= set(node["inputs"])
        for widget in get_widgets(node, object_info).values():
            value = node["inputs"][widget.name]
            if not (is_link(value) or value in linked or widget.name in SERVER_DEPENDENT_INPUTS):
                assert (
                    read_cell(repr(float(value)) if widget.type == "FLOAT" else str(value), widget)
                    == value
                )


@pytest.mark.parametrize("name", NAMES)
def test_batch_finds_seed_input(name, object_info):
    assert Workflow(DIRECTORY / f"{name}.json", object_info).find_targets("seed")


@pytest.mark.parametrize(("name", "template_name"), TEMPLATES.items())
def test_models_and_settings_match_official_template(name, template_name):
    path = files("comfyui_workflow_templates_json") / "templates" / f"{template_name}.json"
    template = json.loads(path.read_bytes())
    graphs = [template, *template.get("definitions", {}).get("subgraphs", ())]
    official_nodes = [node for graph in graphs for node in graph["nodes"]]
    official_models = [model for node in official_nodes for model in list_models(node)]
    nodes = load_workflow(name)["nodes"]
    assert any(map(list_models, nodes))
    for node in nodes:
        for model in list_models(node):
            assert any(model.items() <= other.items() for other in official_models), model
        if list_models(node) or node["type"] in SETTING_NODES.split():
            official_values = [
                pytest.approx(other["widgets_values"])
                for other in official_nodes
                if other["type"] == node["type"]
            ]
            assert node["widgets_values"] in official_values


def write_small_model(kind, path):
    if kind in LORA_LAYERS:
        layer, width = LORA_LAYERS[kind]
        factors = {"up": torch.randn(width, 1), "down": torch.randn(1, width)}
        key = f"diffusion_model.{layer}.lora_{{}}.weight"
        save_file({key.format(direction): 0.01 * x for direction, x in factors.items()}, path)
    elif kind == "ltx-2.3 checkpoint":
        weights, config = {}, {}
        parts = {"ltx-2.3": "model.diffusion_model.", "ltx vae": "vae.", "ltx audio vae": ""}
        for part, prefix in parts.items():
            module, settings = small_models.MODEL_BUILDERS[part]()
            weights |= {
                prefix + key: x for key, x in small_models.randomize_weights(module).items()
            }
            config |= settings
        save_file(weights, path, {"config": json.dumps(config)})
    else:
        small_models.write_model_file(kind, path)


@pytest.fixture(scope="module")
def footage(server):
    """Write the workflows' input files, and return the frames of the video."""
    directory = server.base / "input"
    pixels = (render_reference_image(0) * 255).byte().numpy()
    Image.fromarray(pixels).save(directory / "example.png")
    frames = torch.linspace(0.3, 0.6, 16).view(16, 1, 1, 1).repeat(1, 32, 32, 3)
    with open_video_writer(directory / "your-video.mp4", 16, 32, 32, 16000) as write_chunk:
        write_chunk(frames, 0.1 * torch.arange(16000).mul(0.1).sin().repeat(2, 1))
    return frames


@pytest.fixture
def run_small(server, object_info, comfy, footage):
    """Run a workflow on small models, and return the files that it saved, and its plan if any.

    Keywords replace the widget values of that name, in every node.
    """

    def run(name, **overrides):
        workflow = load_workflow(name)
        graph = to_api(workflow, object_info)
        for node in workflow["nodes"]:
            for model in list_models(node)[:1]:
                path = server.base / "models" / model["directory"] / model["name"]
                if swap := find_match(STUB_LOADERS, model["name"]):
                    graph[str(node["id"])] = {"class_type": swap[0], "inputs": {"kind": swap[1]}}
                elif not path.exists():
                    path.parent.mkdir(parents=True, exist_ok=True)
                    write_small_model(find_match(SMALL_FILES, model["name"]), path)
        graph = {key: node for key, node in graph.items() if node["class_type"] != NOTE}
        for node in graph.values():
            if node["class_type"] not in ("ImageFromBatch", "TemporalIDStage"):
                inputs = node["inputs"]
                for key, value in (SMALL_INPUTS | overrides).items():
                    if key in inputs and not is_link(inputs[key]):
                        inputs[key] = value
        prompt_id = server.queue(graph)
        paths, outputs = server.list_outputs(prompt_id), server.wait(prompt_id)["outputs"]
        return paths, next((x["plan"][0] for x in outputs.values() if "plan" in x), None)

    return run


def get_audio_seconds(path):
    with av.open(str(path)) as file:
        audio = file.streams.audio[0]
        return float(audio.duration * audio.time_base)


def list_characters(plan):
    return [shot["characters"] for shot in plan["shots"]]


def test_demo_cast_shows_each_shots_character(run_small, read_video, compute_color_error):
    (video,), plan = run_small("demo-cast", width=128, height=80, steps=4, seconds=3.75)
    assert list_characters(plan) == [["anna"], ["bob"], ["cleo"]]
    frames = read_video(video)[0]
    for index, shot in enumerate(plan["shots"]):
        shot_frames = frames[shot["start_frame"] : shot["end_frame"] : 4]
        assert compute_color_error(shot_frames, index) < 0.2


def test_server_lists_blueprint_that_outputs_a_bank(server, object_info, footage):
    entries = server.get("global_subgraphs")
    (key,) = (k for k, x in entries.items() if x["info"]["node_pack"].endswith(server.pack))
    assert entries[key]["name"] == "Image to Bank"
    workflow = json.loads(server.get(f"global_subgraphs/{key}")["data"])
    (instance,) = workflow["nodes"]
    instance["inputs"][0]["link"] = 100
    workflow["links"] = [[100, 100, 0, instance["id"], 0], [101, instance["id"], 0, 101, 0]]
    workflow["nodes"] += [
        {"id": 100, "type": "LoadImage", "widgets_values": ["example.png"]},
        {"id": 101, "type": "TemporalIDBankImages", "inputs": [{"name": "bank", "link": 101}]},
    ]
    outputs = server.wait(server.queue(to_api(workflow, object_info)))["outputs"]
    assert len(outputs["101"]["images"]) == 1


def test_one_photo_saves_video_and_bank(run_small, read_video, server):
    (video,), _ = run_small("wan21-from-one-photo", length=13, seconds=1)
    assert read_video(video)[0].shape == (16, 64, 64, 3)
    assert list(server.base.glob("output/banks/character_*.safetensors"))


def test_wan22_takes_its_size_from_the_image(run_small, read_video):
    (video,), plan = run_small("wan22-image-to-video", length=13, seconds=1)
    assert read_video(video)[0].shape == (16, *IMAGE_TO_VIDEO_SIZE, 3)
    assert len(plan["windows"]) == 2


@pytest.mark.parametrize(
    ("name", "window_length", "fps", "size"),
    [
        ("ltx23-with-sound", 25, 25, (128, 128)),
        ("ltx25-with-sound", 25, 24, (128, 128)),
        ("h3-image-to-video", 22, 24, IMAGE_TO_VIDEO_SIZE),
        ("fasth3-image-to-video", 22, 24, IMAGE_TO_VIDEO_SIZE),
        ("h3-references", 22, 24, (64, 64)),
    ],
)
def test_video_with_audio(run_small, read_video, name, window_length, fps, size):
    lengths = {"length": window_length, "frames_number": window_length}
    (video,), plan = run_small(name, **lengths, seconds=36 / fps)
    assert (plan["fps"], len(plan["windows"])) == (fps, 2)
    assert read_video(video)[0].shape == (36, *size, 3)
    assert get_audio_seconds(video) == pytest.approx(36 / fps, abs=0.1)


def test_dialogue_shows_named_characters(run_small, read_video):
    nodes = {node["type"]: node for node in load_workflow("dialogue")["nodes"]}
    shots = nodes["TemporalIDPromptSchedule"]["widgets_values"][1]
    shots = re.sub(r"(?m)^\d+", lambda start: str(int(start[0]) / 20), shots)
    (video,), plan = run_small("dialogue", length=22, shots=shots, seconds=1)
    assert list_characters(plan) == [["anna", "bob"], ["anna"], ["bob"], ["anna", "bob"]]
    assert "<d>[English] You kept the boat.</d>" in plan["shots"][1]["prompt"]
    assert len(read_video(video)[0]) == 24
    assert get_audio_seconds(video) == pytest.approx(1, abs=0.1)


def test_film_saves_master_and_shots_with_takes(run_small, read_video):
    (master, *shot_videos), plan = run_small("film-with-takes", length=13, seconds=0.5)
    assert list_characters(plan) == [[], ["anna"], ["anna"], ["anna"]]
    assert [len(shot["other_takes"]) for shot in plan["shots"]] == [0, 2, 0, 0]
    assert len(shot_videos) == 4
    assert torch.equal(torch.cat([read_video(x)[0] for x in shot_videos]), read_video(master)[0])
    with av.open(str(master)) as file:
        assert file.streams.video[0].codec_context.format.components[0].bits == 10


def test_extended_video_starts_with_footage(run_small, read_video, footage):
    (video,), _ = run_small("extend-footage", length=13, seconds=1.5)
    frames = read_video(video)[0]
    assert frames.shape == (24, 64, 64, 3)
    assert (frames[:8, :32, :32] - footage[:8]).abs().max() < 0.03


def test_upscaled_video_keeps_length_and_audio(run_small, read_video, footage):
    (video,), plan = run_small("upscale-video", length=13)
    assert len(plan["windows"]) == 2
    assert read_video(video)[0].shape == (len(footage), 64, 64, 3)
    assert get_audio_seconds(video) == pytest.approx(1, abs=0.1)


def test_chain_of_stock_samplers(run_small, read_video):
    (video,), _ = run_small("chain-of-stock-samplers", length=5, threshold=0.15)
    assert len(read_video(video)[0]) == 9


def test_freeinit_beside_plain_sampling(run_small, read_video):
    videos, _ = run_small("freeinit-video", length=5, steps=4)
    one, other = (read_video(video)[0] for video in videos)
    assert one.shape == other.shape
    assert (one - other).abs().mean() > 1e-3
    images, _ = run_small("freeinit-dark-sdxl", steps=4)
    one, other = (Image.open(path).tobytes() for path in images)
    assert one != other
