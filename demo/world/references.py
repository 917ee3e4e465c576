"""Reference images of the demo's characters."""

import random

import torch
from torch import Tensor

from .animation import STANDING_Y, WIDTH
from .character import Character, sample_character
from .renderer import SCENES, RenderOutput, render_frames


def render_portrait(
    character: Character, scene: str, yaw: float = 0.6, x: float = WIDTH / 2
) -> RenderOutput:
    """Render one frame of `character` standing in `scene`."""
    return render_frames(
        torch.tensor([character]),
        torch.tensor([[x, STANDING_Y, yaw]]),
        torch.tensor([list(SCENES).index(scene)]),
    )


def render_reference_image(seed: int) -> Tensor:
    """Return an image [y, x, rgb] of a held-out character, which the model was not trained on."""
    character = sample_character(random.Random(seed), held_out=True)
    return render_portrait(character, "meadow").frames[0].permute(1, 2, 0)
