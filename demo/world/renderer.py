"""The renderer, from labels to pixels. Shapes are signed distances in pixels, negative inside."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from . import character
from .animation import HEIGHT, WIDTH

HEAD_RADIUS = 21.0
WALL_TOP = 72.0

# The colors of the zenith, horizon, sun, hills and wall.
SCENES = {
    "meadow": ("8ccdf5", "dff3fb", "fff6c2", "a5d68c", "6b9c58"),
    "beach": ("f7b9a0", "fde9c6", "fffaf0", "7fc4cf", "dcbf8a"),
    "night": ("2a3566", "5a6aa3", "e6e9f7", "3f4d80", "2b3150"),
    "snow": ("b4bfd1", "dde3ec", "f3f5f9", "c9d8e8", "8d9bb0"),
}


def parse_palette(*hex_colors: str) -> Tensor:
    """Return [color, rgb, 1, 1] in 0..1."""
    return torch.tensor([list(bytes.fromhex(color)) for color in hex_colors])[..., None, None] / 255


_HAIR = parse_palette(*character.HAIR_COLORS)
_SKIN = parse_palette(*character.SKIN_COLORS)
_SHIRT = parse_palette(*character.SHIRT_COLORS)
_JEWELS = parse_palette(*character.JEWEL_COLORS)
_BLACK, _WHITE, _LIPS = parse_palette("1a1420", "ffffff", "8e1f2f")
_Y = torch.arange(HEIGHT).view(1, 1, -1, 1) + 0.5
_X = torch.arange(WIDTH).view(1, 1, 1, -1) + 0.5


class RenderOutput(NamedTuple):
    """Frames [frame, rgb, y, x] in 0..1, and masks [frame, 1, y, x] of the figure and its marks."""

    frames: Tensor
    mask: Tensor
    detail_mask: Tensor


def _to_alpha(distance: Tensor) -> Tensor:
    return (0.5 - distance).clamp(0, 1)


def _blend_color(image: Tensor, color: Tensor, alpha: Tensor) -> Tensor:
    return image + (color - image) * alpha


def _render_background(colors: tuple[str, ...]) -> Tensor:
    zenith, horizon, sun, hills, wall = parse_palette(*colors)
    image = _blend_color(zenith, horizon, _Y / WALL_TOP)
    image = _blend_color(image, sun, _to_alpha(torch.hypot(_X - 108, _Y - 15) - 8))
    image = _blend_color(image, hills, _to_alpha(56 + 4 * torch.sin(_X / 17) - _Y))
    return _blend_color(image, wall, _to_alpha(WALL_TOP - _Y))


_BACKGROUNDS = torch.cat([_render_background(colors) for colors in SCENES.values()])


def _render_head(labels: Tensor, dx: Tensor, dy: Tensor, yaw: Tensor) -> tuple[Tensor, Tensor]:
    """Return the texture of a sphere rotated by `yaw`, and the mask of its small features.

    `dx` and `dy` are each pixel's offset from the head's center, in head radii.
    """
    hair, skin, _, glasses, mole, earring, flower = labels.unbind(1)
    dz = (1 - dx**2 - dy**2).clamp(min=0).sqrt()
    local_x = dx * yaw.cos() - dz * yaw.sin()
    local_z = dx * yaw.sin() + dz * yaw.cos()

    def compute_distance(longitude: float, y: float) -> Tensor:
        radius = math.sqrt(1 - y**2)
        x, z = radius * math.sin(longitude), radius * math.cos(longitude)
        return HEAD_RADIUS * ((local_x - x) ** 2 + (dy - y) ** 2 + (local_z - z) ** 2).sqrt()

    def compute_mark_alpha(label: Tensor, distance: Tensor) -> Tensor:
        return _to_alpha(distance) * (label > 0).view(-1, 1, 1, 1)

    face_alpha = _to_alpha(
        HEAD_RADIUS * torch.maximum(-0.08 - local_z, -0.42 + 0.3 * local_x**2 - dy)
    )
    eye_distance = torch.minimum(compute_distance(-0.38, 0.03), compute_distance(0.38, 0.03))
    mouth_distance = torch.maximum(compute_distance(0, 0.42) - 5.5, HEAD_RADIUS * (0.45 - dy))
    mole_distance = compute_distance(*character.MOLE_POSITION)
    earring_distance = compute_distance(*character.EARRING_POSITION)
    flower_distance = compute_distance(*character.FLOWER_POSITION)
    hair_colors, skin_colors, jewel_colors, black, white, lips = (
        colors.to(yaw.device) for colors in (_HAIR, _SKIN, _JEWELS, _BLACK, _WHITE, _LIPS)
    )
    layers = [
        (black, compute_mark_alpha(glasses, eye_distance - 7.8)),
        (white, compute_mark_alpha(glasses, eye_distance - 5.6)),
        (black, _to_alpha(eye_distance - 2.8)),
        (lips, _to_alpha(mouth_distance)),
        (black, compute_mark_alpha(mole, mole_distance - 3.0)),
        (black, compute_mark_alpha(earring, earring_distance - 7.2)),
        (jewel_colors[earring - 1], compute_mark_alpha(earring, earring_distance - 5.8)),
        (black, compute_mark_alpha(flower, flower_distance - 8.2)),
        (jewel_colors[flower - 1], compute_mark_alpha(flower, flower_distance - 6.8)),
        (white, compute_mark_alpha(flower, flower_distance - 2.2)),
    ]
    texture = _blend_color(hair_colors[hair], skin_colors[skin], face_alpha)
    detail_mask = torch.zeros_like(face_alpha)
    for color, alpha in layers:
        texture = _blend_color(texture, color, alpha)
        detail_mask = torch.maximum(detail_mask, alpha)
    return texture, detail_mask


def render_frames(labels: Tensor, poses: Tensor, scenes: Tensor) -> RenderOutput:
    """Render each row of `labels` [frame, label], `poses` [frame, 3] and `scenes` [frame]."""
    x, y, yaw = poses.view(-1, 3, 1, 1, 1).unbind(1)
    columns, rows, backgrounds, shirt_colors, black = (
        table.to(poses.device) for table in (_X, _Y, _BACKGROUNDS, _SHIRT, _BLACK)
    )
    dx, dy = columns - x, rows - y
    shoulder_radius = 21 + 3 * torch.cos(2 * yaw)
    body_distance = 22 * (((dx / shoulder_radius) ** 2 + ((dy - 46) / 29) ** 2).sqrt() - 1)
    head_distance = (dx**2 + dy**2).sqrt() - HEAD_RADIUS
    texture, detail_mask = _render_head(labels, dx / HEAD_RADIUS, dy / HEAD_RADIUS, yaw)

    above_wall = _to_alpha(rows - WALL_TOP)
    frames = backgrounds[scenes]
    for color, distance in ((shirt_colors[labels[:, 2]], body_distance), (texture, head_distance)):
        frames = _blend_color(frames, black, _to_alpha(distance - 1.3) * above_wall)
        frames = _blend_color(frames, color, _to_alpha(distance) * above_wall)
    mask = _to_alpha(torch.minimum(body_distance, head_distance) - 1.3) * above_wall
    return RenderOutput(frames, mask, detail_mask * _to_alpha(head_distance) * above_wall)
