"""Shot and Prompt Schedule in the API format, on a real server."""

import pytest


def build_schedule(shots, inputs):
    inputs = {"clip": ["demo", 1], "character": "", "shots": shots} | inputs
    return {"class_type": "TemporalIDPromptSchedule", "inputs": inputs}


def build_shot(**changes):
    inputs = {"clip": ["demo", 1], "prompt": "walks", "seconds": 0.3, "cut": True}
    inputs |= {"characters": "", "seed": 0, "strength": 1.0}
    return {"class_type": "TemporalIDShot", "inputs": inputs | changes}


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (build_schedule("0s: a [model 2]", {"models.model_1": ["demo", 0]}), "model_2 is not conn"),
        (build_schedule("0s: a [end 1]", {}), "no image 1: images has 0"),
        (build_schedule("0s: @anna [nobody]", {}), "shot 1 shows nobody, but names @anna"),
        (build_schedule("0s: a", {"character": "<lora:x:1>"}), "Load LoRA"),
        (build_shot(prompt="walks [seed 7]"), "prompt contains the tag"),
        (build_shot(characters="anna & bob"), "not a valid name"),
        (build_shot(seconds=0), "smaller than min"),
    ],
)
def test_bad_shots_are_refused_when_queued(server, demo_graph, node, message):
    graph = demo_graph(prompts=["shots", 0]) | {"shots": node}
    # Encode Identity would be a valid output, with which ComfyUI accepts the job.
    del graph["identity"], graph["bank"], graph["sampler"]["inputs"]["bank"]
    with pytest.raises(AssertionError, match=f"/prompt: 400 .*{message}"):
        server.queue(graph)


def test_shot_follows_a_schedule_with_numbered_models(server, demo_graph):
    graph = demo_graph(prompts=["shot", 0], seconds=0.6, steps=1)
    graph["schedule"] = build_schedule("0s-0.3s: sits [model 2]", {"models.model_2": ["demo", 0]})
    graph["shot"] = build_shot(prompts=["schedule", 0], model=["demo", 0])
    assert len(server.run(graph)) == 1
