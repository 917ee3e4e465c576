"""The node that decodes a sampler's LATENT scene by scene."""

from typing import Any

from comfy_api.latest import io

from . import sockets
from .backend.sampling.master import decode_film


class Decode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="TemporalIDDecode",
            display_name="Decode Film",
            category=sockets.CATEGORY,
            description="Decodes a long-video sampler's latent one scene at a time. VAE Decode "
            "would blend the frames around each cut, and add frames there.",
            inputs=[
                io.Latent.Input("samples", tooltip="A long-video sampler's latent output."),
                io.Vae.Input("vae", tooltip="The model's video VAE."),
            ],
            outputs=[
                io.Image.Output(display_name="images", tooltip="All generated frames, in order.")
            ],
        )

    @classmethod
    def execute(cls, samples: dict[str, Any], vae: Any) -> io.NodeOutput:
        return io.NodeOutput(decode_film(samples, vae))
