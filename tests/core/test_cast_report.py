"""The report of several characters, with and without the sampler's plan."""

import json

import pytest

from temporal_id.core.evaluation.cast_report import CastReport
from temporal_id.core.evaluation.shot_list import ShotList
from temporal_id.core.identity.matching import Gallery
from temporal_id.core.video.plan import Plan, ShotDescription
from temporal_id.core.video.schedule import build_schedule
from temporal_id.demo.world.references import render_reference_image

FPS = 4


def build_plan(*shots, start_frame=0):
    """Each of `shots` is a frame count and its characters, and begins with a cut."""
    records, frame = [], start_frame
    for number, (frame_count, names) in enumerate(shots, 1):
        records.append({"shot": number, "cut": True, "start_frame": frame, "characters": names})
        frame += frame_count
    plan = {"version": 1, "fps": FPS, "start_frame": start_frame, "end_frame": frame}
    return json.dumps(plan | {"shots": records})


def get_stretches(scores):
    return [(x.get("shot"), x["start_seconds"], x["verdict"]) for x in scores["stretches"]]


@pytest.fixture(scope="module")
def report_film(subject):
    """Report on static shots, each a frame count and a demo character, at one sample a second."""
    other = subject.encoder.detect_subject(render_reference_image(3)).remove_background()
    galleries = {"anna": subject.bank.gallery, "ben": Gallery([other])}

    def build_report(shots, plan=None):
        images = [x for count, seed in shots for x in [render_reference_image(seed)] * count]
        frames = ((n / FPS, (255 * x).round().byte()) for n, x in enumerate(images))
        shot_list = ShotList.from_plan(plan) if plan else None
        return CastReport.from_frames(subject.encoder, galleries, frames, 1, shot_list)

    return build_report


def test_one_character_is_not_the_impostor_of_another(report_film):
    scores = report_film([(8, 0), (4, 3)]).to_dict()
    anna, ben = scores.pop("characters").values()
    assert get_stretches(anna) == [(None, 0, "present"), (None, 2, "absent")]
    assert get_stretches(ben) == [(None, 0, "absent"), (None, 2, "present")]
    assert min(anna["identity"], ben["identity"]) > 0.9
    assert scores == ben | {"character": "ben", "verdict": "absent"}
    assert scores["motion"] > 0


def test_plan_judges_each_character_in_its_own_shots(report_film):
    # Shot 2 lies between two regular samples, and shot 3 shows the wrong character.
    plan = build_plan((5, ["anna"]), (2, ["ben"]), (1, ["ben"]), (2, []), start_frame=40)
    report = report_film([(5, 0), (2, 3), (1, 0), (2, 3)], plan)
    anna, ben = report.to_dict()["characters"].values()
    assert get_stretches(anna) == [(1, 0, "present")]
    assert get_stretches(ben) == [(2, 1.25, "present"), (3, 1.75, "absent")]
    assert (anna["stretches"][0]["end_seconds"], anna["presence"], ben["presence"]) == (
        1.25,
        1,
        0.5,
    )
    assert [x is None for x in anna["over_time"]["likeness"]] == [False] * 2 + [True] * 3
    assert anna["motion"] == 0
    assert "absent in shot 3" in report.format_summary().split("@ben")[1]
    assert report.plot().shape == (2 * (432 + 208) + 260, 768, 3)


def test_character_of_no_shot_is_omitted(report_film):
    assert list(report_film([(1, 3)], build_plan((1, ["ben"]))).to_dict()["characters"]) == ["ben"]


def test_samplers_plan_is_read():
    schedule = build_schedule(3, 16, 21, 5)
    plan = Plan(schedule, (80, 128), schedule.windows, [ShotDescription("walks", [""])], {})
    shot_list = ShotList.from_plan(json.dumps(plan.to_dict()).encode("utf-16"))
    shot_list.check_inputs(["anna"], 3.02)
    assert (shot_list.duration, shot_list.find_shot(2.9).number) == (3, 1)


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ("0s: walks", "plan is not a sampler's plan output: Extra data"),
        ("[]", "is not a sampler's plan output"),
        ('{"version": 1, "identity": 0.9}', "has no 'fps' key"),
        ('{"version": 2}', "its version is 2"),
        (build_plan((16, ["anna"])), "lasts 1.00 s, but the plan's lasts 4.00 s"),
        (build_plan((4, ["ben"])), "shots have @ben, but the report has @anna"),
        (build_plan((4, [])), "No shot of the plan has a character"),
    ],
)
def test_unusable_plan_is_an_error(plan, message):
    with pytest.raises(ValueError, match=message):
        ShotList.from_plan(plan).check_inputs(["anna"], 1.0)
