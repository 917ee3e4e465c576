"""The long-video samplers."""

from typing import Any

import comfy.samplers
from comfy_api.latest import io

from ..core.memory.cast import create_cast
from ..core.memory.settings import AUTO_SETTINGS
from ..core.video.schedule import MAX_FPS, MAX_SECONDS
from ..core.video.writer import DEFAULT_QUALITY, QUALITIES, QUALITY_TOOLTIP
from . import sockets
from .backend.media import Footage
from .backend.sampling.graph import NodeGraph
from .backend.sampling.job import JobInputs
from .backend.sampling.long_video import sample_long_video
from .backend.sampling.prompts import encode_schedule
from .backend.sampling.stages import MAX_CFG, Stage, build_ksampler_stages, check_cfg

HIDDEN_INPUTS = [io.Hidden.dynprompt, io.Hidden.unique_id]


def _build_latent_input() -> io.Input:
    return io.Latent.Input(
        "latent_image",
        tooltip="The latent of a short clip, which sets one window's size and length: 81 frames "
        "for Wan. It may be longer if window_frames is set.",
    )


def build_ksampler_inputs() -> list[io.Input]:
    return [
        io.Model.Input("model", tooltip="A Wan, LTX, HunyuanVideo or MiniMax H3 model."),
        io.Conditioning.Input(
            "positive",
            tooltip="The conditioning for every window. If prompts is connected, each shot's text "
            "replaces its text.",
        ),
        io.Conditioning.Input(
            "negative", optional=True, tooltip="What to avoid. Not needed at cfg 1."
        ),
        _build_latent_input(),
        io.Int.Input(
            "seed",
            default=0,
            min=0,
            max=2**64 - 1,
            # A new seed after a crash would leave the saved windows unused.
            control_after_generate=io.ControlAfterGenerate.fixed,
            tooltip="The noise seed. Keep it fixed so that saved windows can be reused.",
        ),
        io.Int.Input("steps", default=20, min=1, max=10000, tooltip="Denoising steps per window."),
        io.Float.Input(
            "cfg", default=5.0, min=0.0, max=MAX_CFG, step=0.1, tooltip="As in KSampler."
        ),
        io.Combo.Input(
            "sampler_name",
            options=comfy.samplers.KSampler.SAMPLERS,
            tooltip="As in KSampler.",
        ),
        io.Combo.Input(
            "scheduler",
            options=comfy.samplers.KSampler.SCHEDULERS,
            tooltip="As in KSampler.",
        ),
        io.Model.Input(
            "low_noise_model",
            optional=True,
            tooltip="Wan 2.2's low-noise expert, which runs from switch_step on.",
        ),
        io.Int.Input(
            "switch_step",
            default=0,
            min=0,
            max=10000,
            tooltip="The step at which low_noise_model starts. 0 is half of steps.",
        ),
    ]


def read_ksampler_inputs(inputs: dict[str, Any]) -> list[Stage]:
    """Map the input ids of `build_ksampler_inputs` to stages."""
    models = [inputs["model"], inputs.get("low_noise_model")]
    return build_ksampler_stages(
        models=[model for model in models if model is not None],
        positive=inputs["positive"],
        negative=inputs.get("negative"),
        seed=inputs["seed"],
        step_count=inputs["steps"],
        cfg=inputs["cfg"],
        sampler_name=inputs["sampler_name"],
        scheduler=inputs["scheduler"],
        switch_step=inputs["switch_step"],
        denoise=inputs.get("denoise") or 1.0,
    )


def _run_sampler(stages: list[Stage], inputs: dict[str, Any], hidden: Any) -> io.NodeOutput:
    """Map the input ids that both samplers share to a job, and run it."""
    # A switch node may pass None to an optional input.
    inputs = {name: value for name, value in inputs.items() if value is not None}
    if "bank" in inputs and "cast" in inputs:
        raise ValueError(
            "bank and cast are both connected. Give that bank a Character node, add it to the "
            "cast, and disconnect bank."
        )
    cast = inputs.get("cast") or create_cast(inputs.get("bank"))
    descriptions = {x.name: x.description for x in cast if x.name}
    job_inputs = JobInputs(
        stages=stages,
        latent=inputs["latent_image"],
        vae=inputs["vae"],
        seconds=inputs["seconds"],
        fps=inputs["fps"],
        strength=inputs["strength"],
        cast=cast,
        settings=inputs.get("settings", AUTO_SETTINGS),
        overlap=inputs.get("overlap", 0),
        window_length=inputs.get("window_frames", 0),
        audio_vae=inputs.get("audio_vae"),
        shots=encode_schedule(inputs.get("prompts", ()), descriptions),
        footage=inputs.get("footage", Footage()),
        max_retries=inputs.get("retakes", 0),
        redo_text=inputs.get("redo", ""),
        pin_text=inputs.get("pin", ""),
        takes_text=inputs.get("takes", ""),
        part_text=inputs.get("part", ""),
        quality=inputs.get("quality", DEFAULT_QUALITY),
        color_correction=inputs.get("hold_colour", 1.0),
        uses_cache=inputs.get("resume", True),
        graph=NodeGraph(hidden.dynprompt, hidden.unique_id) if hidden.dynprompt else None,
    )
    return sample_long_video(job_inputs)


def _build_shared_inputs() -> list[io.Input]:
    return [
        io.Vae.Input("vae", tooltip="The model's video VAE."),
        io.Float.Input(
            "seconds",
            default=30.0,
            min=0.01,
            max=MAX_SECONDS,
            step=0.01,
            tooltip="The duration of the whole video. It is not used with Shot nodes or Footage's "
            "source, which set their own.",
        ),
        io.Float.Input(
            "fps",
            default=0.0,
            min=0.0,
            max=float(MAX_FPS),
            step=0.001,
            tooltip="Frames per second. 0 is the model's own rate: 16 for Wan.",
        ),
        sockets.build_strength_input(),
        sockets.Bank.Input(
            "bank",
            optional=True,
            tooltip="One character's memory bank. Without a bank or a cast, each window only "
            "continues the previous one.",
        ),
        sockets.build_settings_input(),
        io.Int.Input(
            "overlap",
            default=0,
            min=0,
            max=1024,
            optional=True,
            advanced=True,
            tooltip="Frames repeated from the previous window. 0 is a sixteenth of the window.",
        ),
        io.Vae.Input(
            "audio_vae", optional=True, tooltip="The audio VAE, for LTX-2 and MiniMax H3."
        ),
        sockets.Prompts.Input(
            "prompts", optional=True, tooltip="The shots, from Prompt Schedule or Shot nodes."
        ),
        sockets.Footage.Input(
            "footage",
            optional=True,
            tooltip="From Footage: a video to extend or refine, a control video, or a soundtrack.",
        ),
        io.Int.Input(
            "retakes",
            default=0,
            min=0,
            max=20,
            optional=True,
            tooltip="The maximum number of further attempts at a window that shows someone else. "
            "The best attempt is kept.",
        ),
        io.String.Input(
            "redo",
            default="",
            optional=True,
            tooltip="What to sample again with different noise: shot 2, shots 2-4, window 3, 12s "
            "or 10s-20s. Add =2, =3 and so on for further variations. The storyboard's Redo "
            "button fills it in.",
        ),
        io.Float.Input(
            "hold_colour",
            display_name="color_correction",
            default=1.0,
            min=0.0,
            max=1.0,
            step=0.05,
            optional=True,
            advanced=True,
            tooltip="The fraction of color and contrast drift within a shot that is removed.",
        ),
        io.Boolean.Input(
            "resume",
            default=True,
            optional=True,
            advanced=True,
            tooltip="Save each finished window, and reuse those whose inputs are unchanged.",
        ),
    ]


def _build_film_inputs() -> list[io.Input]:
    return [
        io.Int.Input(
            "window_frames",
            default=0,
            min=0,
            max=16384,
            optional=True,
            advanced=True,
            tooltip="Frames in each window. 0 is the length of latent_image. Set it when "
            "latent_image spans the whole video, for guides or a source video that run past the "
            "first window.",
        ),
        sockets.Cast.Input(
            "cast",
            optional=True,
            tooltip="From Character nodes, in place of bank. A shot reads only the banks of the "
            "characters that it names.",
        ),
        io.Combo.Input(
            "quality",
            options=list(QUALITIES),
            default=DEFAULT_QUALITY,
            optional=True,
            tooltip=QUALITY_TOOLTIP,
        ),
        io.String.Input(
            "pin",
            default="",
            optional=True,
            tooltip="Takes that other edits must not change, each as shot number=take id: "
            "2=1a2b3c4d. The storyboard's Pin button fills it in.",
        ),
        io.String.Input(
            "takes",
            default="",
            optional=True,
            tooltip="Shots to sample several times: 2=3 makes three takes of shot 2. The first is "
            "in the video, and the storyboard shows the others. It needs resume.",
        ),
        io.String.Input(
            "part",
            default="",
            optional=True,
            advanced=True,
            tooltip="2/3 generates only the second of three groups of scenes. temporal-id queue "
            "sets it to divide a film among servers.",
        ),
    ]


def validate_cfg(cfg: float | None, *, has_negative: bool) -> bool | str:
    """Check `cfg` when the job is queued. It is None there if it comes from another node."""
    try:
        if cfg is not None:
            check_cfg(cfg, has_negative=has_negative)
    except ValueError as error:
        return str(error)
    return True


def _build_outputs() -> list[io.Output]:
    return [
        io.Video.Output(display_name="video"),
        io.Latent.Output(display_name="latent"),
        sockets.Bank.Output(display_name="bank"),
        io.Audio.Output(display_name="audio"),
        sockets.Cast.Output(display_name="cast"),
        io.Video.Output(display_name="shot_videos", is_output_list=True),
        io.String.Output(display_name="plan"),
    ]


class Sampler(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="TemporalIDSampler",
            display_name="Long Video Sampler",
            category=sockets.CATEGORY,
            description="Replaces a KSampler, and generates a long video with "
            "consistent characters.",
            inputs=[
                *build_ksampler_inputs(),
                *_build_shared_inputs(),
                *_build_film_inputs(),
                io.Float.Input(
                    "denoise",
                    default=1.0,
                    min=0.01,
                    max=1.0,
                    step=0.01,
                    optional=True,
                    tooltip="As in KSampler. Lower it, to about 0.3, only for a second pass over "
                    "Footage's source.",
                ),
            ],
            outputs=_build_outputs(),
            hidden=HIDDEN_INPUTS,
            has_intermediate_output=True,
        )

    @classmethod
    def validate_inputs(cls, cfg: float | None = None, negative: Any = ...) -> bool | str:
        return validate_cfg(cfg, has_negative=negative is not ...)

    @classmethod
    def execute(cls, **inputs: Any) -> io.NodeOutput:
        return _run_sampler(read_ksampler_inputs(inputs), inputs, cls.hidden)


class SamplerCustom(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="TemporalIDSamplerCustom",
            display_name="Long Video Sampler (Custom)",
            category=sockets.CATEGORY,
            description="Replaces a SamplerCustomAdvanced, and generates a long video with "
            "consistent characters.",
            inputs=[
                io.Noise.Input("noise", tooltip="Each window's seed is derived from this one's."),
                io.Guider.Input(
                    "guider", tooltip="The model and its conditioning, from any guider node."
                ),
                io.Sampler.Input("sampler", tooltip="From KSamplerSelect or another sampler node."),
                io.Sigmas.Input("sigmas", tooltip="The noise schedule for each window."),
                _build_latent_input(),
                *_build_shared_inputs(),
                sockets.build_next_stage_input(),
                *_build_film_inputs(),
            ],
            outputs=_build_outputs(),
            hidden=HIDDEN_INPUTS,
            has_intermediate_output=True,
        )

    @classmethod
    def execute(cls, **inputs: Any) -> io.NodeOutput:
        stage = Stage(inputs["guider"], inputs["sampler"], inputs["sigmas"], inputs["noise"])
        return _run_sampler([stage, *(inputs.get("next_stage") or ())], inputs, cls.hidden)
