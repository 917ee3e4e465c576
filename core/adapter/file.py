"""The adapter's file format, and the mapping between its keys and the code's names."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from ..serialization import FileFormat
from .adapter import Adapter, AdapterConfig
from .onnx_module import Layer, OnnxModule

FORMAT = FileFormat(kind="adapter", version=1)
# From each key of the file's "design" field to its AdapterConfig attribute.
CONFIG_KEYS = {
    "base_model": "base_model",
    "base_depth": "base_block_count",
    "base_width": "base_hidden_size",
    "semantic_model": "semantic_model",
    "semantic_width": "semantic_hidden_size",
    "face_model": "face_model",
    "width": "hidden_size",
}
BACKBONE_PREFIX = "encoder.detail.trunk.weights."
# From the prefix of a state dict's key to the one in adapter files and checkpoints, if it differs.
TENSOR_PREFIXES = {
    "encoder.detail.backbone.weights.": BACKBONE_PREFIX,
    "encoder.detail.position_embedding": "encoder.detail.places",
}


def _get_file_key(name: str) -> str:
    for prefix, file_prefix in TENSOR_PREFIXES.items():
        if name.startswith(prefix):
            return file_prefix + name.removeprefix(prefix)
    return name


def export_weights(adapter: Adapter) -> dict[str, Tensor]:
    """Return the state dict under its file keys."""
    return {_get_file_key(name): tensor for name, tensor in adapter.state_dict().items()}


def import_weights(adapter: Adapter, tensors: Mapping[str, Tensor]) -> None:
    """Load a state dict that is under its file keys."""
    names = {_get_file_key(name): name for name in adapter.state_dict()}
    adapter.load_state_dict({names.get(key, key): tensor for key, tensor in tensors.items()})


def save_adapter(adapter: Adapter, path: Path, steps: int) -> None:
    config = {key: getattr(adapter.config, name) for key, name in CONFIG_KEYS.items()}
    detail = None
    if adapter.encoder.detail:
        backbone = adapter.encoder.detail.backbone
        detail = {
            "layers": backbone.layers,
            "side": backbone.input_size,
            "levels": backbone.input_range,
        }
    # The backbone's batch norm variances can lie outside float16's range.
    tensors = {
        key: tensor if key.startswith(BACKBONE_PREFIX) else tensor.half()
        for key, tensor in export_weights(adapter).items()
    }
    FORMAT.save(path, tensors, {"design": config, "steps": steps, "detail": detail})


def load_adapter(path: Path) -> Adapter:
    """Return the adapter on the CPU, in float32."""
    tensors, fields = FORMAT.load(path)
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise FORMAT.build_corruption_error(path, "some weights are NaN or infinite")
    try:
        config = AdapterConfig(**{name: fields["design"][key] for key, name in CONFIG_KEYS.items()})
        backbone = None
        if detail := fields["detail"]:
            # OnnxModule keeps only the weights that its layers name.
            weights = {key.removeprefix(BACKBONE_PREFIX): x for key, x in tensors.items()}
            layers = [Layer(*layer) for layer in detail["layers"]]
            backbone = OnnxModule(layers, weights, detail["side"], detail["levels"])
        # Initialization must not advance the global RNG, which a sampler may use next.
        with torch.random.fork_rng([]):
            adapter = Adapter(config, tensors["signature"].float(), backbone)
        import_weights(adapter, tensors)
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise FORMAT.build_corruption_error(path, "its weights do not match its config") from error
    return adapter.eval().requires_grad_(False)
