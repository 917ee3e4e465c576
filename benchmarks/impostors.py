"""Measure how often a demo window is flagged as an identity mismatch, with no face model."""

import argparse
import random
import statistics
from collections import defaultdict

import torch
from torch import Tensor

from temporal_id.cli.encoders import load_encoder
from temporal_id.core.identity.encoder import Identity
from temporal_id.core.identity.sampling import sample_frames
from temporal_id.core.identity.verdict import Verdict, summarize_verdicts
from temporal_id.core.memory.bank import Subject
from temporal_id.core.memory.write import track_subject
from temporal_id.demo.world.animation import ACTIONS, sample_poses
from temporal_id.demo.world.character import CLASS_COUNTS, Character, sample_character
from temporal_id.demo.world.references import render_portrait
from temporal_id.demo.world.renderer import SCENES, render_frames

from .measurement import print_table

FRAME_COUNT, FRAME_STRIDE = 5, 4
# RGB gains for dusk, moonlight and firelight.
ILLUMINANTS = (0.5, 0.5, 0.5), (0.45, 0.5, 0.75), (1.0, 0.8, 0.6)


def render_window(character: Character, rng: random.Random) -> Tensor:
    """The action and scene are random, so in some windows the character is mostly out of view."""
    poses = sample_poses(rng.choice(list(ACTIONS)), FRAME_COUNT * FRAME_STRIDE, rng)[::FRAME_STRIDE]
    scenes = torch.full((FRAME_COUNT,), rng.randrange(len(SCENES)))
    return render_frames(torch.tensor([character] * FRAME_COUNT), poses, scenes).frames.permute(
        0, 2, 3, 1
    )


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--characters", type=int, default=50)
    args = parser.parse_args()
    encoder, mismatches, distances = load_encoder(), defaultdict(list), defaultdict(list)
    for seed in range(args.characters):
        rng = random.Random(f"strangers {seed}")
        character = sample_character(rng, held_out=True)
        image = render_portrait(character, rng.choice(list(SCENES))).frames[0].permute(1, 2, 0)
        subject = Subject.from_identity(Identity.from_images(encoder, [image]))
        shirt = (character.shirt + rng.randrange(1, CLASS_COUNTS.shirt)) % CLASS_COUNTS.shirt
        windows = {
            "The character": render_window(character, rng),
            "The character in other light": (
                render_window(character, rng) * torch.tensor(rng.choice(ILLUMINANTS))
            ),
            "The character in another shirt": render_window(character._replace(shirt=shirt), rng),
            "Another character": render_window(sample_character(rng), rng),
        }
        for name, frames in windows.items():
            tracking = track_subject(subject, list(sample_frames(frames, 1)))
            stretch = summarize_verdicts(tracking.verdicts)
            mismatches[name].append(stretch.verdict is Verdict.SOMEONE_ELSE)
            if stretch.similarity is not None:
                distances[name].append(1 - stretch.similarity)
    rows = []
    for name, flags in mismatches.items():
        distance = f"{statistics.fmean(distances[name]):.2f}" if distances[name] else ""
        rows.append((name, {"Flagged": f"{sum(flags)} of {len(flags)}", "Mean distance": distance}))
    print_table("Window", rows)


if __name__ == "__main__":
    main()
