"""The user's attention kernel runs once in every block, with or without the memory."""

import copy
import gc
import sys
import weakref
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from temporal_id.core.attention import read
from temporal_id.core.memory.settings import AUTO_SETTINGS

from short_graphs import get_video_latents

FAMILIES = ["wan", "wan 5b", "vace", "ltx", "ltx guides", "ltx-2", "hunyuan", "hunyuan 1.5", "h3"]
OVERRIDE_KEY = "optimized_attention_override"


def is_capture_pass(options):
    return "uuids" not in options["transformer_options"]


def add_override(model, context):
    def run_override(backend, query, key, *args, **options):
        context.calls.append((query.shape, key.shape))
        return backend(query, key, *args, **options)

    model.model_options["transformer_options"][OVERRIDE_KEY] = run_override
    return model


def add_in_place_kernel(model, context):
    """Centering the keys leaves a softmax unchanged, but not its log-sum-exp."""

    def run_override(backend, query, key, *args, **options):
        context.calls.append((query.shape, key.shape))
        key -= key.mean(-2, keepdim=True)
        output = backend(query, key, *args, **options)
        query.zero_()
        return output

    model.model_options["transformer_options"][OVERRIDE_KEY] = run_override
    return model


def add_checkpoint_kernel(model, context):
    attention = import_module("comfy.ldm.modules.attention")

    def run_checkpoint_kernel(*args, **options):
        if not is_capture_pass(options):
            context.calls.append([(x if torch.is_tensor(x) else x.peek()).shape for x in args[:2]])
        return attention.attention_pytorch(*args, **options)

    for module in model.model.diffusion_model.modules():
        if isinstance(module, attention.ComfyAttention):
            context.monkeypatch.setattr(module, "function", run_checkpoint_kernel)
    return model


def add_sparse_patch(model, context, selection=None):
    """ComfyUI's own node. Its CUDA kernels are replaced by dense attention, and counted."""
    selection = selection or {"selection": "sol-attn"}
    (model,) = context.run_node(
        "BlockSparseAttention", model=model, selection=selection, min_tokens=0
    )
    node_class = import_module("nodes").NODE_CLASS_MAPPINGS["BlockSparseAttention"]
    module, eager = (
        sys.modules[node_class.__module__],
        import_module("comfy_kitchen.backends.eager"),
    )

    def run_kernel(query, key, value, mask=None, **_):
        context.calls.append((query.shape, key.shape))
        inputs = (x.transpose(1, 2) for x in (query, key, value))
        return F.scaled_dot_product_attention(*inputs, mask).transpose(1, 2)

    def run_chunked_kernel(chunks, count, heads, rope, norm_weights, rope_eps, block_len=None, **_):
        query, key, value = torch.cat(list(chunks())).view(1, count, 3, heads, -1).unbind(2)
        query, key = eager.rms_rope_split_half(
            query, key, rope, *norm_weights, epsilon=rope_eps, rot_dim=2 * rope.shape[-3]
        )
        mask = None if block_len is None else (torch.arange(64) < block_len[:, None]).view(1, -1)
        statistics = torch.zeros(heads, 128)
        return run_kernel(query, key, value, mask).contiguous(), statistics, statistics

    kernels = SimpleNamespace(sol_attn=run_kernel, sol_attn_chunked=run_chunked_kernel)
    context.monkeypatch.setattr(module, "ck", kernels)
    context.monkeypatch.setattr(module, "h3_eligible", lambda *_: True)
    context.monkeypatch.setattr(module, "_ineligible", lambda q, k, *_: q.shape != k.shape or None)
    context.monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    return model


def add_vsa_patch(model, context):
    return add_sparse_patch(model, context, {"selection": "vsa", "keep_percent": 10.0})


@pytest.fixture
def sample(run_node, frozen_subject):
    def sample_stock(graph, model, strength=None, settings=None):
        if strength is not None:
            inputs = {"vae": graph.vae, "bank": frozen_subject, "settings": settings}
            (model,) = run_node("ApplyMemory", model=model, strength=strength, **inputs)
        return get_video_latents(graph.run_stock_sampler(model=model, steps=2))

    return sample_stock


PATCHES = add_override, add_in_place_kernel, add_checkpoint_kernel, add_sparse_patch
# Sparse attention declines every call with a mask, and these graphs' self-attention has one.
MASK_KEYS = {"ltx guides": "guide_attention_entries", "hunyuan": "attention_mask"}


@pytest.mark.parametrize(
    ("family", "add_patch"),
    [
        *(
            (family, add_patch)
            for family in FAMILIES
            for add_patch in PATCHES
            # With guides, one block's calls share their keys, which such a kernel would corrupt.
            if (family, add_patch) != ("ltx guides", add_in_place_kernel)
        ),
        ("h3", add_vsa_patch),
    ],
)
def test_user_attention_runs_once_in_each_block(
    run_node, load_short_graph, sample, monkeypatch, family, add_patch
):
    graph = load_short_graph(family)
    if add_patch is add_sparse_patch and family in MASK_KEYS:
        graph, (states, extras) = copy.copy(graph), graph.positive[0]
        graph.positive = [[states, extras | {MASK_KEYS[family]: None}]]
    expected = sample(graph, graph.model, 1.0)
    context = SimpleNamespace(calls=[], run_node=run_node, monkeypatch=monkeypatch)
    model, results, calls = add_patch(graph.model.clone(), context), [], []
    for strength in (None, 0.0, 1.0):
        results.append(sample(graph, model, strength))
        calls.append(context.calls.copy())
        context.calls.clear()
    stock, disabled, with_memory = results
    spec = import_module("temporal_id.nodes.backend.models").get_model_spec(graph.model, graph.vae)
    assert len(calls[0]) >= 2 * len(spec.block_slots)
    assert calls[0] == calls[1] == calls[2]
    assert torch.equal(disabled, stock)
    # Each stub computes dense attention, so the memory must act as it does without the patch.
    assert (with_memory - expected).abs().max() < 0.02 * (with_memory - stock).abs().max()


def test_memory_is_merged_with_the_user_output(load_short_graph, sample):
    def run_override(backend, query, key, value, *args, **options):
        return backend(query, key, -value, *args, **options)

    graph = load_short_graph("wan")
    model = graph.model.clone()
    model.model_options["transformer_options"][OVERRIDE_KEY] = run_override
    faint, user, default = (
        sample(graph, model, 1e-6),
        sample(graph, model),
        sample(graph, graph.model),
    )
    assert (faint - user).abs().max() < 1e-3 * (faint - default).abs().max()


@pytest.mark.parametrize(
    ("family", "expected"),
    [("wan", (0.6, 1.0, 3.0)), ("ltx-2", (0.5, 0.77, 0.0)), ("h3", (0.5, 1.0, 3.0))],
)
def test_each_family_has_its_own_defaults(run_node, load_short_graph, sample, family, expected):
    graph = load_short_graph(family)
    (untouched,) = run_node("MemorySettings")
    first_block, last_block, age = expected
    spec = import_module("temporal_id.nodes.backend.models").get_model_spec(graph.model, graph.vae)
    resolved = untouched.resolve(spec.memory_defaults)
    assert untouched == AUTO_SETTINGS
    assert (resolved.first_block, resolved.last_block, resolved.age) == expected
    default = sample(graph, graph.model, 1.0)
    (explicit,) = run_node(
        "MemorySettings", first_block=first_block, last_block=last_block, age=age
    )
    assert torch.equal(sample(graph, graph.model, 1.0, explicit), default)
    (other,) = run_node("MemorySettings", age=3.0 - age)
    assert (sample(graph, graph.model, 1.0, other) - default).abs().max() > 1e-4


def test_allocation_compiler_is_off_only_while_the_memory_is_in_use(
    comfy, load_short_graph, sample
):
    graph, flags, states = load_short_graph("h3"), import_module("comfy.cli_args").args, []

    def record_flag(*_):
        states.append(flags.disable_comfy_compiler)

    block = graph.model.model.diffusion_model.blocks[0]
    with block.register_forward_pre_hook(record_flag):
        sample(graph, graph.model, 1.0)
        sample(graph, graph.model)
    # One capture pass and two steps, and then two stock steps.
    assert states == [True] * 3 + [False] * 2


def test_model_loads_with_vram_reserved_for_the_memory(
    comfy, load_short_graph, sample, monkeypatch
):
    graph, reserved, load = load_short_graph("wan"), [], comfy.model_management.load_models_gpu
    held_bytes, compute = [], read.compute_memory_attention

    def record_load(models, **options):
        if models[0].model is graph.model.model:
            reserved.append(options["minimum_memory_required"])
        return load(models, **options)

    def record_read(groups, layout, rotation, top_k, inputs):
        held_bytes.append(inputs.query.nbytes + sum(2 * group.keys.nbytes for group in groups))
        return compute(groups, layout, rotation, top_k, inputs)

    monkeypatch.setattr(comfy.model_management, "load_models_gpu", record_load)
    monkeypatch.setattr("temporal_id.core.memory.kv_cache.compute_memory_attention", record_read)
    sample(graph, graph.model)
    sample(graph, graph.model, 1.0)
    assert reserved[1] - reserved[0] >= max(held_bytes)


def test_replaced_block_stops_the_run_at_its_first_step(load_short_graph, frozen_subject):
    graph, calls = load_short_graph("wan"), []
    model = graph.build_recording_model(calls)
    model.set_model_patch_replace(lambda inputs, _: inputs, "dit", "double_block", 1)
    with pytest.raises(RuntimeError, match="memory is not being read"):
        graph.run_long_sampler(13, model, bank=frozen_subject, sigmas=torch.tensor([1, 0.99, 0]))
    assert len(calls) == 1


def test_sparse_h3_block_frees_its_read_without_garbage_collection(
    run_node, load_short_graph, sample, monkeypatch
):
    graph, references, compute = load_short_graph("h3"), [], read.compute_memory_attention

    def record_read(*arguments):
        merge = compute(*arguments)
        references.append(weakref.ref(merge))
        return merge

    monkeypatch.setattr("temporal_id.core.memory.kv_cache.compute_memory_attention", record_read)
    context = SimpleNamespace(calls=[], run_node=run_node, monkeypatch=monkeypatch)
    model = add_sparse_patch(graph.model.clone(), context)
    gc.disable()
    try:
        sample(graph, model, 1.0)
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_h3_reads_with_seamless_tiling(load_short_graph, sample, reads):
    graph = load_short_graph("h3")
    model = graph.model.clone()
    model.model_options["transformer_options"]["seamless_tiling"] = (True, True)
    faint, tiled, plain = (
        sample(graph, model, 1e-6),
        sample(graph, model),
        sample(graph, graph.model),
    )
    assert [call.inputs.query.shape == call.inputs.key.shape for call in reads] == [True, True]
    assert (faint - tiled).abs().max() < 0.01 * (faint - plain).abs().max()


def test_capture_takes_batched_clip_vision_output(load_short_graph, sample):
    graph = copy.copy(load_short_graph("wan i2v"))
    expected, (states, extras) = sample(graph, graph.model, 1.0), graph.positive[0]
    vision = SimpleNamespace(penultimate_hidden_states=torch.ones(3, 257, 1280))
    graph.positive = [[states, extras | {"clip_vision_output": vision}]]
    torch.testing.assert_close(sample(graph, graph.model, 1.0), expected)


def test_vace_references_are_skipped_only_in_their_context_window(
    run_node, load_short_graph, sample, reads
):
    graph = load_short_graph("vace")
    options = {"context_length": 3, "context_overlap": 1, "context_schedule": "standard_static"}
    options |= {"dim": 2, "causal_window_fix": False}
    sample(graph, run_node("ContextWindowsManual", model=graph.model, **options)[0], 1.0)
    assert [len(call.layout.times) for call in reads[:2]] == [2, 3]


def test_full_size_wan_reads_in_its_middle_blocks(
    load_short_graph, load_small_model, sample, reads
):
    sample(load_short_graph("wan"), load_small_model("wan", num_layers=30), 1.0)
    assert len(reads) == 2 * len(range(15, 26))
