"""The pack's own socket types, and the inputs that several nodes share."""

from comfy_api.latest import io

CATEGORY = "Temporal-ID"

Encoder = io.Custom("IDENTITY_ENCODER")
Identity = io.Custom("IDENTITY")
Bank = io.Custom("MEMORY_BANK")
Cast = io.Custom("CAST")
Settings = io.Custom("MEMORY_SETTINGS")
Prompts = io.Custom("PROMPT_SCHEDULE")
Stage = io.Custom("STAGE")
Footage = io.Custom("FOOTAGE")
Filter = io.Custom("FREQUENCY_FILTER")


def build_strength_input() -> io.Input:
    return io.Float.Input(
        "strength",
        default=1.0,
        min=0.0,
        max=20.0,
        step=0.05,
        tooltip="The memory's attention weight relative to the clip's own frames. 0 disables it. "
        "Raise it if the character drifts; lower it if the motion stiffens.",
    )


def build_settings_input() -> io.Input:
    return Settings.Input(
        "settings", optional=True, tooltip="From Memory Settings. Leave empty for the defaults."
    )


def build_next_stage_input() -> io.Input:
    return Stage.Input(
        "next_stage",
        optional=True,
        tooltip="A Sampler Stage that runs after this one in each window.",
    )
