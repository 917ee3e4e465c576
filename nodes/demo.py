"""The node that loads the embedded demo."""

from comfy_api.latest import io

from . import sockets


class DemoModel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="TemporalIDDemoModel",
            display_name="Demo Model",
            category=sockets.CATEGORY,
            description="Loads a small Wan model that generates cartoons at 128x80, 21 frames per "
            "window, on any CPU. Also outputs a character's reference image and an empty latent.",
            inputs=[
                io.Int.Input(
                    "character",
                    default=0,
                    min=0,
                    max=2**31 - 1,
                    optional=True,
                    tooltip="The seed of the character in the reference image.",
                )
            ],
            outputs=[
                io.Model.Output(display_name="model"),
                io.Clip.Output(display_name="clip"),
                io.Vae.Output(display_name="vae"),
                io.Image.Output(display_name="picture"),
                io.Latent.Output(
                    display_name="latent", tooltip="One empty window, for a sampler's latent_image."
                ),
            ],
        )

    @classmethod
    def execute(cls, character: int = 0) -> io.NodeOutput:
        # Imported lazily: the renderer computes its backgrounds at import time.
        from ..demo.world.references import render_reference_image
        from .backend.demo import DemoClip, DemoVaeWrapper, create_empty_latent, load_model

        image = render_reference_image(character)[None]
        latent = create_empty_latent()
        return io.NodeOutput(load_model(), DemoClip(), DemoVaeWrapper(), image, latent)
