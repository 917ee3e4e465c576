"""The identity benchmark's trials: each generates and scores one video of one character."""

import random
from functools import cache
from typing import NamedTuple, Self

import torch
from torch import Tensor

from temporal_id.cli.diffusers_backend.backend import Job
from temporal_id.cli.diffusers_backend.models import DEMO_SAMPLING_CONFIG, WanModel, load_demo
from temporal_id.cli.encoders import load_encoder
from temporal_id.core.identity.encoder import Identity, IdentityEncoder
from temporal_id.core.memory.bank import DEFAULT_THRESHOLD, MAX_THRESHOLD, Subject
from temporal_id.demo.world.animation import sample_poses
from temporal_id.demo.world.character import Character, sample_character
from temporal_id.demo.world.references import render_portrait
from temporal_id.demo.world.renderer import SCENES, render_frames

from ..demo_model.classifier import AttributeClassifier, load_classifier
from .metrics import Metric, Metrics, compute_identity_metrics, compute_motion_metrics
from .runner import TrialConfig, generate_frames

TRIALS = ("ground-truth", "chaining", "memory", "frozen", "swapped")
ACTION = "plays"
POSITION_TOLERANCE = 4


class Case(NamedTuple):
    """A held-out character. The reference shows either side, in an independently sampled scene."""

    seed: int
    character: Character
    yaw: float
    x: float
    reference_scene: str
    scene: str

    @classmethod
    def from_seed(cls, seed: int) -> Self:
        rng = random.Random(f"identity benchmark {seed}")
        character = sample_character(rng, held_out=True)
        reference_scene, scene = rng.choices(list(SCENES), k=2)
        return cls(seed, character, 0.8 * (-1) ** seed, rng.uniform(40, 88), reference_scene, scene)

    @property
    def prompt(self) -> str:
        return f"{ACTION} {self.scene}"

    def render_image(self, scene: str) -> Tensor:
        return render_portrait(self.character, scene, self.yaw, self.x).frames[0].permute(1, 2, 0)

    def render_video(self, frame_count: int) -> Tensor:
        """Return ground-truth frames [frame, y, x, rgb]."""
        labels = torch.tensor([self.character] * frame_count)
        poses = sample_poses(ACTION, frame_count, random.Random(self.seed))
        scenes = torch.full((frame_count,), list(SCENES).index(self.scene))
        return render_frames(labels, poses, scenes).frames.permute(0, 2, 3, 1)


class Models(NamedTuple):
    generator: WanModel
    encoder: IdentityEncoder
    classifier: AttributeClassifier


@cache
def load_models() -> Models:
    return Models(load_demo(), load_encoder(), load_classifier())


def build_subject(case: Case, threshold: float = DEFAULT_THRESHOLD) -> Subject:
    identity = Identity.from_images(
        load_models().encoder, [case.render_image(case.reference_scene)]
    )
    return Subject.from_identity(identity, threshold)


def generate_case(
    config: TrialConfig, case: Case, subject: Subject | None, start_image: Tensor | None = None
) -> Tensor:
    job = Job(
        case.prompt,
        DEMO_SAMPLING_CONFIG._replace(steps=config.steps, window=config.schedule.window_length),
        seed=case.seed,
        strength=config.strength,
        settings=config.settings,
        start_image=start_image,
    )
    return generate_frames(load_models().generator, job, config.schedule, subject)


def score_video(frames: Tensor, case: Case) -> Metrics:
    prediction = load_models().classifier.classify_frames(frames)
    metrics = compute_identity_metrics(prediction, case.character, case.yaw)
    metrics |= compute_motion_metrics(prediction)
    offsets = (prediction.poses[prediction.present, 0] - case.x).abs()
    return metrics | {"at reference position": Metric.from_samples(offsets < POSITION_TOLERANCE)}


@torch.inference_mode()
def run_trial(name: str, config: TrialConfig, seed: int) -> Metrics:
    case = Case.from_seed(seed)
    match name:
        case "ground-truth":
            # Four times as long, to reduce the variance of the true rates.
            frames = case.render_video(4 * config.schedule.frame_count)
        case "chaining":
            frames = generate_case(config, case, None, start_image=case.render_image(case.scene))
        case "memory":
            frames = generate_case(config, case, build_subject(case))
        case "frozen":
            frames = generate_case(config, case, build_subject(case, MAX_THRESHOLD))
        case "swapped":
            # The same seed and prompt with the next character's bank, scored as that character.
            other = Case.from_seed(seed + 1)
            frames = generate_case(config, case, build_subject(other))
            original_error = score_video(frames, case)["error"]
            return score_video(frames, other) | {"error as the original": original_error}
        case _:
            raise ValueError(f"The trial is {name!r}, but must be one of {', '.join(TRIALS)}.")
    return score_video(frames, case)
