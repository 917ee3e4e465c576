"""The node that finds memory settings by trial."""

from typing import Any

from comfy_api.latest import io, ui

from ..core.memory.cast import create_cast
from ..core.memory.settings import AUTO_SETTINGS
from ..core.video.schedule import MAX_SECONDS
from . import sockets
from .backend.sampling.calibration import calibrate_job
from .backend.sampling.job import JobInputs
from .samplers import build_ksampler_inputs, read_ksampler_inputs, validate_cfg


class Calibrate(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="TemporalIDCalibrate",
            display_name="Calibrate Memory",
            category=sockets.CATEGORY,
            description="Samples short clips with 15 to 22 memory settings, and outputs those "
            "that keep the character best without losing motion.",
            inputs=[
                *build_ksampler_inputs(),
                io.Vae.Input("vae", tooltip="The model's video VAE."),
                sockets.Bank.Input("bank", tooltip="The character's memory bank."),
                io.Int.Input(
                    "clips",
                    default=3,
                    min=1,
                    max=64,
                    tooltip="Clips per trial. More reduce the variance.",
                ),
                io.Int.Input(
                    "windows",
                    default=1,
                    min=1,
                    max=16,
                    tooltip="Windows in each clip. Only the last is measured. With a start image, "
                    "use 2 or 3.",
                ),
                io.Float.Input(
                    "least_motion",
                    display_name="min_motion",
                    default=0.6,
                    min=0.0,
                    max=1.0,
                    step=0.05,
                    advanced=True,
                    tooltip="A trial is penalized if it has less than this fraction of the motion "
                    "of the clips without memory.",
                ),
                sockets.Settings.Input("settings", optional=True, tooltip="Settings to try first."),
                io.Vae.Input(
                    "audio_vae", optional=True, tooltip="The audio VAE, for LTX-2 and MiniMax H3."
                ),
            ],
            outputs=[
                sockets.Settings.Output(display_name="settings"),
                io.Image.Output(display_name="plot"),
                io.String.Output(display_name="table"),
            ],
            is_output_node=True,
        )

    @classmethod
    def validate_inputs(cls, cfg: float | None = None, negative: Any = ...) -> bool | str:
        return validate_cfg(cfg, has_negative=negative is not ...)

    @classmethod
    def execute(cls, **inputs: Any) -> io.NodeOutput:
        job_inputs = JobInputs(
            stages=read_ksampler_inputs(inputs),
            latent=inputs["latent_image"],
            vae=inputs["vae"],
            seconds=MAX_SECONDS,
            cast=create_cast(inputs["bank"]),
            settings=inputs.get("settings") or AUTO_SETTINGS,
            audio_vae=inputs.get("audio_vae"),
        )
        result = calibrate_job(
            job_inputs, inputs["clips"], inputs["windows"], inputs["least_motion"]
        )
        plot, table = result.plot()[None], result.format_table()
        preview = ui.PreviewImage(plot, cls=cls).as_dict() | {"text": [table]}
        return io.NodeOutput(result.best.settings, plot, table, ui=preview)
