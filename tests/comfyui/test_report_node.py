import importlib
import json
from dataclasses import replace

import pytest
import torch

from temporal_id.core.memory.bank import Anchor
from temporal_id.core.memory.cast import Character
from temporal_id.demo.world.references import render_reference_image


def test_written_anchors_of_a_bank_identify_but_do_not_score(run_node, subject):
    image = render_reference_image(3)
    anchors = (*subject.bank.anchors, Anchor(subject.encoder.detect_subject(image), 0.5))
    bank = subject._replace(bank=replace(subject.bank, anchors=anchors))
    with_identity, with_bank = (
        json.loads(run_node("Report", images=image[None], **inputs)[1])
        for inputs in ({"identity": bank.identity}, {"bank": bank})
    )
    assert (with_identity["verdict"], with_bank["verdict"]) == ("someone else", "present")
    assert with_bank["identity"] == pytest.approx(with_identity["identity"], abs=0.05)
    assert with_bank["identity"] < 0.6


def test_ui_text_is_the_json_and_then_the_summary(run_node, subject):
    node = importlib.import_module("temporal_id.nodes.report").ReportNode
    reference = render_reference_image(0)
    images = torch.stack([reference, *[torch.full_like(reference, 0.5)] * 2])
    output = node.PREPARE_CLASS_CLONE({"hidden_inputs": {}}).execute(
        subject.identity, images=images, fps=1
    )
    json_text, summary = output.ui["text"]
    assert json_text == output.result[1]
    assert [x["verdict"] for x in json.loads(json_text)["stretches"]] == ["present", "absent"]
    assert summary.splitlines()[2].split() == "1.0 to 2.0 s absent".split()


def test_exactly_one_of_identity_bank_and_cast_is_required(run_node, subject):
    bank, cast = {"bank": subject}, {"cast": (Character("anna", subject),)}
    for inputs in ({}, bank | {"identity": subject.identity}, bank | cast):
        with pytest.raises(ValueError, match="exactly one of identity, bank and cast"):
            run_node("Report", images=torch.zeros(1, 80, 128, 3), **inputs)


def test_cast_is_judged_by_the_samplers_plan(run_node, run_long_video, frozen_subject):
    cast = (Character("anna", frozen_subject),)
    video, *_, plan = run_long_video(cast=cast, seconds=1.0, steps=1)
    scores = json.loads(run_node("Report", cast=cast, video=video, plan=plan)[1])
    assert (list(scores["characters"]), scores["stretches"][0]["shot"]) == (["anna"], 1)
    with pytest.raises(ValueError, match=r"lasts 0\.06 s, but the plan's lasts 1\.00 s"):
        run_node("Report", cast=cast, images=torch.zeros(1, 80, 128, 3), plan=plan)
