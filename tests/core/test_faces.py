"""Real people, with a real detector. The recognizer is a stub that matches templates."""

import shutil
import sys
from dataclasses import replace

import pytest
import torch
from torchvision.transforms.functional import gaussian_blur

from temporal_id.core.identity.alignment import compute_alignment, crop_aligned_faces
from temporal_id.core.identity.encoder import Identity
from temporal_id.core.identity.faces import FaceModel
from temporal_id.core.identity.matching import compute_face_similarity
from temporal_id.core.identity.preview import FACE_BOX_COLOR, format_diagnostics, render_detections
from temporal_id.core.identity.sampling import SampledFrame
from temporal_id.core.identity.verdict import Verdict, summarize_verdicts
from temporal_id.core.image_ops import Box, resize
from temporal_id.core.memory.bank import Subject
from temporal_id.core.memory.selection import rank_anchors
from temporal_id.core.memory.write import track_subject, update_bank
from temporal_id.demo.world.references import render_reference_image

pytest_plugins = ["temporal_id.tests.stubs"]

FACE = Box(90, 334, 143, 104)
# Two adjacent people in the group, from above the head to the lap, in the same dark suit.
PERSON, IMPOSTOR = Box(650, 905, 300, 150), Box(650, 1070, 300, 150)


@pytest.fixture(scope="module")
def portrait_detection(face_encoder, photographs):
    return face_encoder.detect_subject(photographs["portrait"])


@pytest.fixture(scope="module")
def render_frame(photographs):
    """A frame with people pasted on gray, each given as (box, left edge, scale)."""

    def compose_frame(*people, hide_faces=False):
        canvas = torch.full((360, 640, 3), 0.6)
        for box, left, scale in people:
            crop = box.crop(photographs["group"]).clone()
            # Erase the adjacent people on both sides of the head.
            crop[:105, :38] = crop[:105, 108:] = crop[:14] = 0.6
            if hide_faces:
                crop[35:100, 45:110] = 0.7
            crop = resize(crop, round(scale * box.height), round(scale * box.width))
            position = Box(-max(0, 360 - len(crop)), -left, 360, 640)
            covered = position.crop(torch.ones_like(crop), repeat_edge=False)
            canvas = canvas.lerp(position.crop(crop, repeat_edge=False), covered)
        return canvas

    return compose_frame


@pytest.fixture(scope="module")
def person(face_encoder, render_frame):
    return Subject.from_identity(
        Identity.from_images(face_encoder, [render_frame((PERSON, 240, 1))])
    )


def track_frames(subject, frames, open_track=None):
    return track_subject(subject, [SampledFrame(*pair) for pair in enumerate(frames)], open_track)


def matches_subject(detection, subject):
    return compute_face_similarity(detection, subject.bank.references) > 0.7


def create_thumbnail(image, face):
    return resize(face.box.expand(0.5).crop(image), 12, 12)


def test_alignment_matches_insightface_and_is_differentiable(portrait_detection):
    from insightface.utils.face_align import norm_crop2

    landmarks = portrait_detection.face.landmarks[None]
    crop, transform = map(
        torch.tensor, norm_crop2(portrait_detection.pixels.numpy(), landmarks[0].numpy())
    )
    assert torch.allclose(compute_alignment(landmarks)[0], transform.float(), atol=1e-3)
    with torch.enable_grad():
        image = portrait_detection.image[None].requires_grad_()
        actual_crop = crop_aligned_faces(image, landmarks)
        actual_crop.sum().backward()
    assert (actual_crop[0] - crop / 255).abs().max() < 0.02
    assert FACE.crop(image.grad[0]).sum() > 0.5 * image.grad.sum() > 0


def test_embedding_matches_insightface(portrait_detection, face_pack):
    from insightface.app import FaceAnalysis

    (expected_face,) = FaceAnalysis(str(face_pack)).get(portrait_detection.pixels.flip(-1).numpy())
    assert portrait_detection.face.embedding @ torch.tensor(expected_face.normed_embedding) > 0.95


def test_mask_covers_face_and_body_and_no_background(portrait_detection):
    assert FACE.crop(portrait_detection.mask).float().mean() > 0.9
    assert portrait_detection.mask[300:, 280:520].float().mean() > 0.95
    assert not portrait_detection.mask[:, :150].any()


def test_face_that_fills_the_image_has_the_same_landmarks(
    face_encoder, photographs, portrait_detection
):
    tight = FACE.crop(photographs["portrait"])
    assert not face_encoder.faces.detect_faces(tight)
    detection = face_encoder.detect_subject(tight)
    assert (detection.face.landmarks - portrait_detection.face.relative_to(FACE).landmarks).norm(
        dim=1
    ).max() < 4
    assert compute_face_similarity(detection, [portrait_detection]) > 0.9


@pytest.mark.parametrize("rotation_count", [1, 2, 3])
def test_rotated_photograph_is_restored_to_upright(
    face_encoder, photographs, portrait_detection, rotation_count
):
    detection = face_encoder.detect_subject(photographs["portrait"].rot90(rotation_count))
    assert torch.equal(detection.pixels, portrait_detection.pixels)
    assert torch.equal(detection.mask, portrait_detection.mask)
    assert compute_face_similarity(detection, [portrait_detection]) > 0.999


@pytest.mark.parametrize(
    "variant",
    [
        lambda p, m: (
            torch.cat([p.where(m[..., None], torch.rand_like(p)), m[..., None]], -1),
            None,
        ),
        lambda p, m: (p.mean(-1, keepdim=True), None),
        lambda p, m: (p.half(), None),
        lambda p, m: (resize(p[60:280], 2292, 8000), None),
        lambda p, m: (resize(FACE.crop(p), 55, 40), None),
        lambda p, m: (p[:, 290:490], None),
        lambda p, m: (p, torch.zeros(64, 64)),
    ],
    ids=["cut-out", "gray", "float16", "8000 wide", "40 wide", "tall", "blank mask"],
)
def test_image_formats_give_the_same_face(face_encoder, photographs, portrait_detection, variant):
    detection = face_encoder.detect_subject(
        *variant(photographs["portrait"], portrait_detection.mask)
    )
    assert compute_face_similarity(detection, [portrait_detection]) > 0.9
    assert detection.face.box.width / detection.face.box.height == pytest.approx(
        104 / 143, rel=0.08
    )
    assert detection.face.is_under(detection.mask)


def test_face_below_min_height_is_an_error(face_encoder, photographs):
    images = [photographs["portrait"], resize(photographs["portrait"], 54, 96)]
    with pytest.raises(ValueError, match=r"Image 2 of 2: The largest face is 1\d pixels high"):
        Identity.from_images(face_encoder, images)


def test_cartoon_uses_the_semantic_stream_and_reports_it(face_encoder, subject):
    identity = Identity.from_images(face_encoder, [render_reference_image(0)])
    assert torch.equal(identity.references[0].embedding, subject.bank.detections[0].embedding)
    assert format_diagnostics(identity) == ["No face used: none was found."]
    assert format_diagnostics(subject.identity) == ["No face used: there is no face model."]


def test_largest_or_masked_face_is_selected_in_a_group(face_encoder, photographs, head_masks):
    group, faces = photographs["group"], face_encoder.faces
    all_faces = faces.detect_faces(group)
    assert len(all_faces) == 29
    largest = max(all_faces, key=lambda face: face.box.height * face.box.width)
    (marked,) = (face for face in all_faces if face.is_under(head_masks[2]))
    assert marked is not largest
    for mask, expected in ((None, largest), (head_masks[2], marked)):
        detection = face_encoder.detect_subject(group, mask)
        thumbnail = create_thumbnail(detection.image, detection.face)
        assert (
            min(all_faces, key=lambda f: (create_thumbnail(group, f) - thumbnail).norm())
            is expected
        )
        assert len(faces.detect_faces(detection.remove_background().image)) == 1
        frame = Box.from_mask((render_detections([detection])[0] == FACE_BOX_COLOR / 255).all(-1))
        assert frame == pytest.approx(detection.face.box, abs=12)


def test_several_photographs_form_one_identity_and_an_impostor_is_reported(
    face_encoder, photographs, render_frame
):
    portrait = photographs["portrait"]
    images = [portrait, resize(portrait[:300, 200:600], 900, 1200), render_frame((PERSON, 240, 1))]
    identity = Identity.from_images(face_encoder, images)
    assert len(Subject.from_identity(identity).bank.anchors) == 3
    assert format_diagnostics(identity)[:2] == ["Face and body."] * 2
    assert format_diagnostics(identity)[2].startswith("Image 3: not image 1's subject?")


def test_exit_and_blur_write_nothing_and_the_face_is_verified_on_return(person, render_frame):
    close = render_frame((PERSON, 200, 2)).permute(2, 0, 1)
    blurred = gaussian_blur(close, 25, 5.0).permute(1, 2, 0)
    frames = [render_frame((PERSON, 560, 1)), render_frame(), blurred, render_frame()]
    away = track_frames(person, frames)
    assert (update_bank(person.bank, away).bank.anchors, away.open_track) == (
        person.bank.anchors,
        None,
    )
    assert summarize_verdicts(away.verdicts).verdict is not Verdict.SOMEONE_ELSE
    (back,) = track_frames(person, [render_frame((PERSON, 100, 1.5))]).verdicts
    assert back.is_verified
    assert matches_subject(back.detection, person)


def test_hidden_face_continues_a_verified_track(person, render_frame):
    frames = [render_frame((PERSON, 200, 1.6), hide_faces=hidden) for hidden in (False, True)]
    last = track_frames(person, frames).verdicts[-1]
    assert (last.is_verified, last.detection.face) == (True, None)


def test_face_decides_when_two_people_swap_positions_and_sizes(person, render_frame):
    before = render_frame((PERSON, 40, 1), (IMPOSTOR, 300, 2))
    after = render_frame((IMPOSTOR, 40, 1), (PERSON, 300, 2))
    tracking = track_frames(person, [before, after])
    assert [x.detection.face.center[0] > 300 for x in tracking.verdicts] == [False, True]
    bank = update_bank(person.bank, tracking).bank
    assert len(bank.anchors) > 1
    for detection in bank.detections:
        assert matches_subject(detection, person)
        assert len(person.encoder.faces.detect_faces(detection.image)) == 1


def test_impostor_in_the_same_position_and_suit_is_someone_else(person, render_frame):
    own = track_frames(person, [render_frame((PERSON, 240, 1))])
    other = track_frames(person, [render_frame((IMPOSTOR, 240, 1))] * 2, own.open_track)
    own_stretch, other_stretch = (summarize_verdicts(x.verdicts) for x in (own, other))
    assert (own_stretch.verdict, other_stretch.verdict) == (Verdict.PRESENT, Verdict.SOMEONE_ELSE)
    assert other_stretch.identity_score < 0.2 < 0.8 < own_stretch.identity_score
    assert update_bank(person.bank, other).bank.anchors == person.bank.anchors


def test_clothes_below_a_close_up_are_written(face_encoder, render_frame):
    close, full = render_frame((PERSON, 100, 3)), render_frame((PERSON, 240, 1))
    subject = Subject.from_identity(Identity.from_images(face_encoder, [close]), budget=2)
    bank = update_bank(subject.bank, track_frames(subject, [full, close])).bank
    heights = [x.box.height / x.face.box.height for x, _ in rank_anchors(bank)]
    assert heights[0] < 2 < 3.5 < heights[1]


def test_arcface_drives_entropy_but_a_new_face_alone_is_not_novel(person):
    (reference,) = person.bank.detections
    face = reference.face._replace(embedding=reference.face.embedding.roll(50))
    drifted = replace(reference, face=face)
    expected = 1 - compute_face_similarity(drifted, [reference])
    assert person.bank.compute_entropy(drifted) == pytest.approx(expected)
    assert person.bank.compute_entropy(reference) < 1e-4
    assert person.bank.compute_novelty(drifted) < 1e-4


def test_recognizer_with_a_fixed_batch_works_and_has_its_own_name(
    face_encoder, face_pack, tmp_path, portrait_detection, write_recognizer
):
    shutil.copy(face_pack / "det_scrfd.onnx", tmp_path)
    write_recognizer(tmp_path / "templates.onnx", batch=1)
    model = FaceModel(tmp_path)
    face = model.embed_face(portrait_detection.image, portrait_detection.face)
    assert face.embedding.shape == (model.embedding_size,)
    assert model.name != face_encoder.face_name


def test_incomplete_or_corrupt_pack_is_an_error(face_pack, tmp_path):
    with pytest.raises(ValueError, match=r"no \.onnx files"):
        FaceModel(tmp_path)
    for name in ("det_scrfd.onnx", "templates.onnx"):
        (directory := tmp_path / name[:3]).mkdir()
        shutil.copy(face_pack / name, directory)
        with pytest.raises(ValueError, match="needs a detector with landmarks and a recognizer"):
            FaceModel(directory)
    (directory / "det.onnx").write_bytes((face_pack / "det_scrfd.onnx").read_bytes()[:9999])
    with pytest.raises(ValueError, match="tem is damaged"):
        FaceModel(directory)


def test_insightface_import_error_gives_the_install_command(face_pack, tmp_path, monkeypatch):
    (tmp_path / "insightface.py").write_text("raise ValueError('numpy.dtype size changed')")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("insightface", "insightface.app"):
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(ValueError, match=r"dtype size changed.*pip install insightface"):
        FaceModel(face_pack)
