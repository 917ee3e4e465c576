"""Several rendered characters in one frame, whose masks are known."""

import functools

import pytest

from temporal_id.core.identity.detection import compute_iou
from temporal_id.core.identity.matching import Gallery
from temporal_id.core.identity.sampling import SampledFrame
from temporal_id.core.identity.tracking import track_subjects
from temporal_id.core.identity.verdict import Verdict
from temporal_id.demo.world.character import Character
from temporal_id.demo.world.references import render_portrait

ANNA = Character(hair=3, skin=1, shirt=5, glasses=1, mole=0, earring=2, flower=3)
BEN = Character(hair=5, skin=3, shirt=2, glasses=0, mole=1, earring=0, flower=1)
IMPOSTOR = Character(hair=0, skin=0, shirt=0, glasses=0, mole=0, earring=1, flower=0)
LOOKALIKE = ANNA._replace(shirt=1)


def render_character(character, x, scene="beach"):
    output = render_portrait(character, scene, x=x)
    return output.frames[0].permute(1, 2, 0), output.mask[0, 0]


def render_group(positions):
    """`positions` maps each character to its x, from back to front."""
    image, _ = render_character(ANNA, -99)
    for character, x in positions.items():
        layer, mask = render_character(character, x)
        image = image.lerp(layer, mask[..., None])
    return image


def assert_located(frame, character, x):
    assert frame.is_verified
    assert compute_iou(frame.detection.mask, render_character(character, x)[1] > 0.5) > 0.8


@pytest.fixture(scope="module")
def track_positions(encoder):
    """Track a cast through frames of `render_group`, and return each character's verdicts."""

    @functools.cache
    def build_gallery(character):
        return Gallery(
            [encoder.detect_subject(*render_character(character, 64, "meadow")).remove_background()]
        )

    def track_cast(cast, *frame_positions):
        galleries = {str(character): build_gallery(character) for character in cast}
        frames = [SampledFrame(i, render_group(x)) for i, x in enumerate(frame_positions)]
        return [x.verdicts for x in track_subjects(encoder, galleries, frames).values()]

    return track_cast


def test_subjects_keep_their_ids_when_they_swap_positions(track_positions):
    positions = [{ANNA: 32, BEN: 96}, {ANNA: 35, BEN: 93}, {ANNA: 96, BEN: 32}]
    for character, verdicts in zip(
        (ANNA, BEN), track_positions((ANNA, BEN), *positions), strict=True
    ):
        for frame, expected in zip(verdicts, positions, strict=True):
            assert_located(frame, character, expected[character])


@pytest.mark.parametrize("other", [BEN, LOOKALIKE])
def test_hidden_subject_is_absent_and_is_found_after_the_crossing(track_positions, other):
    positions = [{ANNA: x, other: 128 - x} for x in (30, 44, 64, 88)]
    behind, in_front = track_positions((ANNA, other), *positions)
    assert behind[2].verdict is Verdict.ABSENT
    assert_located(in_front[2], other, 64)
    assert_located(behind[3], ANNA, 88)
    assert_located(in_front[3], other, 40)


def test_subjects_that_touch_are_split(track_positions):
    (anna,), (ben,) = track_positions((ANNA, BEN), {ANNA: 45, BEN: 83})
    assert_located(anna, ANNA, 45)
    assert_located(ben, BEN, 83)


def test_absent_subject_takes_neither_a_lookalike_nor_the_background(track_positions):
    (lookalike,), (anna,) = track_positions((LOOKALIKE, ANNA), {ANNA: 50})
    assert lookalike.verdict is Verdict.ABSENT
    assert_located(anna, ANNA, 50)


def test_third_character_beside_one_subject_is_the_impostor_of_the_other(track_positions):
    (anna,), (ben,) = track_positions((ANNA, BEN), {ANNA: 30, IMPOSTOR: 98})
    assert_located(anna, ANNA, 30)
    assert ben.verdict is Verdict.SOMEONE_ELSE
