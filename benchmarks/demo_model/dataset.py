"""The demo world's dataset: random clips of training characters, as tensors or as video files."""

import random
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from temporal_id.core.video.writer import open_video_writer
from temporal_id.core.wan import FPS
from temporal_id.demo.world.animation import ACTIONS, HEIGHT, WIDTH, sample_poses
from temporal_id.demo.world.character import sample_character
from temporal_id.demo.world.renderer import SCENES, render_frames

from .classifier import is_in_view

compiled_render = torch.compile(render_frames, dynamic=False)


class Clips(NamedTuple):
    """Labels [clip, label], poses [clip, frame, 3], and scene and action indices [clip]."""

    labels: Tensor
    poses: Tensor
    scenes: Tensor
    actions: Tensor

    def flatten_frames(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the renderer's labels, poses and scenes, with one row for each frame."""
        frame_count = self.poses.shape[1]
        return (
            self.labels.repeat_interleave(frame_count, dim=0),
            self.poses.flatten(0, 1),
            self.scenes.repeat_interleave(frame_count),
        )

    def get_token_ids(self) -> Tensor:
        """Return each clip's prompt as indices [clip, 2] into the text encoder's vocabulary."""
        return torch.stack([self.scenes, len(SCENES) + self.actions], dim=1)


def sample_clips(clip_count: int, frame_count: int, rng: random.Random, stride: int = 1) -> Clips:
    """Sample clips of training characters, with `frame_count` frames that are `stride` apart."""
    action_names = list(ACTIONS)
    # Half of the clips use the first action, which mixes all the others.
    actions = [rng.choice((0, rng.randrange(len(ACTIONS)))) for _ in range(clip_count)]
    length = (frame_count - 1) * stride + 1
    labels = [sample_character(rng) for _ in actions]
    poses = [sample_poses(action_names[action], length, rng)[::stride] for action in actions]
    scenes = [rng.randrange(len(SCENES)) for _ in actions]
    return Clips(
        torch.tensor(labels), torch.stack(poses), torch.tensor(scenes), torch.tensor(actions)
    )


def write_training_videos(directory: Path, video_count: int, frame_count: int) -> None:
    """Write captioned videos in which, as in curated training data, the character stays in view."""
    directory.mkdir(parents=True, exist_ok=True)
    for index in range(video_count):
        rng = random.Random(f"footage {index}")
        clip = sample_clips(1, frame_count, rng)
        while not is_in_view(clip.poses).all():
            clip = sample_clips(1, frame_count, rng)
        path = directory / f"{index:04}.mp4"
        with open_video_writer(path, FPS, HEIGHT, WIDTH) as write_frames, torch.no_grad():
            write_frames(render_frames(*clip.flatten_frames()).frames.permute(0, 2, 3, 1))
        caption = f"{list(ACTIONS)[clip.actions]} {list(SCENES)[clip.scenes]}"
        path.with_suffix(".txt").write_text(caption, encoding="utf-8")
