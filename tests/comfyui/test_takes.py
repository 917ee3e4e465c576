"""Takes: what an edit samples again, redo, several takes, pins and parts."""

import json
import shutil
from typing import Any, NamedTuple

import pytest
import torch
from PIL import Image

SHOTS = "0s: walks on the beach", "1.25s: cut to turns in the snow", "3.5s: plays in the snow"


class Film(NamedTuple):
    plan: dict[str, Any]
    shot_frames: list[torch.Tensor]
    sampled_shots: list[int]
    audio: Any

    def get_pin(self, number):
        return f"{number}={self.plan['shots'][number - 1]['take']}"


@pytest.fixture
def run_film(run_long_video, build_prompts, frozen_subject, cache_inputs, window_requests):
    def run(shots=SHOTS, **changes):
        window_requests.clear()
        inputs = {"bank": frozen_subject, "seconds": 4.25, "steps": 3, "quality": "lossless"}
        outputs = run_long_video(prompts=build_prompts(*shots), **inputs | cache_inputs | changes)
        return build_film(outputs, window_requests)

    return run


def build_film(outputs, requests):
    return Film(
        json.loads(outputs[6]),
        [video.get_components().images for video in outputs[5]],
        sorted({request.window.shot_index + 1 for request in requests}),
        outputs[3],
    )


def assert_same_frames(first, second):
    assert [torch.equal(*pair) for pair in zip(first, second, strict=True)] == [True] * len(first)


@pytest.mark.parametrize(
    ("shots", "seconds", "sampled_shots"),
    [
        (("0s: hides at night", *SHOTS[1:]), 4.25, [1]),
        (
            ("0s: hides at night", "2s: cut to turns in the snow", "4.25s: plays in the snow"),
            5,
            [1],
        ),
        (
            (
                SHOTS[0],
                "1.25s: cut to x",
                "2.25s: cut to turns in the snow",
                "4.5s: plays in the snow",
            ),
            5.25,
            [2],
        ),
    ],
    ids=["prompt", "duration", "inserted shot"],
)
def test_edit_keeps_a_later_scene_with_a_frozen_bank(run_film, shots, seconds, sampled_shots):
    first, edited = run_film(), run_film(shots, seconds=seconds)
    assert edited.sampled_shots == sampled_shots
    assert_same_frames(first.shot_frames[-2:], edited.shot_frames[-2:])
    for before, after in zip(first.plan["shots"][-2:], edited.plan["shots"][-2:], strict=True):
        assert (before["is_reused"], after["is_reused"]) == (False, True)
        assert before["take"] == after["take"] is not None


def test_growing_bank_resamples_later_scenes_unless_they_are_pinned(run_film, subject):
    inputs = {"bank": subject, "steps": 12, "seconds": 2.5}
    shots, edited_shots = ((first, SHOTS[1]) for first in ("0s: turns", "0s: turns at night"))
    first = run_film(shots, **inputs)
    assert run_film(edited_shots, **inputs).sampled_shots == [1, 2]
    pinned = run_film(edited_shots, pin=first.get_pin(2), **inputs)
    assert pinned.sampled_shots == []
    assert_same_frames(first.shot_frames[1:], pinned.shot_frames[1:])
    assert [window["status"] for window in pinned.plan["windows"]] == ["reused", "pinned"]


def test_pinned_take_survives_edits_eviction_and_a_move(run_film, tmp_path):
    first = run_film()
    # Shot 3 continues shot 2, whose last frames now change.
    edited = run_film(pin=first.get_pin(3), redo="shots 2-3", seed=4)
    assert edited.sampled_shots == [1, 2]
    assert_same_frames(first.shot_frames[2:], edited.shot_frames[2:])
    assert not torch.equal(first.shot_frames[1][-1], edited.shot_frames[1][-1])

    # Shot 3 continues the pinned shot 2 in one film, and cuts in the other.
    with_cut = run_film((*SHOTS[:2], "3.5s: cut to plays"), pin=first.get_pin(2))
    assert_same_frames(first.shot_frames[:2], with_cut.shot_frames[:2])

    shutil.rmtree(next(tmp_path.rglob("windows")))
    moved_shots = "0s: turns in the snow", "1.5s: plays in the snow"
    moved = run_film(moved_shots, seconds=2.25, pin=first.get_pin(3), resume=False)
    assert moved.sampled_shots == [1]
    assert_same_frames(first.shot_frames[2:], moved.shot_frames[1:])
    with pytest.raises(ValueError, match=f"pinned take {first.get_pin(1)[2:]} is not in"):
        run_film(pin=first.get_pin(1))


def test_take_that_does_not_fit_is_refused(run_node, run_film, window_requests, tmp_path):
    first = run_film()
    (wide_latent,) = run_node("EmptyHunyuanLatentVideo", width=160, height=80, length=21)
    cases = {
        "it is 128x80, and the video is 160x80": {"latent_image": wide_latent},
        "it has 1 windows, and the shot needs 2": {"seconds": 5.25},
        "begins with a cut": {"shots": (*SHOTS[:2], "3.5s: cut to plays in the snow")},
    }
    for message, changes in cases.items():
        with pytest.raises(ValueError, match=f"does not fit shot 3: .*{message}"):
            run_film(pin=first.get_pin(3), **changes)
        assert window_requests == []
    (path,) = tmp_path.rglob("takes/*")
    path.write_bytes(path.read_bytes()[:-1] + b"\x7f")
    with pytest.raises(ValueError, match="checksum does not match"):
        run_film(pin=first.get_pin(3))


def test_other_takes_leave_the_film_unchanged_and_can_be_pinned(run_film, read_video, comfy):
    import folder_paths

    first, with_takes = run_film(), run_film(takes="2=3")
    assert with_takes.sampled_shots == [2]
    assert_same_frames(first.shot_frames, with_takes.shot_frames)
    shot = with_takes.plan["shots"][1]
    assert [take["variation"] for take in shot["other_takes"]] == [1, 2]
    assert len({shot["take"], *(take["take"] for take in shot["other_takes"])}) == 3

    take = shot["other_takes"][1]
    redone = run_film(redo="shot 2=2")
    assert (redone.sampled_shots, redone.plan["shots"][1]["take"]) == ([3], take["take"])
    pinned = run_film(pin=f"2={take['take']}")
    assert pinned.sampled_shots == []
    assert_same_frames(redone.shot_frames, pinned.shot_frames)
    video, thumbnail = (
        f"{folder_paths.get_temp_directory()}/{file['subfolder']}/{file['filename']}"
        for file in (take["video"], take["thumbnail"])
    )
    assert (read_video(video)[0] - pinned.shot_frames[1]).abs().mean() < 0.02
    assert Image.open(thumbnail).size == (128, 80)


def test_other_takes_and_pins_keep_the_audio(load_short_graph, cache_inputs, window_requests):
    from temporal_id.nodes.backend.sampling.prompts import EncodedShot

    graph = load_short_graph("ltx-2")
    prompts = [EncodedShot(start, False, "", graph.positive) for start in (0, 1)]

    def run(**changes):
        window_requests.clear()
        outputs = graph.run_long_sampler(57, prompts=prompts, **cache_inputs, **changes)
        return build_film(outputs, window_requests)

    first = run()
    for changes in ({"takes": "2=2"}, {"pin": first.get_pin(2)}):
        assert torch.equal(first.audio["waveform"], run(**changes).audio["waveform"])


def test_parts_join_to_the_whole_film(run_film, run_long_video, build_prompts):
    whole = run_film(resume=False)
    parts = [run_film(part=f"{number}/2", resume=False) for number in (1, 2)]
    assert [part.sampled_shots for part in parts] == [[1], [2, 3]]
    assert_same_frames(whole.shot_frames, parts[0].shot_frames + parts[1].shot_frames)
    assert [(x.plan["start_frame"], x.plan["end_frame"]) for x in parts] == [(0, 20), (20, 68)]
    outputs = run_long_video(prompts=build_prompts(*SHOTS), seconds=4.25, part="3/3")
    assert {type(output).__name__ for output in outputs} == {"ExecutionBlocker"}
