"""Finds identity models in ComfyUI's directories, and lets ComfyUI manage their memory."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import comfy.model_management
import comfy.model_patcher
import folder_paths
from torch import Tensor, nn

from ...core.identity.clip import Clip, ClipFeatures, OpenClip
from ...core.identity.detector import DEFAULT_DETECTOR, ObjectDetector
from ...core.identity.dino import DEFAULT_MODEL, Dinov2
from ...core.identity.encoder import IdentityEncoder
from ...core.identity.faces import FaceModel, download_auraface, find_face_packs
from ...core.identity.naming import compute_model_name
from ...core.identity.runtime import HostedModel, ModelRuntime
from ...core.identity.segmenter import DEFAULT_SEGMENTER, Segmenter

NONE = "none"
AURAFACE = "fal/AuraFace-v1 (download)"
PAPER_CLIP = "open_clip ViT-L/14 (download)"


for _name in ("dinov2", "insightface", "detr", "sam2"):
    folder_paths.add_model_folder_path(_name, str(Path(folder_paths.models_dir, _name)))


def _get_roots(category: str) -> list[Path]:
    return [Path(root) for root in folder_paths.get_folder_paths(category)]


def _find_model_directories(file_name: str, category: str) -> dict[str, Path]:
    files = sorted(file for root in _get_roots(category) for file in root.glob(f"*/{file_name}"))
    return {file.parent.name: file.parent for file in files}


def list_semantic_models() -> dict[str, str | Path]:
    """Return the directory or Hub name of each of the widget's choices."""
    return {
        f"{DEFAULT_MODEL} (download)": DEFAULT_MODEL,
        **_find_model_directories("config.json", "dinov2"),
    }


def list_detectors() -> dict[str, str | Path]:
    """A local model comes first, and so is the default."""
    local = _find_model_directories("config.json", "detr")
    return {**local, f"{DEFAULT_DETECTOR} (download)": DEFAULT_DETECTOR}


def list_segmenters() -> dict[str, str | Path]:
    """A local model comes first, and so is the default."""
    local = _find_model_directories("config.json", "sam2")
    return {**local, f"{DEFAULT_SEGMENTER} (download)": DEFAULT_SEGMENTER}


def list_face_models() -> dict[str, Path | None]:
    """Include insightface's own downloads. An earlier directory takes precedence."""
    roots = [*_get_roots("insightface"), Path.home() / ".insightface"]
    packs = {name: pack for root in reversed(roots) for name, pack in find_face_packs(root).items()}
    return {NONE: None, **dict(sorted(packs.items())), AURAFACE: None}


def list_clip_models() -> dict[str, Path | None]:
    return {
        NONE: None,
        **_find_model_directories("open_clip_config.json", "clip_vision"),
        PAPER_CLIP: None,
    }


def resolve_option[Choice](widget: str, name: str, choices: Mapping[str, Choice]) -> Choice:
    """A name from a workflow is looked up, and never becomes part of a path."""
    if name not in choices:
        raise ValueError(f"{widget} is {name!r}, which is not there. Refresh, and choose again.")
    return choices[name]


def load_encoder(
    semantic_model: str,
    face_model: str,
    clip_model: str,
    clip_vision: Any | None,
    detector_model: str,
    segmenter_model: str,
) -> IdentityEncoder:
    detector = resolve_option("detector_model", detector_model, list_detectors())
    segmenter = resolve_option("segmenter_model", segmenter_model, list_segmenters())
    dino = resolve_option("semantic_model", semantic_model, list_semantic_models())
    pack = resolve_option("face_model", face_model, list_face_models())
    clip_directory = resolve_option("clip_model", clip_model, list_clip_models())
    clip = None if clip_vision is None else _wrap_clip_vision(clip_vision)
    if clip_model != NONE:
        if clip:
            raise ValueError(f"clip_model is {clip_model!r} and clip_vision is connected. Use one.")
        _register_model(model := OpenClip(clip_directory))
        clip = Clip(model.name, model)
    faces = None if face_model == NONE else FaceModel(pack or download_auraface())
    runtime = ModelRuntime(comfy.model_management.get_torch_device(), _register_model)
    return IdentityEncoder(
        Dinov2(str(dino), runtime),
        ObjectDetector(str(detector), runtime),
        Segmenter(str(segmenter), runtime),
        faces,
        clip,
    )


def _register_model(module: HostedModel | OpenClip) -> None:
    """Load `module` to the device when it is called. ComfyUI offloads it when memory is short."""
    device = comfy.model_management.get_torch_device()
    # The patcher does not hold `module`, whose hook holds it, so dropping the encoder frees both.
    patcher = comfy.model_patcher.ModelPatcher(
        nn.ModuleList([module.model]),
        device,
        comfy.model_management.unet_offload_device(),
    )

    def load_to_device(module: nn.Module, _: object) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()
        if any(weight.device != device for weight in module.parameters()):
            comfy.model_management.load_models_gpu([patcher], force_full_load=True)

    module.register_forward_pre_hook(load_to_device)


def _wrap_clip_vision(clip_vision: Any) -> Clip:
    def encode_image(image: Tensor) -> ClipFeatures:
        output = clip_vision.encode_image(image[None])
        return ClipFeatures(
            output.penultimate_hidden_states[0].float().cpu(), output.image_embeds[0].float().cpu()
        )

    weights = clip_vision.get_sd().items()
    patches = next(x for name, x in weights if "patch_embed" in name and name.endswith("weight"))
    return Clip(compute_model_name("clip", patches), encode_image)
