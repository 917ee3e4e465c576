import copy
import gc
import importlib
import os
import weakref

import pytest
import torch

from temporal_id.tests.harness import NODE_ID


@pytest.fixture(scope="module")
def prompts(comfy):
    return importlib.import_module("temporal_id.nodes.backend.sampling.prompts")


@pytest.fixture(scope="module")
def clip(run_node):
    return run_node("DemoModel")[1]


@pytest.fixture
def encoded_texts(clip, prompts, monkeypatch):
    """Each text that a CLIP encodes during the test, which starts with no stored encodings."""
    texts, tokenize = [], type(clip).tokenize

    def record_text(self, text):
        texts.append(text)
        return tokenize(self, text)

    monkeypatch.setattr(type(clip), "tokenize", record_text)
    prompts._encodings.clear()
    return texts


@pytest.fixture
def build_schedule(run_node, clip):
    def build(shots, character="", clip=clip, **inputs):
        texts = {"character": [character], "shots": [shots]}
        return run_node("PromptSchedule", clip=[clip], **texts, **inputs)[0]

    return build


@pytest.fixture
def append_shot(run_node, clip):
    return lambda prompts, prompt, **inputs: run_node(
        "Shot", clip=clip, prompts=prompts, prompt=prompt, **inputs
    )[0]


def test_each_shot_has_the_character_prompt_its_text_and_its_images(
    run_node, clip, prompts, build_schedule
):
    small_images, large_image = torch.rand(2, 8, 8, 3), torch.rand(1, 20, 30, 4)
    shots_text = "0 walks\r\n\r\n2,5 cut to a jump [ref 1, 3]\r\n0:04 walks [start 2]"
    schedule = build_schedule(shots_text, "On a beach", images=[small_images, large_image])
    shots = prompts.encode_schedule(schedule, {})
    assert [(s.start, s.cut) for s in shots] == [(0, False), (2.5, True), (4, True)]
    (stock,) = run_node("CLIPTextEncode", clip=clip, text="On a beach. a jump")
    assert torch.equal(shots[1].conditioning[0][0], stock[0][0])
    assert shots[0].conditioning is shots[2].conditioning
    assert [r.shape for r in shots[1].references] == [(8, 8, 3), (20, 30, 4)]
    assert shots[0].image is None
    assert torch.equal(shots[2].image, small_images[1])


def test_masks_follow_their_references(prompts, build_schedule):
    images, masks = torch.rand(3, 8, 8, 3), torch.rand(3, 8, 8)

    def encode_shot(**inputs):
        schedule = build_schedule("0 walks [ref 3] [start 1]", images=[images], **inputs)
        return prompts.encode_schedule(schedule, {})[0]

    assert torch.equal(torch.stack(encode_shot(masks=[masks]).reference_masks), masks[2:])
    assert torch.equal(torch.stack(encode_shot(masks=[masks[0]]).reference_masks), masks[:1])
    with pytest.raises(ValueError, match="3 images and 2 masks"):
        encode_shot(masks=[masks[:2]])

    api_graph = {
        "loader": {"class_type": "LoadImage", "inputs": {"image": "cutout.png"}},
        NODE_ID: {"class_type": "TemporalIDPromptSchedule", "inputs": {"masks": ["loader", 1]}},
    }
    shot = encode_shot(api_graph=api_graph, masks=[masks])
    assert shot.reference_masks == ()
    assert torch.equal(shot.references[0][..., 3], 1 - masks[2])
    assert torch.equal(shot.image, images[0])


def test_shot_nodes_and_tags_give_the_same_schedule(prompts, build_schedule, append_shot):
    images, model, low_noise_model = torch.rand(2, 8, 8, 3), object(), object()
    from_text = build_schedule(
        "0s: @anna walks [seed 7] [strength 0.5]\n0.1s: @anna waves [model 2] [end 2] [seed 0]\n"
        "0.3s: a lake [nobody] [start 1]\n1.3s-3s: cut to a beach",
        images=[images],
        models={"model_2": [model]},
        low_noise_models={"low_noise_model_2": [low_noise_model]},
    )
    chain = append_shot(None, "@anna walks", seconds=0.1, seed=7, strength=0.5)
    models = {"model": model, "low_noise_model": low_noise_model}
    chain = append_shot(
        chain, "@anna waves", seconds=0.2, cut=False, end_image=images[1:], **models
    )
    chain = append_shot(
        chain, "a lake", seconds=1, cut=False, characters="nobody", start_image=images[:1]
    )
    chain = append_shot(chain, " a beach\n", seconds=1.7)

    for schedule, ends in ((from_text, [None] * 4), (chain, [0.1, 0.3, 1.3, 3])):
        shots = prompts.encode_schedule(schedule, {"anna": "a fox"})
        assert [(s.start, s.cut, s.characters, s.seed, s.strength) for s in shots] == [
            (0, False, ("anna",), 7, 0.5),
            (0.1, False, ("anna",), None, 1),
            (0.3, True, (), None, 1),
            (1.3, True, None, None, 1),
        ]
        assert [s.end for s in shots] == ends
        assert [s.source_text for s in shots] == ["@anna walks", "@anna waves", "a lake", "a beach"]
        assert shots[1].text == "Anna is a fox. Anna waves"
        assert [s.models for s in shots[:2]] == [(None, None, ""), (model, low_noise_model, None)]
        assert torch.equal(shots[1].end_image, images[1])
        assert torch.equal(shots[2].image, images[0])


def test_shot_after_a_text_schedule_needs_its_end_time(prompts, build_schedule, append_shot):
    schedule = build_schedule("0s-4s: sits\n5s-8s: waves", "A fox")
    shots = prompts.encode_schedule(append_shot(schedule, "a lake", seconds=2), {})
    assert [(s.start, s.end) for s in shots] == [(0, None), (5, 8), (8, 10)]
    assert shots[2].text == "a lake"
    # ComfyUI caches `schedule`, which may also go directly to a sampler.
    assert prompts.encode_schedule(schedule, {})[-1].end is None
    with pytest.raises(ValueError, match=r"no end time.*'10s-15s:'"):
        append_shot(build_schedule("0s: sits\n10s: waves"), "a lake")


@pytest.mark.parametrize(
    ("prompt", "inputs", "message"),
    [
        ("sits <lora:hero:1>", {}, "prompt contains the tag <lora:hero:1>.*Load LoRA"),
        ("@anna sits", {"characters": "nobody"}, "shows nobody, but names @anna"),
        ("sits", {"seconds": 0}, "seconds is 0"),
        ("sits", {"strength": -1}, "strength is -1"),
        ("sits", {"end_image": torch.zeros(2, 8, 8, 3)}, "end_image is a batch or list of 2"),
    ],
)
def test_shot_rejects_bad_inputs(append_shot, prompt, inputs, message):
    with pytest.raises(ValueError, match=message):
        append_shot(None, prompt, **inputs)


def test_every_name_is_checked_before_any_encoding(prompts, build_schedule, encoded_texts):
    schedule = build_schedule("0s: sits\n5s: @eve waves")
    with pytest.raises(ValueError, match=r"shot 2: @eve .*The cast has anna, bob"):
        prompts.encode_schedule(schedule, {"anna": "", "bob": ""})
    with pytest.raises(ValueError, match=r"shot 2: @eve .*No cast is connected"):
        prompts.encode_schedule(schedule, {})
    assert encoded_texts == []


def test_only_changed_prompts_are_encoded(prompts, build_schedule, encoded_texts):
    for action, description in (("sits", "a fox"), ("runs", "a fox"), ("sits", "an owl")):
        schedule = build_schedule(f"0s: {action}\n5s: @anna waves")
        prompts.encode_schedule(schedule, {"anna": description})
    fox, owl = "Anna is a fox. Anna waves", "Anna is an owl. Anna waves"
    assert encoded_texts == ["sits", fox, "runs", owl]


def test_stored_encodings_are_bounded_and_freed_with_their_clip(
    clip, prompts, build_schedule, encoded_texts, monkeypatch
):
    monkeypatch.setattr(prompts, "MAX_UNUSED_ENCODINGS", 1)
    clip_copy = copy.copy(clip)
    for shots in ("0 a\n1 b\n2 c", "0 a\n1 b\n2 c", "0 a", "0 c\n1 b"):
        (shot, *_) = prompts.encode_schedule(build_schedule(shots, clip=clip_copy), {})
    prompts.encode_schedule(build_schedule("0 a"), {})
    assert encoded_texts == ["a", "b", "c", "b", "a"]

    encoding = weakref.ref(shot.conditioning[0][0])
    del clip_copy, shot, _
    gc.collect()
    assert encoding() is None


def test_model_digest_depends_only_on_the_models_ancestors(
    build_schedule, append_shot, tmp_path, monkeypatch
):
    monkeypatch.setitem(
        importlib.import_module("folder_paths").folder_names_and_paths,
        "loras",
        ([str(tmp_path)], set()),
    )
    (tmp_path / "hero.safetensors").write_bytes(b"weights")

    def build_graph(input_id, strength=1.0, key="lora", is_changed=False):
        lora = {"lora_name": "hero.safetensors", "strength_model": strength}
        return {
            key: {"class_type": "LoraLoaderModelOnly", "inputs": lora, "is_changed": is_changed},
            NODE_ID: {"inputs": {input_id: [key, 0], "prompt": key}},
        }

    def compute_digest(input_id="model", **changes):
        graph = build_graph(input_id, **changes)
        (shot,) = append_shot(None, "sits", api_graph=graph, **{input_id: object()})
        return shot.settings.models.digest

    digest = compute_digest()
    graph, models = build_graph("models.model_3", key="7"), {"model_3": [object()]}
    shots = build_schedule("0 runs [model 3]\n1 sits", api_graph=graph, models=models)
    assert [shot.settings.models.digest for shot in shots] == [digest, ""]

    with importlib.import_module("comfy_execution.utils").CurrentNodeContext("", NODE_ID, 1):
        second_item_digest = compute_digest()
    others = compute_digest(strength=0.5), compute_digest("low_noise_model"), second_item_digest
    assert len({digest, *others} - {None, ""}) == 4

    assert compute_digest(is_changed=[float("nan")]) is None
    os.utime(tmp_path / "hero.safetensors", (0, 0))
    assert compute_digest() is None


def test_replaced_text_samples_like_the_same_text_as_positive(
    run_node, demo, prompts, build_schedule
):
    inputs, _ = demo
    (shot,) = prompts.encode_schedule(build_schedule("0 walks in the snow"), {})

    def sample_latents(positive, text=None):
        (guider,) = run_node("BasicGuider", model=inputs["model"], conditioning=positive)
        if text:
            guider.original_conds = prompts.replace_text(guider.original_conds, text)
        return run_node(
            "SamplerCustomAdvanced",
            noise=run_node("RandomNoise")[0],
            guider=guider,
            sampler=run_node("KSamplerSelect", sampler_name="euler")[0],
            sigmas=torch.tensor([1.0, 0.0]),
            latent_image=inputs["latent_image"],
        )[0]["samples"]

    replaced = sample_latents(inputs["positive"], shot.conditioning)
    assert torch.equal(replaced, sample_latents(shot.conditioning))
    assert (replaced - sample_latents(inputs["positive"])).abs().mean() > 0.1


def test_only_the_text_is_replaced(comfy, prompts):
    preserved_keys = {
        "concat_latent_image": 1,
        "frame_rate": 24,
        "guidance": 6.0,
        "vace_frames": [2],
    }
    old_text_keys = {
        "attention_mask": 3,
        "conditioning_byt5small": 4,
        "unprocessed_ltxav_embeds": True,
    }
    entries = comfy.sampler_helpers.convert_cond(
        [["old", preserved_keys | old_text_keys | {"pooled_output": 5}]]
    )
    conds = {"positive": entries, "negative": entries}
    new = prompts.replace_text(conds, [["new", {"pooled_output": 6}]])
    (positive,) = new["positive"]
    del positive["uuid"], positive["model_conds"]
    assert positive == preserved_keys | {"cross_attn": "new", "pooled_output": 6}
    assert new["negative"][0]["cross_attn"] == conds["positive"][0]["cross_attn"] == "old"
    with pytest.raises(ValueError, match="no positive"):
        prompts.replace_text({"left": entries}, [["new", {}]])


def test_h3_encodes_a_shots_images_with_its_text(comfy, prompts, build_schedule):
    minimax = importlib.import_module("comfy.text_encoders.minimax")

    class ImageTokenClip(comfy.sd.CLIP):
        def encode_from_tokens_scheduled(self, tokens):
            return [token for token, _ in tokens["qwen3vl_32b"][0] if isinstance(token, dict)]

    clip = ImageTokenClip(no_init=True)
    clip.tokenizer, clip.tokenizer_options = minimax.MiniMaxH3Tokenizer(), {}
    images = [torch.rand(1, 32, 64, 4), torch.rand(1, 2688, 64, 3)]
    schedule = build_schedule("0 sits\n5 sits [ref 1] [start 2]", clip=clip, images=images)
    text_only, with_images = prompts.encode_schedule(schedule, {})
    assert text_only.conditioning == []
    assert [t["data"].shape for t in with_images.conditioning] == [(1, 1344, 32, 3), (1, 32, 64, 3)]


@pytest.mark.parametrize(
    ("extra", "first_window", "shot_tags", "expected"),
    [
        ({"minimax_refs": []}, False, [1], [0, 1, 2, 9]),
        ({"minimax_keyframes": []}, True, [1], [0, 1, 2, 9]),
        ({"minimax_keyframes": []}, False, [1], [9]),
        ({"minimax_refs": []}, True, [0], [9]),
    ],
)
def test_h3_keeps_only_the_image_tokens_that_apply_to_the_window(
    prompts, extra, first_window, shot_tags, expected
):
    tags = torch.tensor([1, 0, 0, 1, 1])
    old = {"cross_attn": torch.arange(5).view(1, 5, 1), "minimax_token_tags": tags} | extra
    text = [[torch.tensor([[[9]]]), {"minimax_token_tags": torch.tensor(shot_tags)}]]
    (new,) = prompts.replace_text({"positive": [old]}, text, first_window)["positive"]
    assert new["cross_attn"].flatten().tolist() == expected
    assert len(new["minimax_token_tags"]) == len(expected)
