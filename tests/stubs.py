"""Small generated models in the formats of the real ones, whose weights CI cannot download."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from temporal_id.core.identity.alignment import crop_aligned_faces
from temporal_id.core.identity.faces import FaceModel


def _write_recognizer(path, faces=None, batch="batch"):
    """Write a template matcher: the crop's band-passed center, less the top components of `faces`.

    It matches copies of one photograph and rejects other faces, but matches no second photograph.
    """
    from onnx import TensorProto, helper, numpy_helper, save

    offsets = torch.arange(-10.0, 11)
    narrow, wide = (torch.softmax(-(offsets**2) / (2 * sigma**2), 0) for sigma in (2, 6))
    band = (narrow.outer(narrow) - wide.outer(wide)).expand(1, 3, 21, 21)
    center_mask = torch.zeros(23, 23)
    center_mask[5:, 4:-4] = 1
    projection = torch.eye(23 * 23)[:, center_mask.flatten() > 0]
    if faces is not None:
        features = F.conv2d(faces.permute(0, 3, 1, 2), band, stride=4).flatten(1) @ projection
        common_components = torch.linalg.svd(F.normalize(features), full_matrices=False).Vh[:4]
        projection -= projection @ common_components.T @ common_components
    weights = {"band": band, "projection": projection}
    graph = helper.make_graph(
        [
            helper.make_node("Conv", ["crops", "band"], ["edges"], strides=[4, 4]),
            helper.make_node("Flatten", ["edges"], ["flat"]),
            helper.make_node("MatMul", ["flat", "projection"], ["embedding"]),
        ],
        "recognizer",
        [helper.make_tensor_value_info("crops", TensorProto.FLOAT, [batch, 3, 112, 112])],
        [
            helper.make_tensor_value_info(
                "embedding", TensorProto.FLOAT, [batch, projection.shape[1]]
            )
        ],
        [numpy_helper.from_array(x.contiguous().numpy(), name) for name, x in weights.items()],
    )
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8), path)


def write_face_pack(directory, group):
    directory.mkdir(parents=True)
    shutil.copy(Path(os.environ["TEMPORAL_ID_FACES"], "det_scrfd.onnx"), directory)
    _write_recognizer(directory / "templates.onnx")
    landmarks = torch.stack([face.landmarks for face in FaceModel(directory).detect_faces(group)])
    faces = torch.cat([crop_aligned_faces(group[None], points[None]) for points in landmarks])
    _write_recognizer(directory / "templates.onnx", faces)
    return directory


@pytest.fixture(scope="session")
def write_recognizer():
    return _write_recognizer


@pytest.fixture(scope="session")
def face_pack(tmp_path_factory, photographs):
    """A real detector and the stub recognizer."""
    return write_face_pack(tmp_path_factory.mktemp("insightface") / "standin", photographs["group"])


@pytest.fixture(scope="session")
def face_encoder(encoder, face_pack):
    return replace(encoder, faces=FaceModel(face_pack))


@pytest.fixture(scope="session")
def open_clip_directory(tmp_path_factory):
    """An open_clip model of three narrow blocks, with random weights."""
    import open_clip

    directory = tmp_path_factory.mktemp("open_clip")
    config = {
        "embed_dim": 16,
        "quick_gelu": True,
        "vision_cfg": {"image_size": 56, "patch_size": 14, "width": 64, "layers": 3},
        "text_cfg": {"vocab_size": 8, "width": 8, "heads": 1, "layers": 1},
    }
    (directory / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    torch.manual_seed(0)
    save_file(open_clip.CLIP(**config).state_dict(), directory / "open_clip_model.safetensors")
    return directory
