"""The nodes that make a PROMPT_SCHEDULE: timed shots as text, and one shot for each node."""

import sys
from collections.abc import Sequence
from typing import Any

from comfy_api.latest import io
from torch import Tensor

from ..core.video.schedule import MAX_SECONDS
from ..core.video.shots import MAX_MODEL_COUNT, MAX_SEED, MAX_STRENGTH
from . import sockets
from .backend.masks import is_transparency_mask, split_masks
from .backend.sampling.prompt_schedule import (
    UnencodedSchedule,
    append_shot,
    build_schedule,
    build_shot_models,
    parse_schedule,
    parse_shot_characters,
)

MODEL_NUMBERS = range(1, MAX_MODEL_COUNT + 1)
# The connected sockets of an Autogrow input, such as model_2, each with its list of values.
type ModelInputs = dict[str, list[Any]]


class PromptSchedule(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="TemporalIDPromptSchedule",
            display_name="Prompt Schedule",
            category=sockets.CATEGORY,
            description="Divides a video into shots, each with a start time and a prompt.",
            inputs=[
                io.Clip.Input("clip", tooltip="The model's text encoder."),
                io.String.Input(
                    "character",
                    default="",
                    multiline=True,
                    dynamic_prompts=True,
                    placeholder="A woman with short red hair, in a yellow raincoat",
                    tooltip="Text that comes before every shot's own: the character's appearance, "
                    "or the style.",
                ),
                io.String.Input(
                    "shots",
                    default="0s: walks along the beach\n5s: turns and waves\n10s: cut to a forest",
                    multiline=True,
                    dynamic_prompts=True,
                    tooltip="One shot per line: its start time, then what happens. 'cut to' "
                    "begins a new scene, and @anna names a character of the cast. The help page "
                    "explains the tags: [start 1], [end 2], [ref 2, 3], [nobody], [model 2], "
                    "[seed 7] and [strength 0.5].",
                ),
                io.Image.Input(
                    "images",
                    optional=True,
                    tooltip="The images that [start], [end] and [ref] select, numbered from 1. A "
                    "list may mix sizes.",
                ),
                io.Mask.Input(
                    "masks",
                    optional=True,
                    tooltip="White on the character, in the images that are references: one mask "
                    "for each image, or one for all. With a blank mask, the subject is detected.",
                ),
                _build_models_input(
                    "model", "model_1 replaces the sampler's model in shots tagged [model 1]."
                ),
                _build_models_input(
                    "low_noise_model",
                    "low_noise_model_1 replaces the low-noise expert in shots tagged [model 1].",
                ),
            ],
            outputs=[sockets.Prompts.Output(display_name="prompts")],
            # A list, unlike a batch, may hold images of different sizes.
            is_input_list=True,
            hidden=[io.Hidden.dynprompt, io.Hidden.unique_id],
        )

    @classmethod
    def validate_inputs(
        cls,
        shots: list[str | None],
        character: list[str | None],
        images: list[None] | None = None,
        models: ModelInputs | None = None,
        low_noise_models: ModelInputs | None = None,
    ) -> bool | str:
        """Parse the texts when the job is queued. Linked values are None then."""
        try:
            parse_schedule(
                character[0] or "",
                "0s:" if shots[0] is None else shots[0],
                sys.maxsize if images else 0,
                _list_model_numbers(models or {}, low_noise_models or {}),
            )
        except ValueError as error:
            return str(error)
        return True

    @classmethod
    def execute(
        cls,
        clip: list[Any],
        character: list[str],
        shots: list[str],
        images: list[Tensor] | None = None,
        masks: list[Tensor] | None = None,
        models: ModelInputs | None = None,
        low_noise_models: ModelInputs | None = None,
    ) -> io.NodeOutput:
        if len(character) > 1:
            raise ValueError(f"character is a list of {len(character)} texts. Give it one.")
        models, low_noise_models = models or {}, low_noise_models or {}
        shot_models = {}
        for number in _list_model_numbers(models, low_noise_models):
            name, low_noise_name = f"model_{number}", f"low_noise_model_{number}"
            shot_models[number] = build_shot_models(
                cls.hidden,
                _get_single_item(models.get(name), name),
                _get_single_item(low_noise_models.get(low_noise_name), low_noise_name),
                (f"models.{name}", f"low_noise_models.{low_noise_name}"),
            )
        image_list = [image for batch in images or () for image in batch]
        schedule = build_schedule(
            clip[0],
            character[0],
            parse_schedule(character[0], "\n".join(shots), len(image_list), shot_models),
            image_list,
            split_masks(masks or ()),
            shot_models,
            is_transparency=is_transparency_mask(cls.hidden, "masks"),
        )
        return io.NodeOutput(schedule)


class Shot(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="TemporalIDShot",
            display_name="Shot",
            category=sockets.CATEGORY,
            description="One shot, with its own prompt, characters, model and seed. Chain them.",
            inputs=[
                io.Clip.Input("clip", tooltip="The model's text encoder."),
                io.String.Input(
                    "prompt",
                    default="",
                    multiline=True,
                    dynamic_prompts=True,
                    placeholder="@anna walks along the beach",
                    tooltip="What happens. @anna names a character of the cast, and adds its "
                    "description. @@ is a literal @.",
                ),
                io.Float.Input(
                    "seconds",
                    default=5.0,
                    min=0.01,
                    max=MAX_SECONDS,
                    step=0.01,
                    tooltip="The shot's duration. The last shot's end is the video's end.",
                ),
                io.Boolean.Input(
                    "cut",
                    default=True,
                    tooltip="On: a new scene. Off: continues from the previous shot's last frames.",
                ),
                io.String.Input(
                    "characters",
                    default="",
                    tooltip="Characters in this shot that the prompt does not name, such as "
                    "'anna, bob'; or 'nobody'. A shot with no names shows none of the cast.",
                ),
                io.Model.Input(
                    "model",
                    optional=True,
                    tooltip="Replaces the sampler's model in this shot, as from Load LoRA.",
                ),
                io.Model.Input(
                    "low_noise_model",
                    optional=True,
                    tooltip="Replaces the low-noise expert in this shot, as in Wan 2.2.",
                ),
                io.Image.Input(
                    "start_image",
                    optional=True,
                    tooltip="The shot's first frame. It implies a cut.",
                ),
                io.Image.Input(
                    "end_image",
                    optional=True,
                    tooltip="The shot's last frame. It needs Wan image-to-video, VACE, LTX or "
                    "MiniMax H3.",
                ),
                io.Int.Input(
                    "seed",
                    default=0,
                    min=0,
                    max=MAX_SEED,
                    control_after_generate=io.ControlAfterGenerate.fixed,
                    tooltip="This shot's seed. 0 derives it from the sampler's seed.",
                ),
                io.Float.Input(
                    "strength",
                    default=1.0,
                    min=0.0,
                    max=MAX_STRENGTH,
                    step=0.05,
                    tooltip="Multiplies the sampler's memory strength in this shot.",
                ),
                sockets.Prompts.Input(
                    "prompts",
                    optional=True,
                    tooltip="The shots before this one, from a Shot or a Prompt Schedule.",
                ),
            ],
            outputs=[sockets.Prompts.Output(display_name="prompts")],
            hidden=[io.Hidden.dynprompt, io.Hidden.unique_id],
        )

    @classmethod
    def validate_inputs(cls, prompt: str | None, characters: str | None) -> bool | str:
        """Parse the texts when the job is queued. Linked values are None then."""
        try:
            parse_shot_characters(prompt or "", characters or "")
        except ValueError as error:
            return str(error)
        return True

    @classmethod
    def execute(
        cls,
        *,
        clip: Any,
        prompt: str,
        seconds: float,
        cut: bool,
        characters: str,
        model: Any = None,
        low_noise_model: Any = None,
        start_image: Tensor | None = None,
        end_image: Tensor | None = None,
        seed: int,
        strength: float,
        prompts: UnencodedSchedule | None = None,
    ) -> io.NodeOutput:
        schedule = append_shot(
            prompts or (),
            clip,
            prompt,
            seconds=seconds,
            cut=cut,
            characters=characters,
            models=build_shot_models(
                cls.hidden, model, low_noise_model, ("model", "low_noise_model")
            ),
            start_image=_get_single_item(start_image, "start_image"),
            end_image=_get_single_item(end_image, "end_image"),
            seed=seed,
            strength=strength,
        )
        return io.NodeOutput(schedule)


def _build_models_input(name: str, tooltip: str) -> io.Input:
    """Return the input `{name}s`, whose sockets `{name}_1`, `{name}_2`… appear as they are used."""
    names = [f"{name}_{number}" for number in MODEL_NUMBERS]
    template = io.Autogrow.TemplateNames(io.Model.Input(name, tooltip=tooltip), names, min=0)
    return io.Autogrow.Input(f"{name}s", template, optional=True, tooltip=tooltip)


def _list_model_numbers(models: ModelInputs, low_noise_models: ModelInputs) -> list[int]:
    return [
        number
        for number in MODEL_NUMBERS
        if f"model_{number}" in models or f"low_noise_model_{number}" in low_noise_models
    ]


def _get_single_item(items: Sequence[Any] | Tensor | None, input_name: str) -> Any:
    if items is not None and len(items) != 1:
        raise ValueError(f"{input_name} is a batch or list of {len(items)} items. Give it one.")
    return None if items is None else items[0]
