"""One suite over every family, each on ComfyUI's own classes with small random weights."""

import copy
from importlib import import_module

import pytest
import torch

from temporal_id.core.attention.read import compute_memory_attention
from temporal_id.core.freeinit.settings import FreeInitSettings
from temporal_id.core.memory.cast import CharacterAnchors
from temporal_id.core.memory.selection import rank_anchors
from temporal_id.core.memory.settings import MemorySettings

from short_graphs import FAMILIES, get_video_latents

READ_ALL_SETTINGS = MemorySettings(first_block=0.0, highest_sigma=1.0, capture="clean", age=0.0)


@pytest.fixture(params=FAMILIES)
def graph(request, load_short_graph):
    return load_short_graph(request.param)


def test_video_and_audio_have_the_requested_duration(graph, frozen_subject):
    frame_count = 2 * graph.window_length + 2
    video, latent, _, audio, *_ = graph.run_long_sampler(frame_count, bank=frozen_subject)
    components = video.get_components()
    assert components.images.shape == (frame_count, *graph.size, 3)
    assert components.frame_rate == graph.fps
    assert 0 <= len(graph.vae.decode(get_video_latents(latent))[0]) - frame_count < 17
    assert (audio is None) == (components.audio is None) == (graph.audio_vae is None)
    for track in filter(None, (audio, components.audio)):
        seconds = track["waveform"].shape[-1] / track["sample_rate"]
        assert seconds == pytest.approx(frame_count / graph.fps, abs=1 / graph.fps)
        assert track["waveform"].std() > 0


def test_window_at_strength_zero_equals_the_stock_sampler(graph, frozen_subject):
    actual = get_video_latents(
        graph.run_long_sampler(graph.window_length, bank=frozen_subject, strength=0.0)[1]
    )
    stock = get_video_latents(graph.run_stock_sampler())
    assert torch.equal(actual, stock[:, :, graph.reference_count :][:, :, : actual.shape[2]])
    with_memory = get_video_latents(
        graph.run_long_sampler(graph.window_length, bank=frozen_subject)[1]
    )
    assert (with_memory - actual).abs().max() > 1e-3


def test_each_shot_has_its_own_characters_and_model(
    graph, build_cast, window_requests, reads, monkeypatch
):
    calls = []
    # Random weights draw nobody, and searching for them takes longer than the rest.
    monkeypatch.setattr("temporal_id.core.pipeline.track_cast", lambda *_, **__: {})
    module = import_module("temporal_id.nodes.backend.sampling.prompts")
    models = module.ShotModels(graph.build_recording_model(calls))
    seconds = graph.window_length / graph.fps
    prompts = (
        module.EncodedShot(0, False, "", graph.positive, characters=("anna", "cleo")),
        module.EncodedShot(seconds, True, "", graph.positive, characters=(), models=models),
    )
    outputs = graph.run_long_sampler(2 * graph.window_length, cast=build_cast(), prompts=prompts)
    assert [[x.name for x in request.characters] for request in window_requests] == [
        ["anna", "cleo"],
        [],
    ]
    # In the last read, every video token reads a character, and some are barred from one.
    is_readable = torch.stack([group.bias for group in reads[-1].groups]).isfinite()
    assert is_readable.shape == (2, len(reads[-1].layout.times) * reads[-1].layout.frame_tokens)
    assert is_readable.any(0).all()
    assert not is_readable.all()
    assert len(calls) == 3
    assert get_video_latents(outputs[1]).isfinite().all()
    assert [video.get_frame_count() for video in outputs[5]] == [graph.window_length] * 2


def record_reads(run_node, graph, subject, reads, video, sigma):
    """Return each read in one step of a stock sampler whose video latents are set to `video`."""
    reads.clear()
    model = run_node(
        "ApplyMemory", model=graph.model, vae=graph.vae, bank=subject, settings=READ_ALL_SETTINGS
    )[0]

    def replace_video(apply_model, call):
        x = torch.zeros_like(call["input"])
        x.flatten()[: video.numel()] = video.flatten()
        return apply_model(x, torch.tensor([sigma]), **call["c"])

    model.set_model_unet_function_wrapper(replace_video)
    graph.run_stock_sampler(model=model, steps=1)
    return list(reads)


def test_only_video_tokens_read_and_only_in_self_attention(run_node, graph, subject, reads):
    blank = torch.zeros_like(get_video_latents(graph.latent))
    video = blank.clone()
    latent_count = graph.vae.encode(torch.zeros(graph.window_length, *graph.size, 3)).shape[2]
    video[:, :, graph.reference_count :][:, :, :latent_count].normal_()
    read, *later_reads = record_reads(run_node, graph, subject, reads, video, 0.5)
    call, blank_call = (
        read.inputs,
        record_reads(run_node, graph, subject, reads, blank, 0.5)[0].inputs,
    )

    # In the first block, the video's tokens are those whose queries depend on the video.
    is_video = (call.query != blank_call.query).any(-1).any(1)[0]
    memory_output = compute_memory_attention(*read)(torch.zeros_like(call.query))
    assert torch.equal(memory_output.any(-1).any(1)[0], is_video)
    assert (call.key != blank_call.key).any(-1).any(1).sum() == is_video.sum()
    assert all(later.inputs.key.shape == call.key.shape for later in later_reads)
    blocks = graph.model.model.diffusion_model.named_children()
    stacks = ("blocks", "transformer_blocks", "double_blocks", "single_blocks")
    assert 1 + len(later_reads) == sum(len(stack) for name, stack in blocks if name in stacks)


def test_cached_keys_match_the_models_keys_at_every_temporal_position(
    run_node, graph, subject, reads, monkeypatch
):
    """A first block's keys depend only on a token and its position, so a static video has them."""
    model = graph.model.model
    spec = import_module("temporal_id.nodes.backend.models").get_model_spec(graph.model, graph.vae)
    selector = import_module("temporal_id.nodes.backend.patches.memory").build_selector(
        spec, graph.vae
    )
    shape, anchors = get_video_latents(graph.latent).shape, rank_anchors(subject.bank)
    ((anchor, indices),) = selector.select_tokens(
        [CharacterAnchors("", anchors)], shape, READ_ALL_SETTINGS.token_share
    ).items()
    if "concat_mask" in graph.positive[0][1]:
        latents = model.latent_format.process_out(anchor.latent).expand(shape)
        concat_keys = {
            "concat_latent_image": latents,
            "concat_mask": torch.zeros_like(latents[:, :1]),
        }
        monkeypatch.setattr(
            graph, "positive", [[graph.positive[0][0], graph.positive[0][1] | concat_keys]]
        )

    read, *_ = record_reads(run_node, graph, subject, reads, anchor.latent.expand(shape), 0.0)
    ((keys, values, _),), layout = read.groups, read.layout
    times, columns = layout.get_position_ids()
    offsets = READ_ALL_SETTINGS.spread * columns[anchor.tokens[indices] % len(columns)]
    for frame, time in enumerate(times):
        tokens = read.start + frame * layout.frame_tokens + anchor.tokens[indices]
        shifted = layout.rope.build_rotation(time, offsets, layout.head_dim).apply(keys)
        torch.testing.assert_close(shifted, read.inputs.key[0, :, tokens], atol=0.01, rtol=0)
        torch.testing.assert_close(values, read.inputs.value[0, :, tokens], atol=1e-4, rtol=0)
    assert (keys - shifted).abs().max() > 0.1


def test_horizontal_rope_shift_matches_the_model(run_node, graph, subject, reads, monkeypatch):
    uniform_video = torch.randn_like(get_video_latents(graph.latent)[..., :1, :1, :1]).expand_as(
        get_video_latents(graph.latent)
    )
    concat_keys = {
        "concat_latent_image": uniform_video,
        "concat_mask": torch.zeros_like(uniform_video[:, :1]),
    }
    if "concat_mask" in (cond := graph.positive[0])[1]:
        monkeypatch.setattr(graph, "positive", [[cond[0], cond[1] | concat_keys]])
    read, *_ = record_reads(run_node, graph, subject, reads, uniform_video, 0.0)
    _, columns = read.layout.get_position_ids()
    row_keys = read.inputs.key[0, :, read.start : read.start + len(columns)]
    rotation = read.layout.rope.build_rotation(
        0 * columns, columns[0] - columns, row_keys.shape[-1]
    )
    shifted_keys = rotation.apply(row_keys)
    torch.testing.assert_close(shifted_keys, row_keys[:, :1].expand_as(row_keys), atol=0.01, rtol=0)
    assert (row_keys - row_keys[:, :1]).abs().max() > 0.1


def test_freeinit_runs_its_passes_in_each_window(graph, frozen_subject):
    apply_freeinit = import_module("temporal_id.nodes.backend.patches.freeinit").apply_freeinit
    patched_graph = copy.copy(graph)
    patched_graph.model = apply_freeinit(
        graph.model, FreeInitSettings(passes=2, coarse_to_fine=False)
    )
    actual = get_video_latents(patched_graph.run_long_sampler(graph.window_length)[1])
    stock = get_video_latents(patched_graph.run_stock_sampler())[:, :, graph.reference_count :][
        :, :, : actual.shape[2]
    ]
    torch.testing.assert_close(actual, stock)

    def sample_two_windows(graph):
        calls = []
        model = graph.build_recording_model(calls)
        latent = graph.run_long_sampler(graph.window_length + 1, model, bank=frozen_subject)[1]
        return get_video_latents(latent)[:, :, -1], [call["sigma"] for call in calls]

    baseline, baseline_sigmas = sample_two_windows(graph)
    refined, refined_sigmas = sample_two_windows(patched_graph)
    assert baseline_sigmas == pytest.approx([1, 2 / 3, 1 / 3] * 2, abs=1e-3)
    # A second pass starts just below 1, where the first pass's result still contributes.
    assert refined_sigmas == pytest.approx([1, 2 / 3, 1 / 3, 0.97, 2 / 3, 1 / 3] * 2, abs=1e-3)
    assert (refined - baseline).abs().max() > 0.1
