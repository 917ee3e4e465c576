"""The bank's file format, which any video model and any identity encoder can use."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..identity.detection import Detection
from ..identity.embedding import embed_subject
from ..identity.encoder import IdentityEncoder
from ..identity.faces import Face
from ..serialization import FileFormat
from .bank import Anchor, MemoryBank, check_budget

FORMAT = FileFormat("bank", 2)
# Version 1 files also hold DINOv2's features. Loading ignores them, and computes its own.
# Each anchor's file keys, with their dtype and axes. An axis is a length, or the name of one.
TENSOR_SCHEMA: dict[str, tuple[torch.dtype, tuple[int | str, ...]]] = {
    "pixels": (torch.uint8, ("y", "x", 3)),
    "mask": (torch.bool, ("y", "x")),
    "face.corners": (torch.float32, (2, 2)),
    "face.landmarks": (torch.float32, (5, 2)),
    "face.score": (torch.float64, ()),
    "face.embedding": (torch.float32, ("face",)),
}
MAX_MAGNITUDE = 1e5


def _pack_detection(detection: Detection) -> dict[str, Tensor]:
    # An anchor that was loaded from version 1 still has its background.
    tensors = {"pixels": detection.remove_background().pixels, "mask": detection.mask}
    if face := detection.face:
        tensors |= {
            "face.corners": face.corners,
            "face.landmarks": face.landmarks,
            "face.score": torch.tensor(face.score, dtype=torch.float64),
            "face.embedding": face.embedding,
        }
    return tensors


def _unpack_face(tensors: Mapping[str, Tensor]) -> Face | None:
    if not any(key.startswith("face.") for key in tensors):
        return None
    return Face(
        corners=tensors["face.corners"],
        landmarks=tensors["face.landmarks"],
        score=float(tensors["face.score"]),
        embedding=tensors["face.embedding"],
    )


def pack_bank(bank: MemoryBank) -> tuple[dict[str, Tensor], dict[str, Any]]:
    tensors = {
        f"{index}.{key}": tensor
        for index, detection in enumerate(bank.detections)
        for key, tensor in _pack_detection(detection).items()
    }
    fields = {
        "encoder": bank.encoder_name,
        "threshold": bank.threshold,
        "budget": bank.budget,
        "entropies": [anchor.entropy for anchor in bank.anchors],
    }
    return tensors, fields


def save_bank(bank: MemoryBank, path: Path) -> None:
    FORMAT.save(path, *pack_bank(bank))


def load_bank(path: Path, encoder: IdentityEncoder) -> MemoryBank:
    """If another encoder wrote the file, `encoder` detects and embeds the faces again."""
    tensors, fields = FORMAT.load(path)
    try:
        is_same_encoder = fields["encoder"] == encoder.name
        threshold, budget = float(fields["threshold"]), int(fields["budget"])
        check_budget(budget, len(fields["entropies"]))
        lengths = {"face": encoder.faces.embedding_size if encoder.faces else 0}
        entropies = [None if x is None else float(x) for x in fields["entropies"]]
        stored = []
        for index in range(len(entropies)):
            anchor_tensors = {
                k: tensors[f"{index}.{k}"] for k in TENSOR_SCHEMA if f"{index}.{k}" in tensors
            }
            _check_tensors(anchor_tensors, lengths if is_same_encoder else {})
            stored.append(
                (anchor_tensors["pixels"], anchor_tensors["mask"], _unpack_face(anchor_tensors))
            )
        numbers = [threshold, *(entropy or 0 for entropy in entropies)]
        if None not in entropies or not all(map(math.isfinite, numbers)):
            raise ValueError("its list of anchors is invalid")
    except KeyError as error:
        raise FORMAT.build_corruption_error(path, f"{error} is missing") from error
    except (ValueError, TypeError, OverflowError) as error:
        raise FORMAT.build_corruption_error(path, error) from error
    anchors = []
    for (pixels, mask, face), entropy in zip(stored, entropies, strict=True):
        if is_same_encoder:
            detection = embed_subject(encoder.semantic, pixels / 255, mask, face)
        else:
            detection = encoder.reencode_detection(pixels, mask)
        anchors.append(Anchor(detection, entropy))
    return MemoryBank(tuple(anchors), encoder.name, encoder.distance_scale, threshold, budget)


def _check_tensors(tensors: Mapping[str, Tensor], known_lengths: Mapping[str, int]) -> None:
    lengths = dict(known_lengths)
    for key, tensor in tensors.items():
        dtype, axes = TENSOR_SCHEMA[key]
        expected_shape = tuple(
            lengths.setdefault(axis, length) if isinstance(axis, str) else axis
            for axis, length in zip(axes, tensor.shape, strict=False)
        )
        if (tensor.dtype, tensor.ndim, tensor.shape) != (dtype, len(axes), expected_shape):
            raise ValueError(f"an anchor's {key} is {tensor.dtype} {list(tensor.shape)}")
        if tensor.is_floating_point() and not (tensor.abs() < MAX_MAGNITUDE).all():
            raise ValueError(f"an anchor's {key} is out of range")
    mask = tensors["mask"].view(torch.uint8)
    if not (mask.numel() and mask.max() == 1):
        raise ValueError("an anchor's mask marks no subject")
