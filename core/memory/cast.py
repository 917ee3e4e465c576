"""The cast: named characters, each with a memory bank of its own."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ..identity.matching import MIN_GENERATED_SIMILARITY
from ..identity.sampling import SampledFrame
from ..identity.tracking import TrackerState, TrackingResult, track_subjects
from ..identity.verdict import StretchVerdict, summarize_verdicts
from .bank import Anchor, MemoryBank, Subject
from .write import WriteDecision, update_bank

# The characters of one shot divide its token budget, and each needs a region of the frame.
MAX_SHOT_CHARACTERS = 6


class Character(NamedTuple):
    """`name` is empty for a sampler's `bank`. `mask` [y, x] locates it in the first frame."""

    name: str
    subject: Subject
    description: str = ""
    mask: Tensor | None = None


# A CAST socket carries one.
type Cast = tuple[Character, ...]


class CharacterAnchors(NamedTuple):
    """What a window reads for one character: its anchors, in order of priority.

    `mask` [y, x], from 0 to 1 and at any resolution, locates the character in the window's first
    frames. It is None where that is unknown.
    """

    name: str
    anchors: tuple[Anchor, ...]
    mask: Tensor | None = None


class CharacterUpdate(NamedTuple):
    """One character in a run of tracked frames: the verdict, and its bank after the writes."""

    name: str
    bank: MemoryBank
    verdict: StretchVerdict
    write_decisions: tuple[WriteDecision, ...]


def create_cast(subject: Subject | None) -> Cast:
    """Return a bank as a cast of one, or an empty cast."""
    return () if subject is None else (Character("", subject),)


def add_character(cast: Cast, character: Character) -> Cast:
    encoder_name = character.subject.bank.encoder_name
    for other in cast:
        if other.name == character.name:
            raise ValueError(f"The cast already has @{other.name}. Choose another name.")
        if other.subject.bank.encoder_name != encoder_name:
            raise ValueError(
                f"@{character.name} has the encoder {encoder_name}, but @{other.name} has "
                f"{other.subject.bank.encoder_name}. Connect one encoder to the whole cast."
            )
    return (*cast, character)


def replace_characters(cast: Cast, characters: Cast) -> Cast:
    """Return `cast` with each of `characters` in place of the one that has its name."""
    by_name = {character.name: character for character in characters}
    return tuple(by_name.get(character.name, character) for character in cast)


def track_cast(
    cast: Cast, frames: Sequence[SampledFrame], state: TrackerState, *, is_generated: bool
) -> dict[str, TrackingResult]:
    """Track the characters together, so that none is taken for another."""
    galleries = {character.name: character.subject.bank.gallery for character in cast}
    if is_generated:
        for name, gallery in galleries.items():
            galleries[name] = gallery._replace(min_similarity=MIN_GENERATED_SIMILARITY)
    return track_subjects(cast[0].subject.encoder, galleries, frames, state)


def update_cast(
    cast: Cast, tracking: dict[str, TrackingResult]
) -> tuple[Cast, tuple[CharacterUpdate, ...]]:
    """Write each tracked character's detections to its own bank."""
    characters, updates = [], []
    for character in cast:
        if (result := tracking.get(character.name)) and result.verdicts:
            bank, decisions = update_bank(character.subject.bank, result)
            verdict = summarize_verdicts(result.verdicts)
            characters.append(character._replace(subject=character.subject._replace(bank=bank)))
            updates.append(CharacterUpdate(character.name, bank, verdict, decisions))
    return replace_characters(cast, tuple(characters)), tuple(updates)
