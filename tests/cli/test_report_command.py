import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from PIL import Image

from temporal_id.cli.main import main
from temporal_id.core.memory.bank import Anchor
from temporal_id.core.memory.bank_file import save_bank
from temporal_id.core.video.writer import open_video_writer
from temporal_id.demo.world.references import render_reference_image

pytest_plugins = ["temporal_id.tests.stubs"]


@pytest.fixture
def run_report(photographs, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    portrait = photographs["portrait"]
    Image.fromarray((255 * portrait).byte().numpy()).save("reference.png")
    with open_video_writer(Path("video.mp4"), 2, 432, 768) as write:
        write(torch.stack([portrait, portrait.roll(30, 1)]))

    def run(*options, video="video.mp4"):
        main(["report", video, "--reference", "reference.png", *map(str, options)])
        return capsys.readouterr().out

    return run


def test_report_lists_absent_metrics_and_keeps_existing_plot(run_report):
    Path("video-report.png").write_text("content")
    lines = run_report().splitlines()
    assert lines[0].split(None, 1) == [
        "Verdict",
        "present (samples: present 100%, absent 0%, someone else 0%)",
    ]
    assert lines[1].split()[:5] == "0.0 to 0.5 s present".split()
    assert lines[2].split(None, 1) == ["Face-Sim", "no value: no face model"]
    assert lines[3].endswith(" in 100% of samples")
    assert Image.open("video-report-2.png").width == 768
    assert Path("video-report.png").read_text() == "content"


def test_report_with_all_models_has_every_metric(run_report, face_pack, open_clip_directory):
    shutil.copytree(face_pack, "antelopev2/antelopev2")
    scores = json.loads(
        run_report("--face-model", "antelopev2", "--clip", open_clip_directory, "--json")
    )
    assert (scores["absent"], scores["face_detection_rate"]) == ({}, 1)
    assert scores["identity"] == scores["face_sim"] > 0.9
    assert scores["motion"] > 0.01


def test_written_anchors_of_a_bank_identify_but_do_not_score(
    subject, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    image = render_reference_image(3)
    with open_video_writer(Path("video.mp4"), 2, 80, 128) as write:
        write(torch.stack([image, image]))

    def report_with_anchors(*written):
        anchors = (*subject.bank.anchors, *written)
        save_bank(replace(subject.bank, anchors=anchors), Path("bank.safetensors"))
        main(["report", "video.mp4", "--bank", "bank.safetensors", "--json"])
        return json.loads(capsys.readouterr().out)

    without_anchor = report_with_anchors()
    with_anchor = report_with_anchors(Anchor(subject.encoder.detect_subject(image), 0.5))
    assert (without_anchor["verdict"], with_anchor["verdict"]) == ("someone else", "present")
    assert with_anchor["identity"] == pytest.approx(without_anchor["identity"], abs=0.05)
    assert with_anchor["identity"] < 0.6


def test_each_character_is_judged_in_the_shots_of_a_plan(subject, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("temporal_id.cli.commands.report.load_encoder", lambda *_: subject.encoder)
    anna, ben = map(render_reference_image, (0, 3))
    save_bank(subject.bank, Path("anna.safetensors"))
    Image.fromarray((255 * ben).byte().numpy()).save("ben.png")
    with open_video_writer(Path("video.mp4"), 2, 80, 128) as write:
        write(torch.stack([anna, ben]))
    shots = [
        {"shot": index + 1, "cut": True, "start_frame": index, "characters": [name]}
        for index, name in enumerate(["anna", "ben"])
    ]
    plan = {"version": 1, "fps": 2, "start_frame": 0, "end_frame": 2, "shots": shots}
    Path("plan.json").write_text(json.dumps(plan), encoding="utf-8-sig")
    cast = "--character Anna anna.safetensors --character @ben ben.png".split()
    main(["report", "video.mp4", *cast, "--plan", "plan.json", "--json"])
    characters = json.loads(capsys.readouterr().out)["characters"]
    assert {name: (x["verdict"], x["presence"]) for name, x in characters.items()} == {
        "anna": ("present", 1),
        "ben": ("present", 1),
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "one of the arguments --reference --bank --character is required"),
        ("--bank a --reference b", "not allowed with argument --bank"),
        ("--bank a --mask b", "--mask applies to --reference"),
        ("--character anna.png", "--character anna.png has 0 files"),
        ("--character anna a.safetensors b.png", "one bank or any number of images"),
        ("--character anna a.safetensors --character ANNA b.png", "has @anna twice"),
    ],
)
def test_conflicting_or_missing_reference_options_are_refused(options, message, capsys):
    with pytest.raises(SystemExit) as error:
        main(["report", "video.mp4", *options.split()])
    assert message in f"{error.value} {capsys.readouterr().err}"


def test_corrupt_video_or_image_is_reported_by_path(run_report):
    Path("truncated.mp4").write_bytes(Path("video.mp4").read_bytes()[:999])
    with pytest.raises(SystemExit, match=r"truncated\.mp4 is damaged"):
        run_report(video="truncated.mp4")
    Path("reference.png").write_bytes(Path("reference.png").read_bytes()[:999])
    with pytest.raises(SystemExit, match=r"reference\.png: .*truncated"):
        run_report()
