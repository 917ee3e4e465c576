import json
import weakref
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import ImageColor

from temporal_id.core.evaluation.cast_report import CastReport
from temporal_id.core.evaluation.metrics import BATCH_SIZE, FrameMetrics
from temporal_id.core.evaluation.report import VERDICT_COLORS, Report
from temporal_id.core.evaluation.worst_frames import FramePreview, WorstFrameSelector
from temporal_id.core.identity.clip import Clip, OpenClip
from temporal_id.core.identity.encoder import Identity
from temporal_id.core.identity.verdict import FrameVerdict, Verdict
from temporal_id.core.image_ops import resize
from temporal_id.demo.world.references import render_reference_image

pytest_plugins = ["temporal_id.tests.stubs"]


def add_timestamps(images, fps=2):
    return ((n / fps, (255 * image).round().byte()) for n, image in enumerate(images))


def compute_report(identity, images, fps=2, **options):
    report = Report.from_frames(identity, add_timestamps(images, fps), **options)
    return json.loads(CastReport((report,)).to_json())


def build_preview(seconds, verdict=Verdict.PRESENT, likeness=None, face_sim=None):
    frame_verdict = FrameVerdict(round(100 * seconds), verdict)
    metrics = FrameMetrics(seconds, seconds, face_sim, likeness, *[None] * 4, frame_verdict)
    return FramePreview(metrics, torch.zeros(1))


def get_worst_timestamps(previews):
    selector = WorstFrameSelector()
    for preview in previews:
        selector.add_frame(preview)
    return [frame.metrics.seconds for frame in selector.select_frames()]


@pytest.fixture(scope="module")
def mixed_report(subject):
    """Two seconds each of the character, an empty frame and another character."""
    reference = render_reference_image(0)
    shots = reference, torch.full_like(reference, 0.5), render_reference_image(3)
    images = [image for image in shots for _ in range(8)]
    with torch.no_grad():
        galleries, frames = {"": subject.bank.gallery}, add_timestamps(images, fps=4)
        return CastReport.from_frames(subject.encoder, galleries, frames, sample_rate=1)


def test_each_stretch_has_its_verdict(mixed_report):
    scores = json.loads(mixed_report.to_json())
    assert [(x["start_seconds"], x["end_seconds"], x["verdict"]) for x in scores["stretches"]] == [
        (0, 2, "present"),
        (2, 4, "absent"),
        (4, 5.75, "someone else"),
    ]
    own, missing, other = (stretch["identity"] for stretch in scores["stretches"])
    assert missing is None
    assert other < 0.6 < 0.9 < own
    assert scores["verdict_fractions"] == dict.fromkeys(Verdict, 0.3333)
    # The released keys count any subject, and list only samples that have a score.
    assert scores["presence"] == 0.6667
    assert [x["seconds"] // 2 for x in scores["worst_moments"]] == [2, 0]
    assert [line.split() for line in mixed_report.format_summary().splitlines()[1:4]] == [
        f"0.0 to 2.0 s present ({own:.2f})".split(),
        "2.0 to 4.0 s absent".split(),
        f"4.0 to 5.8 s someone else ({other:.2f})".split(),
    ]


def test_plot_shades_stretches_and_shows_worst_frames_with_masks(mixed_report):
    plot = mixed_report.plot()
    for column, verdict in zip((150, 450, 700), Verdict, strict=True):
        color = (255 * plot[60:320, column - 20 : column + 20]).flatten(0, 1).median(0).values
        assert tuple(color.round().tolist()) == ImageColor.getrgb(VERDICT_COLORS[verdict])

    verdicts = [frame["verdict"] for frame in mixed_report.to_dict()["worst_frames"]]
    assert verdicts == ["someone else", "absent"]
    # Two tiles are centered. Each 128×80 frame is scaled by 2, and letterboxed to 192 rows.
    tile, impostor = plot[692 + 16 : 692 + 176, 128:384], render_reference_image(3)
    errors = (resize(tile, 80, 128) - impostor).abs().amax(-1)
    shirt_errors, background_errors = errors[58:68, 56:72], errors[:, :20]
    assert shirt_errors.max() < 0.03 < 0.1 < background_errors.min()
    assert all(sample.verdict.detection is None for sample in mixed_report.worst.samples)


def test_worst_frames_rank_by_verdict_and_count_an_absent_run_once():
    previews = [build_preview(0, likeness=0.2), build_preview(2, likeness=0.9)]
    previews += [build_preview(seconds, Verdict.ABSENT) for seconds in range(4, 20)]
    previews += [build_preview(20, Verdict.SOMEONE_ELSE, likeness=0.7)]
    assert get_worst_timestamps(previews) == [20, 4, 0]


def test_worst_frames_rank_by_face_before_crop():
    scores = [(0.1, None), (0.9, 0.5), (0.3, 0.8)]
    previews = [build_preview(2 * n, Verdict.PRESENT, *pair) for n, pair in enumerate(scores)]
    assert get_worst_timestamps(previews) == [2, 4, 0]


@given(st.lists(st.floats(0, 1), min_size=28, max_size=80))
def test_worst_frames_start_at_the_minimum_and_are_spaced(scores):
    timestamps = get_worst_timestamps(
        build_preview(n / 2, likeness=x) for n, x in enumerate(scores)
    )
    selected_scores = [scores[round(2 * seconds)] for seconds in timestamps]
    assert selected_scores == [min(scores), *sorted(selected_scores)[1:]]
    first, second, third = sorted(timestamps)
    assert min(second - first, third - second) >= 2


def test_worst_frames_of_a_long_video_use_constant_memory():
    alive, max_alive = weakref.WeakSet(), 0

    def generate_previews():
        nonlocal max_alive
        for n in range(5000):
            preview = build_preview(n / 25, likeness=1 - n / 5000)
            alive.add(preview.image)
            max_alive = max(max_alive, len(alive))
            yield preview

    assert get_worst_timestamps(generate_previews())[0] == 4999 / 25
    assert max_alive <= 12


def test_static_video_has_the_same_identity_and_no_motion(subject):
    reference = render_reference_image(0)
    frozen = compute_report(subject.identity, [reference] * 3)
    moving = compute_report(subject.identity, [reference.roll(6 * n, 1) for n in range(3)])
    flickering = compute_report(
        subject.identity, [0.8 * reference + 0.2 * (n % 2) for n in range(3)]
    )
    # Both measure the masked subject, so its position in the frame has no effect.
    for scores in (frozen, moving):
        assert scores["identity"] > 0.9
        assert scores["subject_consistency"] > 0.95
    assert frozen["motion"] == 0 <= flickering["motion"] < moving["motion"] / 10


def test_impostor_frame_is_worst_and_missing_models_are_listed(subject):
    images = [render_reference_image(3 if n == 5 else 0) for n in range(10)]
    report = Report.from_frames(subject.identity, add_timestamps(images))
    scores = report.to_dict()
    assert [moment["seconds"] for moment in scores["worst_moments"]][:1] == [2.5]
    assert scores["worst_moments"][0]["identity"] < 0.75
    assert all(abs(moment["seconds"] - 2.5) >= 2 for moment in scores["worst_moments"][1:])
    assert scores["absent"] == {
        "face_sim": "no face model",
        "clip_i": "no CLIP model",
        "vcd": "no CLIP model",
    }
    assert scores["face_sim"] is scores["face_detection_rate"] is scores["vcd"] is None
    metric_keys = ["face_sim", "likeness", "clip_i", "subject_consistency", "vcd", "motion"]
    assert set(scores["over_time"]) == {"seconds", *metric_keys}
    assert list(scores) == [
        *"version identity basis".split(),
        *metric_keys,
        *"face_detection_rate presence absent worst_moments".split(),
        *"verdict verdict_fractions stretches worst_frames models over_time".split(),
    ]
    assert CastReport((report,)).plot().shape == (900, 768, 3)


def test_face_sim_skips_faceless_frames_and_reports_detection_rate(face_encoder, photographs):
    portrait = photographs["portrait"]
    impostor, empty = photographs["group"][600:1032, :768], torch.full_like(portrait, 0.5)
    scores = compute_report(
        Identity.from_images(face_encoder, [portrait]), [portrait, empty, impostor, portrait]
    )
    own, missing, other, _ = scores["over_time"]["face_sim"]
    assert other < 0.4 < 0.9 < own
    assert (missing, scores["face_detection_rate"], scores["basis"]) == (None, 0.75, "face_sim")
    assert scores["identity"] == pytest.approx((2 * own + other) / 3, abs=0.01)


def test_clip_i_compares_with_reference_and_vcd_with_previous_frame(subject, open_clip_directory):
    model = OpenClip(open_clip_directory)
    identity = replace(
        subject.identity, encoder=replace(subject.encoder, clip=Clip(model.name, model))
    )
    reference = render_reference_image(0)
    steady = compute_report(identity, [reference] * 5, fps=8)
    # Every sampled frame is the reference, so only VCD detects the flicker between them.
    flickering = compute_report(identity, [reference, 1 - reference] * 2 + [reference], fps=8)
    impostor = compute_report(identity, [render_reference_image(3)])
    assert steady["clip_i"] == pytest.approx(1, abs=0.02)
    assert min(steady["clip_i"], flickering["clip_i"]) > impostor["clip_i"]
    assert steady["vcd"] == 0 < 0.01 < flickering["vcd"]


def test_single_empty_frame_is_reported(subject):
    report = Report.from_frames(subject.identity, add_timestamps([torch.full((80, 128, 3), 0.5)]))
    assert (report.to_dict()["identity"], report.to_dict()["presence"]) == (None, 0)
    assert report.missing_metrics["motion"] == "the video is too short"
    assert report.to_dict()["verdict"] == "absent"
    assert CastReport((report,)).plot().isfinite().all()


def test_long_video_is_streamed(subject):
    alive, max_alive = weakref.WeakSet(), 0

    def generate_frames():
        nonlocal max_alive
        for n in range(1000):
            alive.add(pixels := torch.zeros(40, 64, 3, dtype=torch.uint8))
            max_alive = max(max_alive, len(alive))
            yield n / 25, pixels

    report = Report.from_frames(subject.identity, generate_frames(), sample_rate=0.25)
    assert report.get_values("seconds") == list(range(0, 40, 4))
    assert max_alive <= BATCH_SIZE
