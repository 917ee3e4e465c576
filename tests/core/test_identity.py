"""Detection, tracking and the write policy on rendered characters, whose masks are known."""

import itertools
import math

import pytest
import torch
from torchvision.transforms.functional import gaussian_blur

from temporal_id.benchmarks.totems import world as totems
from temporal_id.benchmarks.totems.model import to_frames
from temporal_id.core.identity.detection import compute_iou
from temporal_id.core.identity.encoder import Identity
from temporal_id.core.identity.matching import MIN_VERIFIED_SIMILARITY, compare_detections
from temporal_id.core.identity.sampling import SampledFrame, sample_frames
from temporal_id.core.identity.tracking import MAX_HISTORY_LENGTH
from temporal_id.core.identity.verdict import (
    FrameVerdict,
    Verdict,
    summarize_verdicts,
)
from temporal_id.core.image_ops import resize
from temporal_id.core.memory.bank_file import pack_bank
from temporal_id.core.memory.write import (
    WriteReason,
    format_decisions,
    track_subject,
    update_bank,
    write_footage,
)
from temporal_id.demo.world.character import Character
from temporal_id.demo.world.references import render_portrait
from temporal_id.demo.world.renderer import SCENES

CHARACTER = Character(hair=3, skin=1, shirt=5, glasses=1, mole=0, earring=2, flower=3)
IMPOSTOR = Character(hair=5, skin=3, shirt=2, glasses=0, mole=1, earring=0, flower=1)
TURN = (0.6, 0.0, -0.7, -1.4, -1.5)


def render_character(character=CHARACTER, scene="meadow", yaw=0.6, x=64.0):
    output = render_portrait(character, scene, yaw, x)
    return output.frames[0].permute(1, 2, 0), output.mask[0, 0]


def render_turn(yaws, character=CHARACTER, scene="meadow"):
    return [render_character(character, scene, yaw)[0] for yaw in yaws]


def compute_overlap(mask, expected):
    return compute_iou(mask, resize(expected, *mask.shape) > 0.5)


def track_frames(subject, frames, open_track=None, first_index=0):
    """Track with no cut detection, so that only the tracker can tell objects apart."""
    samples = [SampledFrame(*pair) for pair in enumerate(frames, first_index)]
    return track_subject(subject, samples, open_track)


def get_written(update):
    return [index for index, reason in update.decisions if reason is WriteReason.WRITTEN]


def write_frames(subject, frames):
    return update_bank(subject.bank, track_frames(subject, frames))


@pytest.fixture(scope="module")
def own_subject(build_subject):
    return build_subject(render_character()[0])


@pytest.mark.parametrize("scene", SCENES)
def test_cartoon_is_segmented_and_found_in_another_scene(encoder, own_subject, scene):
    image, figure = render_character(scene=scene, yaw=-1.2, x=45)
    assert compute_overlap(encoder.detect_subject(image).mask, figure) > 0.9
    assert (
        compute_overlap(track_frames(own_subject, [image]).verdicts[0].detection.mask, figure)
        > 0.85
    )


@pytest.mark.parametrize("scene", SCENES)
def test_subject_is_absent_from_empty_scene(own_subject, scene):
    assert (
        track_frames(own_subject, [render_character(scene=scene, x=-99)[0]]).verdicts[0].verdict
        is Verdict.ABSENT
    )


@pytest.mark.parametrize(
    "convert",
    [
        lambda x, m: (x.half(), m),
        lambda x, m: (x, m.bool()),
        lambda x, m: (x, torch.zeros(64, 64)),
        lambda x, m: (torch.cat([x, torch.ones_like(x[..., :1])], -1), None),
        lambda x, m: (torch.cat([x * (m[..., None] > 0), m[..., None]], -1), None),
        lambda x, m: (resize(x, 2500, 4000), m),
    ],
    ids=["float16", "boolean", "blank mask", "opaque", "cut-out", "huge"],
)
def test_image_formats_give_the_same_identity(encoder, convert):
    image, figure = render_character()
    detection = encoder.detect_subject(*convert(image, figure))
    assert compute_overlap(detection.mask, figure) > 0.85
    comparison = compare_detections(detection, encoder.detect_subject(image, figure))
    assert comparison.similarity > MIN_VERIFIED_SIMILARITY


def test_one_channel_is_gray(encoder):
    image, figure = render_character()
    gray = image.mean(-1, keepdim=True)
    one, three = (encoder.detect_subject(x, figure) for x in (gray, gray.repeat(1, 1, 3)))
    assert torch.equal(one.pixels, three.pixels)


def test_close_up_mask_is_not_inverted(encoder):
    mask = torch.ones(80, 128)
    mask[:10, 50:70] = 0
    assert torch.equal(encoder.detect_subject(render_character()[0], mask).mask, mask.bool())


def test_rounded_corners_are_not_the_subject(encoder):
    image, figure = render_character()
    alpha = torch.ones(80, 128, 1)
    alpha[:8, :8] = alpha[:8, -8:] = alpha[-8:, :8] = alpha[-8:, -8:] = 0
    assert compute_overlap(encoder.detect_subject(torch.cat([image, alpha], -1)).mask, figure) > 0.9


@pytest.mark.parametrize(
    ("image", "mask", "message"),
    [
        (torch.rand(10, 40, 3), None, "40x10 pixels, too small"),
        (torch.full((80, 80, 3), 0.3), None, "No subject"),
        (torch.full((80, 80, 3), torch.nan), None, "NaN"),
        (torch.rand(80, 160, 3), torch.ones(80, 80), "mask is 80x80 and the image is 160x80"),
        (torch.rand(80, 80, 3), torch.eye(80), "mask covers 80 pixels"),
    ],
)
def test_unusable_image_is_an_error(encoder, image, mask, message):
    with pytest.raises(ValueError, match=message):
        encoder.detect_subject(image, mask)


def test_repeated_image_is_one_reference(encoder):
    images, masks = zip(
        render_character(), render_character(yaw=0.3), render_character(), strict=True
    )
    assert len(Identity.from_images(encoder, images, masks).references) == 2


def test_bank_holds_one_color_outside_each_mask(own_subject):
    bank = write_frames(own_subject, render_turn(TURN, scene="beach")).bank
    tensors, _ = pack_bank(bank)
    assert len(bank.anchors) > 1
    assert {key.split(".")[1] for key in tensors} == {"pixels", "mask"}
    for detection in bank.detections:
        assert len(detection.pixels[~detection.mask].unique(dim=0)) == 1


def test_turn_writes_the_far_side_once(own_subject):
    tracking = track_frames(own_subject, render_turn(TURN, scene="beach"))
    update = update_bank(own_subject.bank, tracking)
    assert {3, 4} & set(get_written(update))
    assert update_bank(update.bank, tracking).bank.anchors == update.bank.anchors
    assert len(own_subject.bank.anchors) == 1


def test_fast_turn_writes_the_new_side(own_subject):
    yaws = [0.6 - 0.9 * step for step in range(7)]
    written = get_written(write_footage(own_subject, [(x, None) for x in render_turn(yaws)]))
    assert any(math.sin(yaws[index]) < -0.7 for index in written)


@pytest.mark.parametrize("seed", range(3))
def test_side_with_no_resemblance_to_the_reference_is_written(build_subject, seed):
    colors = totems.sample_colors(1, torch.Generator().manual_seed(seed))
    yaws = [math.pi / 2 + 0.9 * step for step in range(6)]
    poses = torch.tensor([[[11.3 + i / 2, totems.HEAD_Y, yaw] for i, yaw in enumerate(yaws)]])
    frames = to_frames(totems.render_clips(colors, poses)[0])
    written = get_written(write_frames(build_subject(frames[0]), frames))
    assert any(math.sin(yaws[index]) < -0.7 for index in written)


def test_verification_extends_both_ways_across_calls(own_subject):
    back, front = render_turn((3.1, 3.0)), render_turn((0.6, 1.8))
    from_behind = track_frames(own_subject, back)
    assert update_bank(own_subject.bank, from_behind).bank.anchors == own_subject.bank.anchors
    backward = track_frames(own_subject, front[::-1], from_behind.open_track, first_index=2)
    assert {0, 1} & set(get_written(update_bank(own_subject.bank, backward)))
    forward = track_frames(
        own_subject, back, track_frames(own_subject, front).open_track, first_index=2
    )
    assert {2, 3} & set(get_written(update_bank(own_subject.bank, forward)))


def test_open_track_has_bounded_history(own_subject):
    tracking = track_frames(own_subject, [render_character()[0]] * (MAX_HISTORY_LENGTH + 2))
    assert len(tracking.open_track.observations) == MAX_HISTORY_LENGTH


def test_track_is_identified_again_after_a_cut_or_an_exit(own_subject):
    front, side, back = render_turn((0.6, 1.8, 3.1))
    assert track_frames(own_subject, [front, side, back]).verdicts[-1].is_verified
    samples = [SampledFrame(0, front), SampledFrame(1, side), SampledFrame(2, back, True)]
    assert not track_subject(own_subject, samples).verdicts[-1].is_verified
    assert (
        not track_frames(own_subject, [front, side, render_character(x=-99)[0], back])
        .verdicts[-1]
        .is_verified
    )


def test_sampling_marks_a_cut_but_not_motion_or_held_frames():
    walk = [render_character(x=30 + 2.5 * step)[0] for step in range(12)]
    held = [frame for frame in walk for _ in range(3)]
    assert not any(sample.follows_cut for x in (walk, held) for sample in sample_frames(x, 4))
    samples = list(sample_frames(walk[:6] + walk[:6][::-1][5:] + walk[1:6], 4, first_index=100))
    assert [sample.frame_index for sample in samples] == [103, 107, 111]
    joined = walk[:6] + [render_character(IMPOSTOR, x=95 - 2.5 * step)[0] for step in range(6)]
    assert [sample.follows_cut for sample in sample_frames(joined, 4)] == [False, True, False]


@pytest.mark.parametrize("change", [{"hair": 4}, {"shirt": 1}, {"skin": 3}])
def test_character_with_one_other_color_is_not_written(own_subject, change):
    assert not get_written(
        write_frames(own_subject, render_turn((-0.9, -0.9), CHARACTER._replace(**change)))
    )


def test_return_from_the_far_side_is_written(own_subject):
    assert get_written(write_frames(own_subject, render_turn((-0.9, -0.9), scene="snow"))) == [0]


@pytest.mark.parametrize(("yaws", "index"), [((0.6, 0.6, -1.5), 2), ((-1.5, 0.6, 0.6), 0)])
def test_side_in_only_the_first_or_last_frame_is_written(own_subject, yaws, index):
    assert get_written(write_frames(own_subject, render_turn(yaws))) == [index]


def test_changing_detail_is_written_as_it_first_was(own_subject):
    for earrings in itertools.permutations((1, 2)):
        frames = [
            render_character(CHARACTER._replace(earring=earring), yaw=1.9)[0]
            for earring in earrings
        ]
        assert get_written(write_frames(own_subject, [render_character()[0], *frames])) == [1]


def test_unverified_back_is_written_only_under_a_mask(own_subject):
    image, figure = render_character(yaw=3.1)
    assert not get_written(write_footage(own_subject, [(image, None)]))
    assert get_written(write_footage(own_subject, [(image, figure)])) == [0]


def test_impostor_in_the_subjects_position_is_not_written(own_subject):
    update = write_frames(own_subject, [render_character()[0], *render_turn(TURN, IMPOSTOR)])
    assert update.bank.anchors == own_subject.bank.anchors
    assert "5 of 6 sampled frames (1, 2, 3, 4, 5): someone else" in format_decisions(
        update.decisions
    )


def test_only_an_impostor_is_someone_else(own_subject):
    def compute_verdict(character, light=1.0, x=64.0):
        frames = [light * render_character(character, "snow", yaw, x)[0] for yaw in (-1, 2, 3)]
        return summarize_verdicts(track_frames(own_subject, frames).verdicts)

    own, impostor, nobody = (
        compute_verdict(CHARACTER),
        compute_verdict(IMPOSTOR),
        compute_verdict(IMPOSTOR, x=-60),
    )
    at_dusk = compute_verdict(CHARACTER, light=torch.tensor([0.45, 0.5, 0.7]))
    assert [x.verdict for x in (own, at_dusk, nobody, impostor)] == [
        Verdict.PRESENT,
        Verdict.PRESENT,
        Verdict.ABSENT,
        Verdict.SOMEONE_ELSE,
    ]
    assert min(own.similarity, at_dusk.similarity) > impostor.similarity
    assert (nobody.similarity, nobody.presence) == (None, 0)


def test_summary_is_absent_if_most_frames_are_empty():
    verdicts = [Verdict.PRESENT] * 2 + [Verdict.ABSENT] * 3
    frames = [FrameVerdict(index, verdict) for index, verdict in enumerate(verdicts)]
    assert summarize_verdicts(frames[:4]).verdict is Verdict.PRESENT
    assert summarize_verdicts(frames)[2:4] == (Verdict.ABSENT, 0.4)


def test_summary_is_by_the_majority_of_frames_with_a_detection():
    verdicts = [Verdict.PRESENT] * 2 + [Verdict.ABSENT] + [Verdict.SOMEONE_ELSE] * 3
    frames = [FrameVerdict(4 * index, verdict) for index, verdict in enumerate(verdicts)]
    assert summarize_verdicts(frames).verdict is Verdict.SOMEONE_ELSE
    assert summarize_verdicts(frames[:5]).verdict is Verdict.PRESENT


def test_one_frame_outlier_is_not_written(own_subject):
    update = write_frames(own_subject, render_turn((0.6, 0.6, -1.5, 0.6)))
    assert (get_written(update), dict(update.decisions)[2]) == ([], WriteReason.OUTLIER)


@pytest.mark.parametrize("positions", [(40, 28, 14, 2, -10, -40), (-10, 2, 14)])
def test_exit_or_entrance_writes_nothing(own_subject, positions):
    assert not get_written(write_frames(own_subject, [render_character(x=x)[0] for x in positions]))


@pytest.mark.parametrize("positions", [(36, 30, 22, 22), (20, 20, 20, 20)])
def test_whole_subject_that_touches_the_side_is_written(own_subject, positions):
    poses = zip((0.6, 0.6, -1.5, -1.5), positions, strict=True)
    bank = write_frames(own_subject, [render_character(yaw=yaw, x=x)[0] for yaw, x in poses]).bank
    assert any(detection.is_truncated for detection in bank.detections)


def test_blurred_frame_is_not_written(own_subject):
    image, figure = render_character(yaw=3.1)
    blurred = gaussian_blur(image.permute(2, 0, 1), 11, 2.0).permute(1, 2, 0)
    assert write_footage(own_subject, [(blurred, figure)]) == (
        own_subject.bank,
        ((0, WriteReason.BLURRED),),
    )


def test_painted_portrait_is_segmented(encoder, photographs):
    mask = encoder.detect_subject(photographs["portrait"]).mask
    assert mask[90:233, 334:438].float().mean() > 0.95
    assert mask[:, :150].float().mean() < 0.05


def test_masked_group_photograph_stores_nobody_else(encoder, photographs, head_masks):
    (reference,) = Identity.from_images(encoder, [photographs["group"]], [head_masks[0]]).references
    assert reference.mask.sum() == head_masks[0].sum()
    assert len(reference.pixels[~reference.mask].unique(dim=0)) == 1


def test_people_in_a_group_do_not_verify_each_other(encoder, photographs, head_masks):
    heads = [encoder.detect_subject(photographs["group"], mask) for mask in head_masks]
    for pair in itertools.combinations(heads, 2):
        assert compare_detections(*pair).similarity < MIN_VERIFIED_SIMILARITY
    again = encoder.detect_subject(0.97 * photographs["group"], head_masks[0].roll(2, 1))
    assert compare_detections(again, heads[0]).similarity > MIN_VERIFIED_SIMILARITY
