"""A character's seven attribute labels, and the poses in which each is visible."""

import math
import random
from typing import NamedTuple

import torch
from torch import Tensor

HAIR_COLORS = ("23202b", "e9e9f0", "f7d23e", "e03a26", "2f6be8", "27a84a", "8a3fd1", "ff8fc7")
SKIN_COLORS = ("ffe3cf", "f0b784", "c98650", "8f5a38")
SHIRT_COLORS = ("e5322d", "ff9420", "f5e342", "2fb457", "22c7d6", "2848d6", "b040d0", "f4f4f4")
JEWEL_COLORS = ("ff7a00", "00e5ff", "b6ff2e")

# Each mark's longitude in radians from the nose, and its distance below the center in head radii.
MOLE_POSITION = math.radians(-45), 0.55
EARRING_POSITION = math.radians(-100), 0.36
FLOWER_POSITION = math.radians(100), -0.3


class Character(NamedTuple):
    """Colors are palette indices. A mark is 0 when absent; a jewel's color index starts at 1."""

    hair: int
    skin: int
    shirt: int
    glasses: int
    mole: int
    earring: int
    flower: int

    @property
    def is_held_out(self) -> bool:
        """One color combination in eight is excluded from training."""
        return (self.hair + 3 * self.skin + self.shirt) % 8 == 0


CLASS_COUNTS = Character(
    hair=len(HAIR_COLORS),
    skin=len(SKIN_COLORS),
    shirt=len(SHIRT_COLORS),
    glasses=2,
    mole=2,
    earring=1 + len(JEWEL_COLORS),
    flower=1 + len(JEWEL_COLORS),
)


def sample_character(rng: random.Random, *, held_out: bool = False) -> Character:
    while True:
        character = Character(*map(rng.randrange, CLASS_COUNTS))
        if character.is_held_out == held_out:
            return character


def compute_label_visibility(yaw: Tensor) -> Tensor:
    """Return whether each label is clearly visible at `yaw` [frame], as booleans [frame, label]."""
    always = torch.ones_like(yaw, dtype=torch.bool)
    visibility = [always, yaw.cos() > -0.1, always, yaw.cos() > 0.2]
    for longitude, _ in (MOLE_POSITION, EARRING_POSITION, FLOWER_POSITION):
        visibility.append((yaw + longitude).cos() > 0.5)
    return torch.stack(visibility, dim=-1)
