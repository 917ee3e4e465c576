"""Real clips and photographs, at default settings and with no face model."""

import itertools
import os
from pathlib import Path

import av
import pytest
import torch

from temporal_id.cli.files import read_image
from temporal_id.core.evaluation.report import Report
from temporal_id.core.identity.encoder import Identity
from temporal_id.core.identity.segmenter import SegmentationStream
from temporal_id.core.image_ops import Box, center_crop_and_resize
from temporal_id.core.memory.bank import Subject
from temporal_id.core.memory.write import WriteReason, write_footage

# The frames of one_by_one.mp4 in which the man of man_from_behind.png is visible.
MAN_FRAMES = range(225, 450)


@pytest.fixture(scope="module")
def footage():
    directory = Path(os.environ.get("TEMPORAL_ID_FOOTAGE", ""))
    if not (directory / "one_by_one.mp4").exists():
        pytest.skip("Set TEMPORAL_ID_FOOTAGE to the directory that docs/benchmarks.md describes.")
    return directory


def read_frames(path, stop=None, step=1):
    with av.open(str(path)) as file:
        frames = itertools.islice(file.decode(video=0), 0, stop, step)
        return [torch.from_numpy(frame.to_ndarray(format="rgb24")) / 255 for frame in frames]


def write_frames(identity, frames):
    update = write_footage(Subject.from_identity(identity), [(frame, None) for frame in frames])
    return dict(update.decisions)


def create_report(identity, images):
    return Report.from_frames(
        identity, ((i / 2, (255 * x).round().byte()) for i, x in enumerate(images))
    )


@pytest.fixture(scope="module")
def man_mask(footage):
    return read_image(footage / "man_from_behind_mask.png")[..., 0]


@pytest.fixture(scope="module")
def man(encoder, footage):
    return Identity.from_images(encoder, [read_image(footage / "man_from_behind.png")])


def test_full_body_mask_matches_the_given_mask(man, man_mask):
    mask, expected = man.references[0].mask, man_mask > 0.5
    assert (mask & expected).sum() > 0.9 * expected.sum()
    # The given mask omits the head, which is above row 75.
    assert (mask & expected)[75:].sum() > 0.9 * mask[75:].sum()
    assert mask[15:55, 445:475].all()


@pytest.mark.parametrize(
    ("name", "region"),
    [
        # Generous boxes around the subject: top, left, bottom and right, as fractions.
        ("juggler.mp4", (0.05, 0.42, 1.0, 0.68)),
        ("woman_and_dog.mp4", (0.2, 0.12, 0.9, 0.42)),
        ("animals/dog5/00.jpg", (0.35, 0.1, 0.72, 1.0)),
    ],
)
def test_automatic_mask_lies_on_the_subject(encoder, footage, name, region):
    mask = encoder.detect_subject(read_frames(footage / name, stop=1)[0]).mask
    top, left, bottom, right = (round(x * n) for x, n in zip(region, mask.shape * 2, strict=True))
    inside = Box(top, left, bottom - top, right - left).crop(mask)
    assert inside.sum() > 0.95 * mask.sum()
    assert 0.15 < inside.float().mean() < 0.7


def test_other_people_in_the_same_room_are_not_written(encoder, footage):
    identity = Identity.from_images(encoder, read_frames(footage / "people/a_again.mkv", stop=1))
    names = "a_brother", "b_milk", "c_learn"
    clips = [read_frames(footage / f"people/{name}.mkv", stop=32) for name in names]
    reasons = write_frames(identity, [frame for clip in clips for frame in clip])
    refusals = {WriteReason.SOMEONE_ELSE, WriteReason.UNVERIFIED}
    assert {reason for index, reason in reasons.items() if index >= 32} <= refusals
    assert not {reason for index, reason in reasons.items() if index < 32} & refusals


@pytest.mark.parametrize("is_masked", [True, False])
def test_impostors_and_the_empty_room_are_not_written(man, man_mask, footage, is_masked):
    if is_masked:
        image = read_image(footage / "man_from_behind.png")
        man = Identity.from_images(man.encoder, [image], [man_mask])
    reasons = write_frames(man, read_frames(footage / "one_by_one.mp4", step=11))
    refusals = {WriteReason.SOMEONE_ELSE, WriteReason.UNVERIFIED, WriteReason.ABSENT}
    verified = [11 * index for index, reason in reasons.items() if reason not in refusals]
    # The given mask omits his head, so with it he need not be verified either.
    assert verified or is_masked
    assert all(index in MAN_FRAMES for index in verified)


def test_other_sides_of_a_masked_dog_are_written(encoder, footage):
    frames = read_frames(footage / "woman_and_dog.mp4", stop=33, step=8)
    _, dog = encoder.detector.detect_characters(frames[0])[:2]
    mask = SegmentationStream(encoder.segmenter, frames[0]).segment_box(dog.corners)
    subject = Subject.from_identity(Identity.from_images(encoder, frames[:1], [mask]))
    bank = write_footage(subject, [(frame, None) for frame in frames]).bank
    assert len(bank.anchors) >= 3
    # The woman stands in the left third of these frames.
    assert not any(x.mask[:, : x.mask.shape[1] // 4].any() for x in bank.detections[1:])


def test_report_on_the_empty_room_has_no_presence(man, footage):
    scores = create_report(man, read_frames(footage / "empty_room.mp4", step=20)).to_dict()
    assert (scores["presence"], scores["likeness"]) == (0, None)


def test_every_photograph_of_a_dog_outranks_other_breeds_and_the_cat(encoder, footage):
    def read_animal(name):
        paths = sorted(footage.glob(f"animals/{name}/*.jpg"))
        return [center_crop_and_resize(read_image(path)[..., :3], 512, 512) for path in paths]

    reference, *own = read_animal("dog")
    others = [image for name in ("dog2", "dog5", "cat") for image in read_animal(name)[::2]]
    report = create_report(Identity.from_images(encoder, [reference]), own + others)
    scores = [score or 0 for score in report.get_values("likeness")]
    assert min(scores[: len(own)]) > max(scores[len(own) :])


@pytest.mark.parametrize("edit", ["photographs", "dissolve"])
def test_look_alike_is_not_written_without_a_hard_cut(man, footage, edit):
    frames = read_frames(footage / "one_by_one.mp4", stop=856, step=15)
    if edit == "photographs":
        images, first_impostor = [frames[i // 15] for i in (240, 300, 435, 765, 795, 855)], 3
    else:
        weights, first_impostor = (0, 1 / 3, 2 / 3, 1, 1), 2
        images = [frames[300 // 15].lerp(frames[795 // 15], weight) for weight in weights]
    reasons = write_frames(man, images)
    refusals = {WriteReason.SOMEONE_ELSE, WriteReason.UNVERIFIED}
    assert {reasons[index] for index in range(first_impostor, len(images))} <= refusals
    assert set(reasons.values()) - refusals
