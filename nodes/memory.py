"""Nodes that set how a model reads the memory."""

from dataclasses import replace
from typing import Any, get_args

from comfy_api.latest import io

from ..core.memory.bank import Subject
from ..core.memory.settings import AUTO, AUTO_SETTINGS, Capture, MemorySettings
from . import sockets
from .backend.patches.memory import apply_memory

DEFAULTS = AUTO_SETTINGS
AUTO_NOTE = " -1 is the default for the model's family."


def _build_top_k_input(note: str = "") -> io.Input:
    return io.Int.Input(
        "top_k",
        default=DEFAULTS.top_k,
        min=0,
        max=4096,
        tooltip=f"Memory tokens that each video token reads. 0 reads all, and is fastest.{note}",
    )


def _build_fraction_input(name: str, tooltip: str, **options: bool) -> io.Input:
    default = getattr(DEFAULTS, name)
    tooltip += AUTO_NOTE * (default == AUTO)
    return io.Float.Input(
        name,
        default=default,
        min=min(default, 0.0),
        max=1.0,
        step=0.005,
        tooltip=tooltip,
        **options,
    )


class ApplyMemory(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="TemporalIDApplyMemory",
            display_name="Apply Memory",
            category=sockets.CATEGORY,
            description="Patches a model so that it attends to a memory bank under any stock "
            "sampler.",
            inputs=[
                io.Model.Input("model", tooltip="A Wan, LTX, HunyuanVideo or MiniMax H3 model."),
                io.Vae.Input("vae", tooltip="The model's VAE, to encode the bank's images."),
                sockets.Bank.Input("bank", tooltip="The character's memory bank. It is only read."),
                sockets.build_strength_input(),
                _build_top_k_input(" Connected settings override it."),
                sockets.build_settings_input(),
            ],
            outputs=[io.Model.Output(display_name="model")],
        )

    @classmethod
    def execute(
        cls,
        model: Any,
        vae: Any,
        bank: Subject,
        strength: float,
        top_k: int,
        settings: MemorySettings | None = None,
    ) -> io.NodeOutput:
        settings = settings or replace(DEFAULTS, top_k=top_k)
        return io.NodeOutput(apply_memory(model, vae, bank.bank, strength, settings))


class Settings(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="TemporalIDMemorySettings",
            display_name="Memory Settings",
            category=sockets.CATEGORY,
            description="Sets where, when and how strongly the model attends to a memory bank.",
            inputs=[
                io.Combo.Input(
                    "capture",
                    options=list(get_args(Capture)),
                    default=DEFAULTS.capture,
                    tooltip="How each anchor (stored image) is run through the model. faint: "
                    "once, at the timestep of sigma 0.5. clean: once, at sigma 0. noised: at "
                    "every step's sigma, which costs more time and RAM.",
                ),
                _build_top_k_input(),
                _build_fraction_input(
                    "first_block",
                    "The first block that reads the memory, as a fraction of the model's depth.",
                ),
                _build_fraction_input(
                    "last_block",
                    "The last block that reads the memory, as a fraction of the model's depth.",
                ),
                _build_fraction_input(
                    "highest_sigma", "The memory has no weight above this sigma."
                ),
                _build_fraction_input("lowest_sigma", "The memory has no weight below this sigma."),
                _build_fraction_input(
                    "token_share",
                    "The memory's size as a fraction of the window's tokens. More reads more "
                    "anchors, and takes longer.",
                    advanced=True,
                ),
                io.Float.Input(
                    "cache_gigabytes",
                    default=DEFAULTS.cache_gigabytes,
                    min=0.0,
                    max=1024.0,
                    tooltip="RAM for the anchors' cached keys and values, for each model. Those "
                    "that do not fit are computed again.",
                    advanced=True,
                ),
                io.Float.Input(
                    "gain",
                    default=DEFAULTS.gain,
                    min=0.01,
                    max=20.0,
                    step=0.01,
                    optional=True,
                    advanced=True,
                    tooltip="Multiplies the sampler's strength. Calibrate Memory reports a value.",
                ),
                _build_fraction_input(
                    "spread",
                    "At 0 the character is pulled to its horizontal position in the reference, "
                    "and at 1 it is not. Lower it if parts of the character appear in the "
                    "background.",
                    advanced=True,
                    optional=True,
                ),
                io.Float.Input(
                    "age",
                    default=DEFAULTS.age,
                    min=AUTO,
                    max=100.0,
                    step=0.1,
                    optional=True,
                    advanced=True,
                    tooltip="The memory's offset in latent frames before each frame. Lower values "
                    f"constrain the character more, and its pose too.{AUTO_NOTE}",
                ),
                _build_fraction_input(
                    "fade_sigma",
                    "The memory fades below this sigma, which keeps edges clean. "
                    "Lower it if fine details drift.",
                    advanced=True,
                    optional=True,
                ),
            ],
            outputs=[sockets.Settings.Output(display_name="settings")],
        )

    @classmethod
    def execute(cls, **inputs: Any) -> io.NodeOutput:
        settings = MemorySettings(
            capture=inputs["capture"],
            top_k=inputs["top_k"],
            first_block=inputs["first_block"],
            last_block=inputs["last_block"],
            highest_sigma=inputs["highest_sigma"],
            lowest_sigma=inputs["lowest_sigma"],
            token_share=inputs["token_share"],
            cache_gigabytes=inputs["cache_gigabytes"],
            gain=inputs.get("gain", DEFAULTS.gain),
            spread=inputs.get("spread", DEFAULTS.spread),
            age=inputs.get("age", DEFAULTS.age),
            fade_sigma=inputs.get("fade_sigma", DEFAULTS.fade_sigma),
        )
        return io.NodeOutput(settings)
