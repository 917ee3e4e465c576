"""The node that applies a trained adapter."""

from typing import Any

from comfy_api.latest import io

from ..core.adapter.file import load_adapter
from ..core.identity.encoder import Identity
from . import sockets
from .backend.patches.adapter import apply_adapter, get_adapter_path, list_adapter_names


class ApplyAdapter(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="TemporalIDApplyAdapter",
            display_name="Apply Adapter",
            category=sockets.CATEGORY,
            description="Conditions a Wan model on a character through a trained adapter.",
            inputs=[
                io.Model.Input("model", tooltip="The adapter's base model, or a fine-tune of it."),
                sockets.Identity.Input("identity", tooltip="The character, from Encode Identity."),
                io.Combo.Input(
                    "adapter_name",
                    options=list_adapter_names(),
                    tooltip="A file from `temporal-id train`, in models/temporal_id/adapters.",
                ),
                io.Float.Input(
                    "strength",
                    default=1.0,
                    min=0.0,
                    max=4.0,
                    step=0.05,
                    tooltip="The weight of the adapter's output: 1 is as trained, and 0 disables "
                    "it.",
                ),
            ],
            outputs=[io.Model.Output(display_name="model")],
        )

    @classmethod
    def fingerprint_inputs(cls, adapter_name: str | None = None, **_: Any) -> int | None:
        # Training overwrites the file at every save.
        return get_adapter_path(adapter_name).stat().st_mtime_ns if adapter_name else None

    @classmethod
    def execute(
        cls, model: Any, identity: Identity, adapter_name: str, strength: float
    ) -> io.NodeOutput:
        adapter = load_adapter(get_adapter_path(adapter_name))
        return io.NodeOutput(apply_adapter(model, adapter, identity, strength))
