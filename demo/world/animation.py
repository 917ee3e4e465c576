"""Character animation: random keyframes for an action, interpolated to a pose for every frame."""

import math
import random
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

HEIGHT, WIDTH = 80, 128
STANDING_Y, HIDDEN_Y = 31.0, 96.0
MARGIN = 27.0
PIXELS_PER_FRAME = 2.7
RADIANS_PER_FRAME = 0.2


class Pose(NamedTuple):
    """The head's center in pixels, and its yaw: 0 faces the camera, and positive faces right."""

    x: float
    y: float
    yaw: float


class Keyframe(NamedTuple):
    """`pose` is reached `duration` frames after the previous keyframe."""

    duration: float
    pose: Pose


def _build_keyframe(start: Pose, end: Pose) -> Keyframe:
    translation_frames = abs(end.x - start.x) / PIXELS_PER_FRAME
    rotation_frames = abs(end.yaw - start.yaw) / RADIANS_PER_FRAME
    return Keyframe(max(8.0, translation_frames, rotation_frames), end)


def _unwrap_yaw(pose: Pose, yaw: float) -> float:
    """Return the angle equivalent to `yaw` that is nearest to `pose.yaw`."""
    return pose.yaw + math.remainder(yaw - pose.yaw, math.tau)


def _sample_destination(pose: Pose, x: float, rng: random.Random) -> Pose:
    yaw = math.copysign(rng.uniform(0.4, 1.3), x - pose.x)
    return Pose(x, STANDING_Y + rng.uniform(-4, 4), _unwrap_yaw(pose, yaw))


def _sample_walk(pose: Pose, rng: random.Random) -> list[Keyframe]:
    destination = _sample_destination(pose, rng.uniform(MARGIN, WIDTH - MARGIN), rng)
    return [_build_keyframe(pose, destination)]


def _sample_turn(pose: Pose, rng: random.Random) -> list[Keyframe]:
    yaw = _unwrap_yaw(pose, rng.uniform(-1.6, 1.6))
    return [_build_keyframe(pose, pose._replace(yaw=yaw))]


def _sample_spin(pose: Pose, rng: random.Random) -> list[Keyframe]:
    angle = rng.choice((-1, 1)) * rng.uniform(math.pi, math.tau)
    return [_build_keyframe(pose, pose._replace(yaw=pose.yaw + angle))]


def _sample_hide(pose: Pose, rng: random.Random) -> list[Keyframe]:
    x = min(max(pose.x + rng.uniform(-30, 30), MARGIN), WIDTH - MARGIN)
    moved = Pose(x, HIDDEN_Y, _unwrap_yaw(pose, rng.uniform(-1.2, 1.2)))
    return [
        Keyframe(12, pose._replace(y=HIDDEN_Y)),
        Keyframe(rng.uniform(1, 5), moved),
        Keyframe(12, moved._replace(y=STANDING_Y)),
    ]


def _sample_exit(pose: Pose, rng: random.Random) -> list[Keyframe]:
    edge, inward = (0, 1) if pose.x < WIDTH / 2 else (WIDTH, -1)
    outside = _sample_destination(pose, edge - inward * MARGIN, rng)
    inside = _sample_destination(outside, edge + inward * rng.uniform(MARGIN, WIDTH / 2), rng)
    turned = outside._replace(yaw=inside.yaw)
    return [
        _build_keyframe(pose, outside),
        Keyframe(rng.uniform(1, 5), turned),
        _build_keyframe(turned, inside),
    ]


# For each action, the movements that it samples uniformly. Repetition sets their probability.
ACTIONS: dict[str, Sequence[Callable[[Pose, random.Random], list[Keyframe]]]] = {
    "plays": (
        [_sample_walk] * 4 + [_sample_turn] * 3 + [_sample_spin] * 2 + [_sample_hide, _sample_exit]
    ),
    "walks": [_sample_walk] * 3 + [_sample_turn],
    "turns": [_sample_spin] * 2 + [_sample_turn] * 2 + [_sample_walk],
    "hides": [_sample_hide, _sample_walk] + [_sample_turn] * 2,
    "leaves": [_sample_exit] + [_sample_walk] * 2 + [_sample_turn] * 2,
}


def sample_poses(action: str, frame_count: int, rng: random.Random) -> Tensor:
    """Return poses [frame, (x, y, yaw)]. A random start time makes the first frame unbiased."""
    start = rng.uniform(60, 160)
    times, poses = [0.0], [Pose(rng.uniform(MARGIN, WIDTH - MARGIN), STANDING_Y, 0.0)]
    while times[-1] <= start + frame_count:
        sample_keyframes = rng.choice(ACTIONS[action])
        for duration, pose in sample_keyframes(poses[-1], rng):
            times.append(times[-1] + duration)
            poses.append(pose)

    key_times, key_poses = torch.tensor(times), torch.tensor(poses)
    frame_times = start + torch.arange(frame_count)
    after = torch.searchsorted(key_times, frame_times, right=True)
    progress = (frame_times - key_times[after - 1]) / (key_times[after] - key_times[after - 1])
    smoothstep = progress**2 * (3 - 2 * progress)
    return key_poses[after - 1].lerp(key_poses[after], smoothstep[:, None])
