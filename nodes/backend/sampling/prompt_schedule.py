"""Builds a PROMPT_SCHEDULE from a text schedule, or by appending a Shot node's shot."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from comfy_execution.graph import DynamicPrompt
from comfy_execution.utils import get_executing_context
from torch import Tensor

from ....core.identity.references import pair_with_masks
from ....core.video.mentions import check_no_mentions, parse_characters
from ....core.video.shots import Shot, check_no_tags, check_shot_settings, clean_text, parse_shots
from ....core.video.window_cache import compute_digest
from ..masks import apply_transparency
from .graph import NodeGraph, UncacheableNodeError
from .prompts import EncodedShot, ShotModels, UnencodedShot

type UnencodedSchedule = tuple[UnencodedShot, ...]


def parse_schedule(
    character: str, shots_text: str, image_count: int, model_numbers: Collection[int]
) -> list[Shot]:
    """Check Prompt Schedule's texts, and return the shots."""
    check_no_tags(character, "character")
    shots = parse_shots(shots_text, image_count, model_numbers)
    for number, shot in enumerate(shots, start=1):
        if shot.shows_nobody:
            check_no_mentions(shot.text, f"shots, shot {number}")
    return shots


def parse_shot_characters(prompt: str, characters: str) -> tuple[str, ...] | None:
    """Check a Shot node's texts, and return the names that `characters` lists."""
    check_no_tags(prompt, "prompt")
    names = parse_characters(characters)
    if names == ():
        check_no_mentions(prompt, "The shot")
    return names


def build_schedule(
    clip: Any,
    character: str,
    shots: Sequence[Shot],
    images: Sequence[Tensor],
    masks: Sequence[Tensor],
    models: Mapping[int, ShotModels],
    *,
    is_transparency: bool,
) -> UnencodedSchedule:
    """`masks` apply only to references. With `is_transparency`, they are inverted alpha."""
    reference_images = images
    if is_transparency:
        reference_images, masks = apply_transparency(images, masks), ()
    image_masks = [mask for _, mask in pair_with_masks(images, masks) if mask is not None]

    schedule = []
    for shot in shots:
        settings = EncodedShot(
            shot.start,
            shot.cut,
            text="",
            conditioning=[],
            image=None if shot.image is None else images[shot.image],
            references=tuple(reference_images[index] for index in shot.references),
            reference_masks=tuple(image_masks[i] for i in shot.references) if masks else (),
            characters=() if shot.shows_nobody else None,
            models=ShotModels() if shot.model_number is None else models[shot.model_number],
            seed=shot.seed or None,
            strength=shot.strength,
            end_image=None if shot.end_image is None else images[shot.end_image],
            source_text=shot.text,
        )
        schedule.append(UnencodedShot(clip, settings, clean_text(character).strip(), shot.end))
    return tuple(schedule)


def append_shot(
    schedule: UnencodedSchedule,
    clip: Any,
    prompt: str,
    *,
    seconds: float,
    cut: bool,
    characters: str,
    models: ShotModels,
    start_image: Tensor | None,
    end_image: Tensor | None,
    seed: int,
    strength: float,
) -> UnencodedSchedule:
    """Return `schedule` and then a shot that lasts `seconds`. Images are [y, x, channel]."""
    if not 0 < seconds < math.inf:
        raise ValueError(f"seconds is {seconds:g}, but must be a positive duration.")
    check_shot_settings(seed, strength)
    start = 0.0
    if schedule:
        last = schedule[-1]
        if last.next_start is None:
            raise ValueError(
                "The last shot of prompts has no end time, so this Shot has no start time. In "
                f"Prompt Schedule, give that shot a range, as in "
                f"'{last.settings.start:g}s-{last.settings.start + 5:g}s:'."
            )
        start = last.next_start
        schedule = (*schedule[:-1], last._replace(settings=replace(last.settings, end=start)))
    # Rounding makes 0.1 + 0.2 equal a text schedule's 0.3.
    end = round(start + seconds, 6)
    settings = EncodedShot(
        start,
        bool(schedule) and (cut or start_image is not None),
        text="",
        conditioning=[],
        image=start_image,
        characters=parse_shot_characters(prompt, characters),
        models=models,
        seed=seed or None,
        strength=strength,
        end_image=end_image,
        end=end,
        source_text=clean_text(prompt).strip(),
    )
    return (*schedule, UnencodedShot(clip, settings, next_start=end))


def build_shot_models(
    hidden: Any, model: Any, low_noise_model: Any, input_ids: tuple[str, str]
) -> ShotModels:
    """Return the MODELs on the running node's two `input_ids`, with their ancestors' digest."""
    if model is None and low_noise_model is None:
        return ShotModels()
    if hidden.dynprompt is None:
        return ShotModels(model, low_noise_model, None)

    # In a copy of the graph, the node has only these two inputs, under fixed names.
    api_graph = {key: hidden.dynprompt.get_node(key) for key in hidden.dynprompt.all_node_ids()}
    inputs = api_graph[hidden.unique_id]["inputs"]
    links = {"model": inputs.get(input_ids[0]), "low_noise_model": inputs.get(input_ids[1])}
    api_graph[hidden.unique_id] = {"inputs": links}
    graph = NodeGraph(DynamicPrompt(api_graph), hidden.unique_id)
    try:
        graph_digest = graph.compute_digest((), skips_conditioning=False)
    except UncacheableNodeError:
        return ShotModels(model, low_noise_model, None)
    # ComfyUI runs a node once for each item of a list of MODELs, all with the same ancestors.
    list_index = getattr(get_executing_context(), "list_index", None) or 0
    digest = None if graph.has_replaced_file else compute_digest((graph_digest, list_index))
    return ShotModels(model, low_noise_model, digest)
