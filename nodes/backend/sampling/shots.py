"""Resolves each shot against the sampler's inputs: its models, characters, strength and seeds."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ....core.identity.encoder import Identity
from ....core.memory.bank import Subject
from ....core.memory.cast import MAX_SHOT_CHARACTERS, Cast
from ....core.video.seeds import hash_seed
from ....core.video.window_cache import compute_digest
from ..compat import replace_guider_model
from .denoising import DenoisingPass
from .prompts import EncodedShot, PromptSchedule, ShotModels
from .stages import Stage, group_stages


class ShotJob(NamedTuple):
    """A video without a schedule has one. `digest` identifies the shot wherever it is moved."""

    passes: list[DenoisingPass]
    # One for each pass.
    seeds: list[int]
    names: tuple[str, ...]
    strength: float
    digest: str = ""
    # From the shot's own references.
    subject: Subject | None = None

    @property
    def stages(self) -> list[Stage]:
        return [stage for denoising_pass in self.passes for stage in denoising_pass.stages]

    @property
    def step_count(self) -> int:
        return sum(denoising_pass.step_count for denoising_pass in self.passes)


def build_passes(stages: list[Stage]) -> list[DenoisingPass]:
    groups = group_stages(stages)
    return [DenoisingPass(group, allows_freeinit=not index) for index, group in enumerate(groups)]


def build_shot_jobs(
    shots: PromptSchedule, stages: list[Stage], cast: Cast, strength: float
) -> list[ShotJob]:
    passes = build_passes(stages)
    seeds = [denoising_pass.stages[0].noise.seed for denoising_pass in passes]
    if not shots:
        names = tuple(character.name for character in cast)
        _check_character_count(names, "The cast", "Connect prompts whose shots name fewer.")
        return [ShotJob(passes, seeds, names, strength)]
    if cast and cast[0].name and all(shot.characters is None for shot in shots):
        raise ValueError(
            f"cast is connected, but no shot names a character. Write @{cast[0].name} in each "
            "shot that shows that character."
        )

    jobs, occurrences = [], Counter[str]()
    for index, shot in enumerate(shots):
        label, names = f"Shot {index + 1}", _select_names(shot, cast)
        _check_character_count(names, label, "Divide it into shots with fewer.")
        digest = compute_digest((shot.source_text, shot.characters))
        # A later shot's noise follows its text, so that adding or removing a shot changes no other.
        shot_seeds = seeds
        if shot.seed is not None:
            shot_seeds = [shot.seed, *(hash_seed((shot.seed, i)) for i in range(1, len(seeds)))]
        elif index:
            occurrences[digest] += 1
            shot_seeds = [hash_seed((seed, digest, occurrences[digest])) for seed in seeds]
        job = ShotJob(
            build_passes(_replace_models(stages, shot.models, label)),
            shot_seeds,
            names,
            strength * shot.strength,
            digest,
            _build_subject(shot, [x.subject for x in cast if x.name in names], label),
        )
        jobs.append(job)
    return jobs


def _select_names(shot: EncodedShot, cast: Cast) -> tuple[str, ...]:
    """A bank has no name, and is in every shot that does not exclude it."""
    names = ("",) if shot.characters is None else shot.characters
    return tuple(character.name for character in cast if character.name in names)


def _check_character_count(names: Sequence[str], label: str, advice: str) -> None:
    if len(names) > MAX_SHOT_CHARACTERS:
        raise ValueError(
            f"{label} has {len(names)} characters, but one shot can keep at most "
            f"{MAX_SHOT_CHARACTERS}. {advice}"
        )


def _replace_models(stages: list[Stage], models: ShotModels, label: str) -> list[Stage]:
    """`model` replaces the first stage's MODEL in every stage, and `low_noise_model` any other."""
    is_first_model = [stage.model is stages[0].model for stage in stages]
    if models.low_noise_model is not None and all(is_first_model):
        # Both experts may be one MODEL.
        is_first_model = [not index for index in range(len(stages))]
        if len(stages) == 1:
            raise ValueError(
                f"{label} has a low_noise_model, but the sampler has only one model. Connect the "
                "sampler's low_noise_model or next_stage too."
            )
    replaced = list(stages)
    for index, stage in enumerate(stages):
        model = models.model if is_first_model[index] else models.low_noise_model
        if model is not None:
            replaced[index] = stage._replace(guider=replace_guider_model(stage.guider, model))
    return replaced


def _build_subject(shot: EncodedShot, subjects: Sequence[Subject], label: str) -> Subject | None:
    if not shot.references:
        return None
    if not subjects:
        raise ValueError(
            f"{label} has references, so it needs a bank. Connect one, or name a character."
        )
    if len(subjects) > 1:
        raise ValueError(
            f"{label} has references and {len(subjects)} characters, so whose they are is unknown. "
            "Make a Character of those images, and name it in the shot."
        )
    bank, encoder = subjects[0]
    try:
        identity = Identity.from_images(encoder, shot.references, shot.reference_masks)
        return Subject.from_identity(identity, bank.threshold, bank.budget)
    except ValueError as error:
        raise ValueError(f"The references of {label.lower()}: {error}") from error
