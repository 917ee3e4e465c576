"""Edit Bank, the anchor previews, and the write decisions and references that nodes show."""

import json
from dataclasses import replace
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from temporal_id.core.memory.bank import Anchor
from temporal_id.core.video.writer import open_video_writer
from temporal_id.demo.world.references import render_reference_image


@pytest.fixture(scope="module")
def bank_nodes(run_node):
    return import_module("temporal_id.nodes.bank")


@pytest.fixture(scope="module")
def five_anchors(subject):
    """One reference and four written anchors, with orthogonal embeddings."""
    (detection,) = subject.bank.detections
    anchors = tuple(
        Anchor(replace(detection, embedding=embedding), 0.5 if index else None)
        for index, embedding in enumerate(torch.eye(5, len(detection.embedding)))
    )
    return subject._replace(bank=replace(subject.bank, anchors=anchors))


@pytest.fixture
def status_texts(comfy, monkeypatch):
    """The status texts that the running node sends to the editor."""
    texts = []
    instance = SimpleNamespace(
        send_progress_text=lambda text, _: texts.append(text),
        send_sync=lambda *_: None,
        client_id=None,
        prompt_queue=import_module("execution").PromptQueue(None),
    )
    monkeypatch.setattr("server.PromptServer.instance", instance, raising=False)
    with import_module("comfy_execution.utils").CurrentNodeContext("prompt", "node"):
        yield texts


@pytest.fixture
def job_outputs(run_node, monkeypatch):
    """What both samplers return to ComfyUI, with the UI output."""
    module = import_module("temporal_id.nodes.samplers")
    outputs, run_sampler = [], module._run_sampler

    def record_output(*arguments):
        outputs.append(run_sampler(*arguments))
        return outputs[-1]

    monkeypatch.setattr(module, "_run_sampler", record_output)
    return outputs


def list_numbers(edited, original):
    return [original.bank.anchors.index(anchor) + 1 for anchor in edited.bank.anchors]


@pytest.mark.parametrize(
    ("drop", "expected"),
    [
        (" ", [1, 2, 3, 4, 5]),
        ("2", [1, 3, 4, 5]),
        ("5,2, 2,", [1, 3, 4]),
        ("2 4;5", [1, 3]),
        ("2, 4 \N{EN DASH} 5", [1, 3]),
        ("2 To 4", [1, 5]),
        ("3..5", [1, 2]),
        ("#2 and #5", [1, 3, 4]),
    ],
)
def test_edit_bank_drops_anchors_numbered_from_one(run_node, five_anchors, drop, expected):
    (edited,) = run_node("EditBank", bank=five_anchors, drop=drop)
    assert list_numbers(edited, five_anchors) == expected


@given(st.lists(st.tuples(st.integers(1, 256), st.integers(0, 9))), st.sampled_from(",; \n"))
def test_formatted_ranges_are_parsed_back(bank_nodes, spans, separator):
    text = separator.join(
        f"{first}-{first + span}" if span else str(first) for first, span in spans
    )
    expected = [range(first, first + span + 1) for first, span in spans]
    assert bank_nodes._parse_anchor_ranges(text) == expected


@pytest.mark.parametrize(
    ("drop", "message", "is_rejected_when_queued"),
    [
        ("2, last", "'last'", True),
        ("2.5", r"'2\.5'", True),
        ("-1", "'-1'", True),
        ("3-", "'3-'", True),
        ("0-2", "'0-2', but anchors are numbered from 1", True),
        ("4-2", "Use 2-4", True),
        ("6", "anchor 6, but the last anchor of bank is 5", False),
        ("2-99999999999", "anchor 99999999999", False),
        ("1", "Every reference", False),
    ],
)
def test_edit_bank_names_a_bad_value(
    run_node, bank_nodes, five_anchors, drop, message, is_rejected_when_queued
):
    with pytest.raises(ValueError, match=message) as error:
        run_node("EditBank", bank=five_anchors, drop=drop)
    expected = str(error.value) if is_rejected_when_queued else True
    assert bank_nodes.EditBank.validate_inputs(drop) == expected


def test_edit_bank_drops_and_then_merges(run_node, five_anchors):
    (other,) = run_node("EditBank", bank=five_anchors, drop="2-4")
    (merged,) = run_node("EditBank", bank=five_anchors, drop="3-5", other_bank=other)
    assert list_numbers(merged, five_anchors) == [1, 2, 5]
    other = other._replace(bank=replace(other.bank, encoder_name="other"))
    with pytest.raises(ValueError, match="different encoders"):
        run_node("EditBank", bank=five_anchors, other_bank=other)


def test_bank_images_captions_only_its_preview(bank_nodes, five_anchors):
    output = bank_nodes.BankImages.PREPARE_CLASS_CLONE(None).execute(five_anchors)
    assert output.ui["text"][:2] == ["Anchor 1: reference", "Anchor 2: written"]
    assert len(output.ui["images"]) == 5
    # The anchors share their pixels, so only a caption can differ.
    assert torch.equal(output[0][1], output[0][2])
    previews, _ = bank_nodes.render_anchors(five_anchors.bank)
    assert not torch.equal(previews[1], previews[2])


def test_write_memory_shows_a_reason_for_each_frame(bank_nodes, subject, status_texts):
    (reference,) = subject.bank.detections
    masks = torch.stack([reference.mask, torch.zeros_like(reference.mask)]).float()
    node = bank_nodes.WriteMemory.PREPARE_CLASS_CLONE(None)
    ui_output = node.execute(subject, torch.stack([reference.image] * 2), masks).ui
    decisions = json.loads(json.dumps(ui_output))["write_decisions"]
    assert [(x["frame_index"], x["reason"]) for x in decisions] == [(0, "redundant"), (1, "absent")]
    assert status_texts == ui_output["text"]
    assert "1 of 2 sampled frames (1): the character is absent" in status_texts[0]


def test_sampler_reports_decisions_on_the_whole_timeline(
    run_node, run_long_video, subject, job_outputs, status_texts, caplog, tmp_path
):
    with open_video_writer(tmp_path / "prefix.mp4", 8, 80, 128) as write_chunk:
        write_chunk(render_reference_image(0).expand(8, -1, -1, -1))
    video = import_module("comfy_api.latest").InputImpl.VideoFromFile(str(tmp_path / "prefix.mp4"))
    (footage,) = run_node("Footage", extend=video)
    with caplog.at_level("INFO"):
        run_long_video(bank=subject, footage=footage, fps=8, seconds=4.5, steps=2)

    indices = [x["frame_index"] for x in job_outputs[0].ui["write_decisions"]]
    assert indices == sorted(set(indices))
    assert indices[0] < 8
    assert 30 <= indices[-1] < 36
    for heading in ("Footage:", "Window 1 of 2", "Window 2 of 2", "Whole video:"):
        (text,) = (text for text in status_texts if heading in text and "sampled frames" in text)
        (message,) = (x for x in caplog.messages if heading in x and "sampled frames" in x)
        assert set(message.removeprefix("Temporal-ID: ").splitlines()) <= set(text.splitlines())
    assert job_outputs[0].ui["status"] == status_texts[-1:]
    assert f"of {len(indices)} sampled frames" in status_texts[-1]


def test_sampler_previews_masked_references_before_the_first_step(
    comfy,
    run_node,
    run_long_video,
    frozen_subject,
    job_outputs,
    status_texts,
    window_requests,
    monkeypatch,
):
    previews = []

    def record_preview(value, total, preview, **_):
        if preview is not None:
            previews.append((len(window_requests), preview[1]))

    monkeypatch.setattr(comfy.utils, "PROGRESS_BAR_HOOK", record_preview)
    mask = torch.zeros(80, 128)
    mask[10:70, 40:90] = 1
    inputs = {"clip": [run_node("DemoModel")[1]], "character": [""], "shots": ["0s: walks [ref 1]"]}
    inputs["images"] = [render_reference_image(1)[None]]
    (shots,) = run_node("PromptSchedule", **inputs, masks=[mask])
    run_long_video(bank=frozen_subject, prompts=shots, seconds=0.5, steps=1)

    (anchor,) = window_requests[0].characters[0].anchors
    assert torch.equal(anchor.detection.mask, mask.bool())
    request_count, preview = previews[0]
    assert request_count == 0
    # Outside the mask the preview is tinted blue.
    red, _, blue = preview.getpixel((20, preview.height // 2))
    assert blue > red + 50
    assert len(job_outputs[0].ui["images"]) == 1
    assert "Shot 1, reference 1. No face used" in status_texts[-1]
    assert "The bank of shot 1 is frozen" in status_texts[-1]

    (shots,) = run_node("PromptSchedule", **inputs, masks=[torch.ones(64, 64)])
    with pytest.raises(ValueError, match=r"references of shot 1: .*mask is 64x64"):
        run_long_video(bank=frozen_subject, prompts=shots)
