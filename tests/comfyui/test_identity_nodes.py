import importlib
import json
import random
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file

from temporal_id.core.video.writer import open_video_writer
from temporal_id.demo.world.character import sample_character
from temporal_id.demo.world.references import render_portrait, render_reference_image
from temporal_id.tests.harness import NODE_ID

pytest_plugins = ["temporal_id.tests.stubs"]

ENCODER_INPUTS = {"face_model": "none", "semantic_model": "facebook/dinov2-small (download)"}


@pytest.fixture
def root_directory(run_node, monkeypatch, tmp_path):
    """An empty output directory, and model directories added through extra_model_paths.yaml."""
    importlib.import_module("temporal_id.nodes")
    folder_paths = importlib.import_module("folder_paths")
    monkeypatch.setattr(folder_paths, "output_directory", str(tmp_path / "output"))
    monkeypatch.setattr(folder_paths, "input_directory", str(tmp_path / "input"))
    registered_paths = {
        k: (list(v[0]), v[1]) for k, v in folder_paths.folder_names_and_paths.items()
    }
    monkeypatch.setattr(folder_paths, "folder_names_and_paths", registered_paths)
    config = tmp_path / "extra_model_paths.yaml"
    config.write_text(
        "mine:\n  insightface: faces\n  clip_vision: clips\n  temporal_id_banks: banks"
    )
    importlib.import_module("utils.extra_config").load_extra_path_config(str(config))
    return tmp_path


@pytest.mark.parametrize(
    "relative_path", ["antelopev2", "models/antelopev2", "models/antelopev2/antelopev2"]
)
def test_face_pack_is_found_in_each_archive_layout(
    run_node, root_directory, face_pack, photographs, relative_path
):
    shutil.copytree(face_pack, root_directory / "faces" / relative_path)
    before = sorted(root_directory.rglob("*"))
    (encoder,) = run_node("LoadEncoder", **ENCODER_INPUTS | {"face_model": "antelopev2"})
    identity, _ = run_node("Encode", encoder=[encoder], images=[photographs["portrait"][None]])
    assert identity.references[0].face.is_clear
    assert sorted(root_directory.rglob("*")) == before


def test_without_insightface_only_a_face_model_fails(
    run_node, root_directory, face_pack, monkeypatch
):
    shutil.copytree(face_pack, root_directory / "faces" / "buffalo_l")
    for name in ("insightface", "insightface.app", "onnxruntime", "onnx", "cv2", "open_clip"):
        monkeypatch.setitem(sys.modules, name, None)
    for name in [name for name in sys.modules if name.startswith("temporal_id.")]:
        monkeypatch.delitem(sys.modules, name)
    for name in ("core", "nodes", "demo"):
        monkeypatch.delattr(sys.modules["temporal_id"], name)
    loader = importlib.import_module("temporal_id.nodes").identity.LoadEncoder
    assert loader.execute(**ENCODER_INPUTS).result[0].faces is None
    with pytest.raises(ValueError, match="python -m pip install insightface"):
        loader.execute(**ENCODER_INPUTS | {"face_model": "buffalo_l"})


def test_encode_reports_that_no_face_was_used(run_node, encoder):
    encode = importlib.import_module("temporal_id.nodes.identity").Encode.PREPARE_CLASS_CLONE(None)
    ui_output = encode.execute([encoder], [render_reference_image(0)[None]]).ui
    assert (ui_output["text"], len(ui_output["images"])) == (
        ["No face used: there is no face model."],
        1,
    )


def test_encode_names_the_images_of_another_subject(run_node, encoder, monkeypatch):
    module, statuses = importlib.import_module("temporal_id.nodes.identity"), []
    monkeypatch.setattr(module, "send_status_text", statuses.append)

    def encode_images(*views):
        renders = [
            render_portrait(sample_character(random.Random(seed), held_out=True), "meadow", yaw)
            for seed, yaw in views
        ]
        images, masks = [x.frames.movedim(1, -1) for x in renders], [x.mask[:, 0] for x in renders]
        return module.Encode.PREPARE_CLASS_CLONE(None).execute([encoder], images, masks).ui

    assert "warnings" not in encode_images((0, 0.0), (0, 3.1))
    # Image 2 repeats image 1, and so has no caption.
    ui_output = encode_images((0, 0.0), (0, 0.0), (7, 0.0), (0, 3.1))
    assert statuses == ui_output["warnings"]
    assert "2 different subjects: images 1, 4; image 3." in statuses[0]
    assert "Character node" in statuses[0]
    assert [x.startswith("Image 3: not image 1's") for x in ui_output["text"]] == [
        False,
        True,
        False,
    ]


def test_open_clip_and_clip_vision_give_the_same_tokens(
    run_node, root_directory, open_clip_directory, subject
):
    shutil.copytree(open_clip_directory, root_directory / "clips" / "tiny")
    (open_clip_encoder,) = run_node("LoadEncoder", **ENCODER_INPUTS, clip_model="tiny")

    clip_vision_module = importlib.import_module("comfy.clip_vision")
    sizes = {"hidden_size": 64, "intermediate_size": 256, "image_size": 56, "patch_size": 14}
    counts = {"num_attention_heads": 1, "num_hidden_layers": 3, "num_channels": 3}
    config = {"model_type": "clip_vision_model", "hidden_act": "quick_gelu", "projection_dim": 16}
    (root_directory / "config.json").write_text(json.dumps(config | sizes | counts))
    clip_vision = clip_vision_module.ClipVisionModel(str(root_directory / "config.json"))
    weights = load_file(open_clip_directory / "open_clip_model.safetensors")
    assert not clip_vision.load_sd(
        clip_vision_module.convert_to_transformers(weights, "visual.")
    ).missing_keys
    (clip_vision_encoder,) = run_node("LoadEncoder", **ENCODER_INPUTS, clip_vision=clip_vision)

    assert (
        open_clip_encoder.semantic_name
        == clip_vision_encoder.semantic_name
        != subject.encoder.semantic_name
    )
    assert open_clip_encoder.name == subject.encoder.name
    (detection,) = subject.bank.detections
    assert (
        open_clip_encoder.compute_tokens(detection).shape,
        subject.encoder.compute_tokens(detection).shape,
    ) == (
        (17, 64),
        (101, 384),
    )
    assert torch.allclose(
        open_clip_encoder.compute_tokens(detection),
        clip_vision_encoder.compute_tokens(detection),
        atol=0.05,
    )
    with pytest.raises(ValueError, match="Use one"):
        run_node("LoadEncoder", **ENCODER_INPUTS, clip_model="tiny", clip_vision=clip_vision)


def test_saved_bank_loads_and_is_never_overwritten(run_node, root_directory, subject):
    for _ in range(2):
        run_node("SaveBank", bank=subject, filename_prefix="cast/Zoë")
    first, second = sorted((root_directory / "output" / "banks" / "cast").iterdir())
    shutil.copytree(first.parent, root_directory / "banks")
    shutil.copytree(first.parent, root_directory / "input" / "banks")
    for name in (f"output/cast/{second.name}", first.name, f"input/{first.name}"):
        loaded, identity = run_node("LoadBank", encoder=subject.encoder, bank_name=name)
        assert torch.equal(loaded.bank.embeddings, subject.bank.embeddings)
        assert torch.equal(identity.references[0].pixels, subject.bank.detections[0].pixels)


def test_bank_paths_outside_their_directories_are_rejected(run_node, root_directory, subject):
    with pytest.raises(Exception, match="outside the output folder"):
        run_node("SaveBank", bank=subject, filename_prefix="../../escaped")
    run_node("SaveBank", bank=subject)
    outside = shutil.copy(
        next(root_directory.rglob("*.safetensors")), root_directory / "outside.safetensors"
    )
    for name in (str(outside), "../outside.safetensors", "output/../../outside.safetensors"):
        with pytest.raises(ValueError, match="bank_name is"):
            run_node("LoadBank", encoder=subject.encoder, bank_name=name)


def test_report_accepts_video_files_video_components_and_images(run_node, subject, tmp_path):
    api = importlib.import_module("comfy_api.latest")
    frames = torch.stack([render_reference_image(n) for n in (0, 0, 3, 3)])
    with open_video_writer(tmp_path / "a.mp4", 2, 80, 128) as write:
        write(frames)

    def measure_similarity(**source):
        plot, text = run_node("Report", identity=subject.identity, **source)
        assert plot.ndim == 4
        return json.loads(text)["over_time"]["likeness"]

    file = api.InputImpl.VideoFromFile(str(tmp_path / "a.mp4"))
    in_memory = api.InputImpl.VideoFromComponents(api.Types.VideoComponents(frames, 2))
    expected = measure_similarity(images=frames, fps=2)
    assert expected[0] > expected[-1] + 0.2
    assert (
        measure_similarity(video=in_memory)
        == expected
        == pytest.approx(measure_similarity(video=file), abs=0.12)
    )
    assert measure_similarity(video=file.as_trimmed(1, 0.5)) == pytest.approx(
        expected[2:3], abs=0.12
    )
    with pytest.raises(ValueError, match="either video or images"):
        measure_similarity()


@pytest.mark.parametrize("file_name", ["cutout.png", "clipspace-painted-masked-1.png [input]"])
def test_load_image_mask_is_transparency_unless_painted(run_node, encoder, file_name):
    rendered = render_portrait(sample_character(random.Random(0)), "meadow")
    images, figure = rendered.frames.movedim(1, -1), (rendered.mask[:, 0] > 0.5).float()
    api_graph = {
        "loader": {"class_type": "LoadImage", "inputs": {"image": file_name}},
        NODE_ID: {"class_type": "TemporalIDEncode", "inputs": {"mask": ["loader", 1]}},
    }
    mask = 1 - figure if file_name == "cutout.png" else figure
    identity, _ = run_node(
        "Encode", api_graph=api_graph, encoder=[encoder], images=[images], mask=[mask]
    )
    (reference,) = identity.references
    assert torch.equal(reference.mask, figure[0].bool())
    assert len(reference.pixels[~reference.mask].unique(dim=0)) == 1
