"""A cast, and shots with their own characters, models, seeds and strengths."""

import json

import pytest
import torch

NAMES = "anna", "ben", "cleo"


def list_read_names(requests):
    return [[character.name for character in request.characters] for request in requests]


def test_six_shots_show_the_character_that_each_names(
    run_long_video, build_cast, build_prompts, compute_color_error
):
    actions = "walks", "turns"
    shots = [
        f"{1.25 * i}s: cut to @{NAMES[i % 3]} {actions[i // 3]} on the beach" for i in range(6)
    ]
    outputs = run_long_video(
        cast=build_cast(), prompts=build_prompts(*shots), seconds=7.5, steps=12
    )
    assert len(outputs[5]) == 6
    for index, video in enumerate(outputs[5]):
        frames = video.get_components().images
        errors = [compute_color_error(frames, seed) for seed in range(3)]
        assert errors.pop(index % 3) < 0.1
        assert min(errors) > 0.3
        # A frozen video would pass the above.
        assert (frames[0] - frames[10]).abs().mean() > 0.005


def test_bank_equals_a_cast_of_one(run_node, run_long_video, frozen_subject):
    (cast,) = run_node("Character", bank=frozen_subject, name="anna")
    with_bank, with_cast = run_long_video(bank=frozen_subject), run_long_video(cast=cast)
    assert torch.equal(with_bank[1]["samples"], with_cast[1]["samples"])
    assert with_cast[2].bank is with_bank[4][0].subject.bank is frozen_subject.bank


def test_shot_reads_and_writes_only_its_own_characters(
    run_long_video, build_cast, build_prompts, window_requests
):
    cast = build_cast(is_frozen=False, description="a child")
    prompts = build_prompts("0s: @ben turns in the snow", "1.3s: cut to the beach")
    *_, grown, _, plan = run_long_video(cast=cast, prompts=prompts, seconds=2.5, steps=12)
    assert list_read_names(window_requests) == [["ben"], []]
    anchor_counts = [len(character.subject.bank.anchors) for character in grown]
    assert anchor_counts[0] == anchor_counts[2] == 1 < anchor_counts[1]
    assert len(cast[1].subject.bank.anchors) == 1
    plan = json.loads(plan)
    assert "a child" in plan["shots"][0]["prompt"]
    assert [list(window["identity"]) for window in plan["windows"]] == [["ben"], []]
    assert plan["windows"][0]["identity"]["ben"]["verdict"] == "present"


def test_shot_settings_act_in_that_shot_alone(run_node, run_long_video, demo, frozen_subject):
    lora_model = demo[0]["model"].clone()
    assert lora_model.add_patches({"diffusion_model.head.head.bias": (torch.full((64,), 0.2),)})

    def sample_shots(**middle_inputs):
        prompts = None
        for prompt, inputs in (("walks", {}), ("turns", middle_inputs), ("plays", {})):
            inputs = {"prompt": prompt, "seconds": 21 / 16, "prompts": prompts} | inputs
            (prompts,) = run_node("Shot", clip=run_node("DemoModel")[1], **inputs)
        videos = run_long_video(bank=frozen_subject, prompts=prompts, quality="lossless")[5]
        return [video.get_components().images for video in videos]

    baseline = sample_shots()
    assert [len(frames) for frames in baseline] == [21] * 3
    for inputs in ({"model": lora_model}, {"seed": 5}, {"strength": 0.0}):
        is_same = map(torch.equal, baseline, sample_shots(**inputs))
        assert list(is_same) == [True, False, True], inputs


def test_invalid_cast_is_refused_before_sampling(
    run_node, run_long_video, demo, build_cast, build_prompts, frozen_subject, window_requests
):
    cast, crowd, growing = build_cast(), build_cast(7), build_cast(is_frozen=False)
    everyone = " ".join(f"@{character.name}" for character in crowd)
    two_scenes = build_prompts("0s: @anna", "1s: cut to @anna")
    with_references = build_prompts("0s: @anna @ben [ref 1]", images=[torch.rand(1, 80, 80, 3)])
    clip = run_node("DemoModel")[1]
    (two_experts,) = run_node("Shot", clip=clip, prompt="x", low_noise_model=demo[0]["model"])
    cases = {
        "shot 2.*@dora": {"cast": cast, "prompts": build_prompts("0s: @anna", "1s: @dora")},
        "no shot names a character": {"cast": cast, "prompts": build_prompts("0s: walks")},
        "The cast has 7 characters": {"cast": crowd},
        "Shot 1 has 7 characters": {"cast": crowd, "prompts": build_prompts(f"0s: {everyone}")},
        "@anna is 64x64, but the video is 128x80": {"cast": build_cast(mask=torch.ones(64, 64))},
        "bank and cast are both": {"cast": cast, "bank": frozen_subject},
        "references and 2 characters": {"cast": cast, "prompts": with_references},
        "@anna grows": {"cast": growing, "prompts": two_scenes, "part": "1/2"},
        "only one model": {"prompts": two_experts},
    }
    for message, inputs in cases.items():
        with pytest.raises(ValueError, match=message):
            run_long_video(**inputs)
    assert window_requests == []
    with pytest.raises(ValueError, match="already has @ben"):
        run_node("Character", bank=frozen_subject, name=" @BEN", cast=cast)
