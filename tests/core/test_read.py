from dataclasses import replace
from itertools import product
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from temporal_id.core.attention.kernels import (
    compute_attention_with_lse,
    compute_chunked_attention,
)
from temporal_id.core.attention.layout import AttentionInputs, TokenLayout
from temporal_id.core.attention.read import KeyGroup, build_query_rotation, compute_memory_attention
from temporal_id.core.attention.rope import RotaryEmbedding

DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
MAX_ELEMENTS = "temporal_id.core.attention.kernels.MAX_CPU_ELEMENTS"


def compute_reference_attention(inputs, layout, groups, top_k=0, age=3.0, spread=0.7):
    """The read in float64, one query at a time, with one softmax over all its scores."""
    query, key, value = (x.cpu().double() for x in inputs[:3])
    keys, values = (torch.cat([group[i] for group in groups], 1).cpu().double() for i in (0, 1))
    scale, start = query.shape[-1] ** -0.5, layout.start % key.shape[2]
    frame_count, pair_count = len(layout.times), layout.rope.frequencies.shape[-1]
    real = torch.arange(pair_count) * (1 if layout.rope.is_split_half else 2)
    imaginary = real + (pair_count if layout.rope.is_split_half else 1)
    temporal, _, horizontal = layout.rope.frequencies.double()[:, :, None]
    window_scores = query @ key.mT * scale
    outputs = list((window_scores.softmax(-1) @ value).unbind(2))
    positions = product(enumerate(layout.times), range(layout.rows), layout.columns)
    for index, ((frame, time), _, column) in enumerate(positions):
        # The keys move to the query here, where the read moves the query to the keys.
        angles = (time - age * layout.step) * temporal + spread * column * horizontal
        pairs = torch.complex(keys[..., real], keys[..., imaginary]) * (1j * angles).exp()
        moved = keys.clone()
        moved[..., real], moved[..., imaginary] = pairs.real, pairs.imag
        biases = [
            torch.full(group.keys.shape[1:2], float(bias[index] if torch.is_tensor(bias) else bias))
            for group in groups
            for bias in [group.bias]
        ]
        token = start + index
        scores = (query[:, :, token, None] * moved).sum(-1) * scale + torch.cat(biases)
        if 0 < top_k < scores.shape[-1]:
            scores = scores.where(scores >= scores.topk(top_k).values[..., -1:], -torch.inf)
        own_frame = window_scores[:, :, token].narrow(
            -1, start + frame * layout.frame_tokens, layout.frame_tokens
        )
        window_lse = (frame_count * own_frame.exp().sum(-1, keepdim=True)).log()
        weights = torch.cat([window_lse, scores + torch.tensor(frame_count).log()], -1).softmax(-1)
        memory_output = (weights[..., 1:, None] * values).sum(-2)
        outputs[token] = weights[..., :1] * outputs[token] + memory_output
    return torch.stack(outputs, dim=2)


def read_memory(inputs, layout, groups, top_k=0, age=3.0, spread=0.7):
    dtype = torch.float32 if top_k else inputs.query.dtype
    rotation = build_query_rotation(layout, age, spread).to(inputs.query.device, dtype)
    merge = compute_memory_attention(groups, layout, rotation, top_k, inputs)
    return merge(F.scaled_dot_product_attention(*inputs[:3]))


def build_inputs(batch, head_count, frame_count, frame_tokens, head_dim, text_count=0, **options):
    """Token-major, as the hosts lay it out, with any text tokens first."""
    token_count = text_count + frame_count * frame_tokens
    parts = torch.randn(3, batch, token_count, head_count, head_dim).transpose(2, 3).to(**options)
    rows, rope = 2 - frame_tokens % 2, RotaryEmbedding.from_base((head_dim // 2 - 10, 5, 5), 1e4)
    columns, start = range(frame_tokens // rows), text_count - token_count
    layout = TokenLayout(range(frame_count), rows, columns, rope, head_dim, start=start)
    return AttentionInputs(*parts), layout


def build_group(inputs, token_count, bias):
    _, head_count, _, head_dim = inputs.query.shape
    return KeyGroup(*torch.randn(2, head_count, token_count, head_dim).to(inputs.query), bias)


@given(
    shape=st.tuples(*[st.integers(1, 3)] * 3, st.integers(1, 9)),
    group_sizes=st.lists(st.integers(1, 300), min_size=1, max_size=3),
    text_count=st.integers(0, 3),
    has_query_bias=st.booleans(),
    has_head_rope=st.booleans(),
    top_k=st.sampled_from([0, 1, 3, 16]),
    age=st.floats(0, 5),
    spread=st.floats(0, 1),
)
def test_read_equals_float64_reference(
    shape, group_sizes, text_count, has_query_bias, has_head_rope, top_k, age, spread
):
    torch.manual_seed(0)
    inputs, layout = build_inputs(*shape, 32, text_count)
    if has_head_rope:
        layout = layout._replace(rope=RotaryEmbedding(torch.rand(3, shape[1], 12), True))
    biases = 2 * torch.randn(len(group_sizes), shape[2] * shape[3])
    groups = [
        build_group(inputs, size, bias if has_query_bias else float(bias[0]))
        for size, bias in zip(group_sizes, biases, strict=True)
    ]
    arguments = inputs, layout, groups, top_k, age, spread
    with mock.patch(MAX_ELEMENTS, 1000):
        result = read_memory(*arguments)
    expected = compute_reference_attention(*arguments)
    torch.testing.assert_close(result.double(), expected, atol=1e-5, rtol=0)


def test_single_frame_read_is_exact_joint_attention():
    inputs, layout = build_inputs(1, 2, 1, 8, 32)
    group = build_group(inputs, 5, 0.0)
    key, value = (torch.cat([x, y[None]], 2) for x, y in zip(inputs[1:3], group[:2], strict=True))
    expected = F.scaled_dot_product_attention(inputs.query, key, value)
    torch.testing.assert_close(read_memory(inputs, layout, [group], age=0, spread=0), expected)


@pytest.mark.parametrize("top_k", [0, 4])
def test_query_bias_routes_queries_to_groups(top_k):
    inputs, layout = build_inputs(1, 2, 2, 6, 32)
    routes = torch.arange(12) % 3
    groups = [build_group(inputs, 9, (routes == index).log()) for index in range(2)]
    result = read_memory(inputs, layout, groups, top_k)
    for index, group in enumerate(groups):
        alone = read_memory(inputs, layout, [group._replace(bias=0.0)], top_k)
        torch.testing.assert_close(result[:, :, routes == index], alone[:, :, routes == index])
    unread = F.scaled_dot_product_attention(*inputs[:3])
    assert torch.equal(result[:, :, routes == 2], unread[:, :, routes == 2])


def test_faded_anchor_does_not_displace_reference_from_top_k():
    inputs, layout = build_inputs(1, 1, 1, 4, 32)
    reference = build_group(inputs, 2, 0.0)
    # These keys match the queries far better than the reference's do.
    faded = KeyGroup(inputs.query[0].repeat(1, 2, 1), torch.randn(1, 8, 32), -20.0)
    arguments = {"top_k": 2, "age": 0, "spread": 0}
    torch.testing.assert_close(
        read_memory(inputs, layout, [reference, faded], **arguments),
        read_memory(inputs, layout, [reference], **arguments),
    )


def test_head_groups_equal_one_call():
    inputs, layout = build_inputs(2, 4, 3, 6, 32)
    layout = layout._replace(rope=RotaryEmbedding(torch.rand(3, 4, 16)))
    groups = [build_group(inputs, 7, 1.0)]
    halves = [AttentionInputs(*(x[:, i : i + 2] for x in inputs[:3]), i) for i in (0, 2)]
    parts = [read_memory(half, layout, groups) for half in halves]
    torch.testing.assert_close(torch.cat(parts, 1), read_memory(inputs, layout, groups))


def test_merge_leaves_user_output_unchanged():
    inputs, layout = build_inputs(1, 2, 2, 4, 32)
    rotation, user_output = build_query_rotation(layout, 3, 0.7), torch.ones_like(inputs.query)
    compute_memory_attention([build_group(inputs, 5, 2.0)], layout, rotation, 0, inputs)(
        user_output
    )
    assert (user_output == 1).all()


@pytest.mark.parametrize("top_k", [0, 4])
def test_gradients_equal_reference(top_k):
    inputs, layout = build_inputs(2, 2, 3, 5, 32, text_count=2)
    groups = [build_group(inputs, 20, -0.5), build_group(inputs, 6, 0.5)]
    with torch.enable_grad():
        leaves = [x.detach().requires_grad_() for x in inputs[:3]]
        arguments, probe = (
            (AttentionInputs(*leaves), layout, groups, top_k),
            torch.randn(2, 2, 17, 32),
        )
        actual = torch.autograd.grad(read_memory(*arguments), leaves, probe)
        expected = torch.autograd.grad(
            compute_reference_attention(*arguments), leaves, probe.double()
        )
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("text_count", [0, 3])
@pytest.mark.parametrize("top_k", [0, 16])
def test_half_precision_error_is_bounded(device, dtype, text_count, top_k):
    inputs, layout = build_inputs(2, 2, 3, 50, 128, text_count, device=device, dtype=dtype)
    groups = [build_group(inputs, 150, 0.7), build_group(inputs, 250, 0.3)]
    expected = compute_reference_attention(inputs, layout, groups, top_k)
    result = read_memory(inputs, layout, groups, top_k).cpu()
    assert result.dtype == dtype
    errors = (result - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.max() < 3 * torch.finfo(dtype).eps


@pytest.mark.parametrize("device", DEVICES)
def test_chunked_attention_equals_fused_kernel(device, monkeypatch):
    monkeypatch.setattr(MAX_ELEMENTS, 1000)
    inputs = torch.randn(3, 2, 2, 45, 32, device=device)
    expected = compute_attention_with_lse(*inputs)
    torch.testing.assert_close(compute_chunked_attention(*inputs), expected, atol=1e-5, rtol=0)


@given(st.floats(0, 4), st.booleans())
def test_time_deviation_is_mean_over_gaussian_shifts(deviation, is_split_half):
    rope = replace(RotaryEmbedding.from_base((6, 4, 4), 1e4), is_split_half=is_split_half)
    token, zero = torch.randn(1, 2, 1, 32), torch.zeros(1)
    shifts = 1 + deviation * torch.special.ndtri((torch.arange(4000) + 0.5) / 4000)
    mean = rope.build_rotation(shifts, zero, 32).apply(token).mean(2, keepdim=True)
    blurred = rope.build_rotation(zero + 1, zero, 32, deviation).apply(token)
    torch.testing.assert_close(blurred, mean, atol=0.01, rtol=0)
