"""Nodes that add to a long-video job: a further stage, and the user's own footage."""

from typing import Any

from comfy_api.latest import io

from . import sockets
from .backend import media
from .backend.sampling import stages


class Stage(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="TemporalIDStage",
            display_name="Sampler Stage",
            category=sockets.CATEGORY,
            description="A further sampler for every window: a second expert, or an upscale.",
            inputs=[
                io.Guider.Input("guider", tooltip="This stage's model and prompt."),
                io.Sampler.Input("sampler", tooltip="From KSamplerSelect or another sampler node."),
                io.Sigmas.Input("sigmas", tooltip="This stage's part of the noise schedule."),
                io.Noise.Input(
                    "noise",
                    optional=True,
                    tooltip="With noise, the previous stage's result is noised again. "
                    "Without, denoising continues from its last sigma.",
                ),
                io.LatentUpscaleModel.Input(
                    "upscale_model",
                    optional=True,
                    tooltip="An LTX or MiniMax H3 latent upscaler, which runs before this stage "
                    "samples. It needs noise.",
                ),
                sockets.build_next_stage_input(),
                io.Image.Input(
                    "start_image",
                    optional=True,
                    tooltip="The video's first frame, to encode again at this stage's size.",
                ),
                *(
                    io.Int.Input(
                        name,
                        default=0,
                        min=0,
                        max=16384,
                        step=32,
                        optional=True,
                        tooltip=f"The {name} after H3's upscaler. 0 is that of this stage's "
                        "keyframes, or else 1.5 times the previous stage's.",
                    )
                    for name in ("width", "height")
                ),
            ],
            outputs=[sockets.Stage.Output(display_name="stage")],
        )

    @classmethod
    def execute(cls, **inputs: Any) -> io.NodeOutput:
        stage = stages.Stage(
            guider=inputs["guider"],
            sampler=inputs["sampler"],
            sigmas=inputs["sigmas"],
            noise=inputs.get("noise"),
            upscale_model=inputs.get("upscale_model"),
            start_image=inputs.get("start_image"),
            width=inputs.get("width", 0),
            height=inputs.get("height", 0),
        )
        return io.NodeOutput([stage, *(inputs.get("next_stage") or ())])


class Footage(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        videos = {
            "extend": "The output starts with this video, and continues from its last frames.",
            "control_video": "For VACE: pose, depth or the like, for the whole video.",
            "control_masks": "For VACE: white where the control video is regenerated.",
        }
        return io.Schema(
            node_id="TemporalIDFootage",
            display_name="Footage",
            category=sockets.CATEGORY,
            description="Gives a long-video sampler a video to extend or refine, a control video, "
            "or a soundtrack.",
            inputs=[
                *(io.Video.Input(name, optional=True, tooltip=tip) for name, tip in videos.items()),
                io.Audio.Input(
                    "audio",
                    optional=True,
                    tooltip="The soundtrack, from the start. It conditions LTX-2 and H3.",
                ),
                io.Video.Input(
                    "source",
                    optional=True,
                    tooltip="A video to refine at the size of the sampler's latent_image. Set the "
                    "sampler's denoise to about 0.3. The output keeps the source's length, frame "
                    "rate, cuts and audio.",
                ),
            ],
            outputs=[sockets.Footage.Output(display_name="footage")],
        )

    @classmethod
    def execute(
        cls,
        extend: Any | None = None,
        control_video: Any | None = None,
        control_masks: Any | None = None,
        audio: dict[str, Any] | None = None,
        source: Any | None = None,
    ) -> io.NodeOutput:
        return io.NodeOutput(
            media.build_footage(extend, control_video, control_masks, audio, source)
        )
