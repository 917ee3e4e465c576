"""Loads the models that detect and embed a character."""

from pathlib import Path

import torch

from ..core.identity.clip import PAPERS_WEIGHTS, Clip, OpenClip
from ..core.identity.dino import DEFAULT_MODEL, Dinov2
from ..core.identity.encoder import IdentityEncoder
from ..core.identity.faces import FaceModel, face_packs


def get_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def load_encoder(
    name: str | None = None, face_model: Path | None = None, clip: str | None = None
) -> IdentityEncoder:
    """`name` is a DINOv2 directory or Hub name, and `clip` an open_clip directory or "openai"."""
    device = get_device()
    faces = None
    if face_model is not None:
        faces = FaceModel(face_packs(face_model).get(face_model.name, face_model))
    clip_encoder = None
    if clip is not None:
        model = OpenClip(None if clip == PAPERS_WEIGHTS else Path(clip)).to(device)
        clip_encoder = Clip(model.name, model)
    dino = Dinov2(name or DEFAULT_MODEL, device).to(device)
    return IdentityEncoder(dino, faces=faces, clip=clip_encoder)
