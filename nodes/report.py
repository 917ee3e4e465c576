"""The node that measures a finished video."""

from typing import Any

from comfy_api.latest import io, ui
from torch import Tensor

from ..core.evaluation.cast_report import CastReport
from ..core.evaluation.metrics import DEFAULT_SAMPLE_RATE
from ..core.evaluation.shot_list import ShotList
from ..core.identity.encoder import Identity, IdentityEncoder
from ..core.identity.matching import Gallery
from ..core.memory.bank import Subject
from ..core.memory.cast import Cast
from ..core.video.sources import TensorSource
from . import sockets
from .backend.media import create_source, stream_frames


def _build_galleries(
    identity: Identity | None, bank: Subject | None, cast: Cast | None
) -> tuple[IdentityEncoder, dict[str, Gallery]]:
    """Return the encoder and the galleries, by name, of the one input that is connected."""
    if identity and not (bank or cast):
        return identity.encoder, {"": Gallery(identity.references)}
    if bank and not (identity or cast):
        return bank.encoder, {"": bank.bank.gallery}
    if cast and not (identity or bank):
        return cast[0].subject.encoder, {x.name: x.subject.bank.gallery for x in cast}
    raise ValueError("Connect exactly one of identity, bank and cast.")


class ReportNode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="TemporalIDReport",
            display_name="Identity Report",
            category=sockets.CATEGORY,
            description="Reports where a video shows each character, nobody or someone else, "
            "with its identity similarity, motion and worst frames.",
            inputs=[
                sockets.Identity.Input(
                    "identity",
                    optional=True,
                    tooltip="From Encode Identity. Or connect bank or cast.",
                ),
                io.Video.Input(
                    "video",
                    optional=True,
                    tooltip="The video to score, from any tool and of any length.",
                ),
                io.Image.Input("images", optional=True, tooltip="Frames, instead of a video."),
                io.Float.Input(
                    "fps",
                    default=16.0,
                    min=0.01,
                    max=1000.0,
                    optional=True,
                    tooltip="The frame rate of images. A video has its own.",
                ),
                io.Float.Input(
                    "looks_per_second",
                    display_name="samples_per_second",
                    default=DEFAULT_SAMPLE_RATE,
                    min=0.01,
                    max=1000.0,
                    optional=True,
                    advanced=True,
                    tooltip="Frames scored per second. Compare only reports with equal rates.",
                ),
                sockets.Bank.Input(
                    "bank",
                    optional=True,
                    tooltip="Instead of identity. Its written anchors help to identify the "
                    "character, but scores are against its references only.",
                ),
                sockets.Cast.Input(
                    "cast",
                    optional=True,
                    tooltip="Instead of identity. Each character gets its own verdicts and chart.",
                ),
                io.String.Input(
                    "plan",
                    optional=True,
                    force_input=True,
                    tooltip="The sampler's plan. Each character is then judged only in the shots "
                    "that name it, and cuts do not count as motion.",
                ),
            ],
            outputs=[io.Image.Output(display_name="plot"), io.String.Output(display_name="json")],
            is_output_node=True,
        )

    @classmethod
    def execute(
        cls,
        identity: Identity | None = None,
        video: Any | None = None,
        images: Tensor | None = None,
        fps: float = 16.0,
        looks_per_second: float = DEFAULT_SAMPLE_RATE,
        bank: Subject | None = None,
        cast: Cast | None = None,
        plan: str | None = None,
    ) -> io.NodeOutput:
        encoder, galleries = _build_galleries(identity, bank, cast)
        if (video is None) == (images is None):
            raise ValueError("Connect either video or images, and not both.")
        source = (
            create_source(video, "video") if images is None else TensorSource(images, fps, "images")
        )
        shot_list = ShotList.from_plan(plan) if plan else None
        if shot_list:
            shot_list.check_inputs(galleries, source.estimate_duration())
        frames = stream_frames(source)
        report = CastReport.from_frames(encoder, galleries, frames, looks_per_second, shot_list)
        plot, json_text = report.plot()[None], report.to_json()
        # API clients parse the first text as JSON.
        texts = [json_text, report.format_summary()]
        return io.NodeOutput(
            plot, json_text, ui=ui.PreviewImage(plot, cls=cls).as_dict() | {"text": texts}
        )
