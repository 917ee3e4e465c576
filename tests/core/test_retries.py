import random

import pytest
import torch

from temporal_id.core.memory.cast import Character, create_cast
from temporal_id.core.pipeline import GenerationOptions, generate_video
from temporal_id.core.video.latents import Latents
from temporal_id.core.video.schedule import build_schedule
from temporal_id.demo.world.character import sample_character
from temporal_id.demo.world.references import render_portrait, render_reference_image

SUBJECT = sample_character(random.Random(0), held_out=True)
IMPOSTOR = SUBJECT._replace(hair=0, skin=0, shirt=5, glasses=1)
CLOSER_IMPOSTOR = IMPOSTOR._replace(hair=SUBJECT.hair, glasses=0)


class StubBackend:
    """Attempt n shows `characters`[n], where None is an empty scene."""

    def __init__(self, characters):
        self.characters, self.attempt_count = characters, 0

    def denoise(self, request):
        self.attempt_count += 1
        return Latents(torch.full((1, 1, 6, 1, 1), float(request.attempt_index)))

    def decode(self, latents):
        character = self.characters[int(latents.max())]
        frame = render_portrait(character or SUBJECT, "meadow", x=64 if character else -99).frames
        return frame.movedim(1, -1).repeat(21, 1, 1, 1)


@pytest.mark.parametrize(
    ("characters", "max_retries", "attempt_count", "kept_index"),
    [
        ([SUBJECT, IMPOSTOR], 1, 1, 0),
        ([None, SUBJECT], 1, 1, 0),
        ([IMPOSTOR, SUBJECT], 0, 1, 0),
        ([IMPOSTOR, SUBJECT, SUBJECT], 2, 2, 1),
        ([IMPOSTOR, CLOSER_IMPOSTOR, IMPOSTOR], 2, 3, 1),
    ],
)
def test_only_identity_mismatch_is_retried_and_best_attempt_is_kept(
    subject, characters, max_retries, attempt_count, kept_index
):
    backend = StubBackend(characters)
    (chunk,) = generate_video(
        backend, build_schedule(1, 21, 21), create_cast(subject), GenerationOptions(max_retries)
    )
    assert (backend.attempt_count, chunk.latents.video.max()) == (attempt_count, kept_index)
    assert chunk.cast[0].subject.bank.anchors == subject.bank.anchors


def test_each_character_of_a_cast_is_judged_and_written_separately(subject, build_subject):
    other = sample_character(random.Random(1), held_out=True)
    cast = Character("anna", subject), Character("ben", build_subject(render_reference_image(1)))
    backend = StubBackend([IMPOSTOR, other, SUBJECT])
    (chunk,) = generate_video(backend, build_schedule(0.4, 21, 21), cast, GenerationOptions(2))
    assert backend.attempt_count == 2
    assert {x.name: x.verdict.verdict for x in chunk.updates} == {
        "anna": "absent",
        "ben": "present",
    }
    assert chunk.cast[0].subject.bank.anchors == subject.bank.anchors
