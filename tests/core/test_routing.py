"""Routing of several characters: regions from votes, and the read that follows them."""

from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode

from temporal_id.core.attention.affinity import compute_affinities
from temporal_id.core.attention.layout import AttentionInputs
from temporal_id.core.attention.read import build_query_rotation
from temporal_id.core.memory.kv_cache import AnchorKVCache, WindowMemory
from temporal_id.core.memory.routing import Router, route_tokens
from temporal_id.core.memory.selection import AnchorLatent
from temporal_id.core.memory.settings import MemorySettings
from temporal_id.core.wan import build_wan_layout

FRAMES, ROWS, COLUMNS, HEAD_DIM, FIGURE_WIDTH = 4, 8, 24, 12, 4
FIGURE_ROWS = slice(2, 7)
LAYOUT = build_wan_layout((FRAMES, 2 * ROWS, 2 * COLUMNS), HEAD_DIM)
CPU = torch.device("cpu")
SCHEDULE = [0.9, 0.88, 0.86, 0.84]
NO_SEEDS = np.zeros((2, ROWS, COLUMNS), dtype=bool)


def draw_figure(*lefts):
    """Return [frame, y, x] for the figure's left column in each frame. None is out of frame."""
    mask = np.zeros((len(lefts), ROWS, COLUMNS), dtype=bool)
    for frame, left in enumerate(lefts):
        if left is not None:
            mask[frame, FIGURE_ROWS, left : left + FIGURE_WIDTH] = True
    return mask


def build_affinities(*figures):
    """Each figure is a mask and its affinity to each character. A later one occludes."""
    affinities = np.zeros((len(figures[0][1]), *figures[0][0].shape))
    for mask, votes in figures:
        affinities[:, mask] = np.array(votes)[:, None]
    return affinities


def list_read_characters(is_readable, mask):
    return np.flatnonzero(is_readable[:, mask].any(axis=1)).tolist()


LEFT, RIGHT = draw_figure(2, 3, 4, 5), draw_figure(18, 17, 16, 15)


@settings(max_examples=20)
@given(st.permutations(range(3)), st.integers(0, 99))
def test_each_figure_reads_only_the_character_that_it_resembles(order, seed):
    masks = [draw_figure(x, x + 1, x + 1, x) for x in (1, 9, 17)]
    affinities = build_affinities(*zip(masks, 1 + 0.4 * np.eye(3)[order], strict=True))
    affinities += np.random.default_rng(seed).normal(0, 0.1, affinities.shape)
    is_readable = route_tokens(affinities, np.zeros((3, ROWS, COLUMNS), dtype=bool))
    assert [list_read_characters(is_readable, mask) for mask in masks] == [[x] for x in order]
    assert is_readable.any(axis=0).all()


def test_twins_are_given_different_characters():
    is_readable = route_tokens(build_affinities((LEFT, (1, 0.8)), (RIGHT, (1, 0.5))), NO_SEEDS)
    assert list_read_characters(is_readable, LEFT) == [1]
    assert list_read_characters(is_readable, RIGHT) == [0]


def test_hybrid_is_given_one_character():
    head = LEFT.copy()
    head[:, 4:] = False
    affinities = build_affinities((LEFT, (1, 0.6)), (head, (0.6, 1)), (RIGHT, (0.8, 0.8)))
    assert list_read_characters(route_tokens(affinities, NO_SEEDS), LEFT) == [0]


def test_one_mask_outweighs_the_votes_in_every_frame():
    seeds = np.stack([RIGHT[0], NO_SEEDS[0]])
    is_readable = route_tokens(build_affinities((LEFT, (1, 0.8)), (RIGHT, (0.8, 1))), seeds)
    assert list_read_characters(is_readable, RIGHT) == [0]
    assert list_read_characters(is_readable, LEFT) == [1]


def test_absent_character_is_barred_from_the_figure_and_can_enter():
    late = draw_figure(None, None, 19, 17)
    is_readable = route_tokens(build_affinities((LEFT, (0.6, 1)), (late, (1, 0.6))), NO_SEEDS)
    assert list_read_characters(is_readable, LEFT) == [1]
    assert list_read_characters(is_readable, late) == [0]
    assert is_readable[0, :2, :, -FIGURE_WIDTH:].all()


def test_characters_keep_their_figures_through_a_crossing():
    first, second = draw_figure(2, 5, 8, 10, 12, 15, 18), draw_figure(18, 15, 12, 10, 8, 5, 2)
    affinities = build_affinities((first, (1, 0.6)), (second, (0.6, 1)))
    is_readable = route_tokens(affinities, np.stack([first[0], second[0]]))
    assert list_read_characters(is_readable, first & ~second) == [0]
    assert list_read_characters(is_readable, second) == [1]


def test_figures_that_always_touch_are_divided_by_their_votes():
    first, second = draw_figure(8, 8), draw_figure(12, 12)
    is_readable = route_tokens(build_affinities((first, (0.6, 1)), (second, (1, 0.6))), NO_SEEDS)
    assert list_read_characters(is_readable, first) == [1]
    assert list_read_characters(is_readable, second) == [0]


@settings(max_examples=30)
@given(st.tuples(st.integers(2, 6), *[st.integers(1, 7)] * 3), st.floats(0, 1), st.integers(0, 99))
def test_every_token_reads_a_character_whatever_the_votes(shape, density, seed):
    rng = np.random.default_rng(seed)
    affinities = rng.normal(size=shape) * (rng.random(shape[1:]) < density)
    is_readable = route_tokens(affinities, rng.random(affinities[:, 0].shape) < density**2)
    assert is_readable.shape == shape
    assert is_readable.any(axis=0).all()


def get_readable(route):
    return (route.biases == 0).view(2, -1, ROWS, COLUMNS).numpy()


@pytest.mark.parametrize("vote", [0, torch.nan])
def test_masks_route_until_there_are_votes(vote):
    mask = torch.from_numpy(RIGHT[0]).float().repeat_interleave(7, 0).repeat_interleave(5, 1)
    router = Router([mask, torch.zeros(9, 9)], (FRAMES, ROWS, COLUMNS))
    for sigma in SCHEDULE[:2]:
        route = router.open_route(sigma, LAYOUT, range(FRAMES), CPU)
        route.affinities.fill_(vote)
        assert list_read_characters(get_readable(route)[:, 0], RIGHT[0]) == [0]
        assert get_readable(route)[1, :, :, : COLUMNS // 2].all()


def test_calls_of_one_step_share_a_routing_and_a_new_pass_resets_it():
    router = Router([None, None], (FRAMES, ROWS, COLUMNS))
    affinities = torch.from_numpy(build_affinities((LEFT, (0.6, 1)), (RIGHT, (1, 0.6))))
    # As under context windows, each call has some of the frames.
    routes = []
    for frames in ([0, 1, 2], [2, 3], [0, 1, 2]):
        routes.append(router.open_route(0.9, LAYOUT, frames, CPU))
        routes[-1].affinities.add_(affinities[:, frames])
    assert torch.equal(routes[0].biases, routes[2].biases)
    is_readable = get_readable(router.open_route(0.8, LAYOUT, [3, 0], CPU))
    assert list_read_characters(is_readable, LEFT[[3, 0]]) == [1]
    assert list_read_characters(is_readable, RIGHT[[3, 0]]) == [0]
    assert torch.equal(router.open_route(0.9, LAYOUT, [0, 1, 2], CPU).biases, routes[0].biases)
    assert router.open_route(0.9, LAYOUT._replace(rows=3), [0], CPU) is None


def test_large_odd_grid_votes_at_a_stride():
    layout, mask = build_wan_layout((1, 70, 102), HEAD_DIM), torch.zeros(35, 51)
    mask[:, :12] = 1
    route = Router([mask.flip(1), mask], (1, 35, 51)).open_route(0.9, layout, [0], CPU)
    inputs = AttentionInputs(*torch.randn(3, 1, 1, 35 * 51, HEAD_DIM))
    kvs, rotation = torch.randn(2, 2, 1, 5, HEAD_DIM), build_query_rotation(layout, 3, 0.75)
    affinities = compute_affinities(kvs, layout, rotation, route.stride, inputs)
    assert affinities.shape == route.affinities.shape == (2, 1, 12, 17)
    dense = compute_affinities(kvs, layout, rotation, 1, inputs)
    assert np.corrcoef(affinities.flatten(), dense[:, :, ::3, ::3].flatten())[0, 1] > 0.95
    assert route.biases.view(2, 35, 51)[:, :, :12].exp().mean((1, 2)).tolist() == [0, 1]


def test_votes_ignore_other_tokens_and_sum_over_head_groups_and_the_batch():
    torch.manual_seed(0)
    layout, rotation = LAYOUT._replace(start=3), build_query_rotation(LAYOUT, 3, 0.75)
    tensors = torch.randn(3, 2, 4, 3 + FRAMES * ROWS * COLUMNS + 2, HEAD_DIM)
    kvs, video = torch.randn(2, 2, 4, 5, HEAD_DIM), tensors[:, :, :, 3:-2]
    parts = [
        compute_affinities(
            kvs, LAYOUT, rotation, 1, AttentionInputs(*video[:, [row], head : head + 2], head)
        )
        for row in (0, 1)
        for head in (0, 2)
    ]
    whole = compute_affinities(kvs, layout, rotation, 1, AttentionInputs(*tensors))
    torch.testing.assert_close(whole, sum(parts), atol=1e-4, rtol=1e-4)


def build_two_character_memory(read_count=6, **options):
    """Return a memory whose character i has the value 1 in channel i, and its capture pass."""
    anchors = [AnchorLatent(torch.eye(HEAD_DIM)[i], torch.arange(6), True, i) for i in (0, 1)]
    kv_cache = AnchorKVCache(MemorySettings(**options), 1e6, 1)
    router = Router([None, None], (FRAMES, ROWS, COLUMNS))
    memory = WindowMemory(kv_cache, dict.fromkeys(anchors, torch.arange(read_count)), CPU, router)

    def run_capture_pass(_latent, clean_latent, _sigma, build_hooks):
        zeros = torch.zeros(1, 1, ROWS * COLUMNS, HEAD_DIM)
        build_hooks(LAYOUT._replace(times=[0]))[0](
            AttentionInputs(zeros, zeros, zeros + clean_latent)
        )

    return memory, run_capture_pass


def build_twin_inputs():
    """Two figures attend to themselves. Both resemble character 0, and the right one more."""
    labels = torch.from_numpy(LEFT + 2 * RIGHT).flatten()
    key = 5 * F.one_hot(labels, HEAD_DIM).float()[None, None]
    values = F.pad(torch.tensor([[0, 0], [1, 0.8], [1, 0.5]]), (0, HEAD_DIM - 2))
    return AttentionInputs(key, key, values[labels][None, None])


@pytest.mark.parametrize("top_k", [0, 4])
def test_read_gives_twins_different_anchors_from_the_second_step(top_k):
    (memory, capture), inputs = build_two_character_memory(top_k=top_k), build_twin_inputs()
    for sigma in SCHEDULE[:2]:
        merge = memory.build_hooks(sigma, SCHEDULE, LAYOUT, capture)[0](inputs)
    output = merge(inputs.value)[0, 0, :, :2]
    assert output[LEFT.flatten()].mean(0).tolist() == pytest.approx([0, 1], abs=0.01)
    assert output[RIGHT.flatten()].mean(0).tolist() == pytest.approx([1, 0], abs=0.01)


def test_halved_share_of_tokens_keeps_its_attention_mass():
    zeros, outputs = torch.zeros(1, 1, FRAMES * ROWS * COLUMNS, HEAD_DIM), []
    for read_count in (6, 3):
        memory, capture = build_two_character_memory(read_count, gain=1e-6)
        hook = memory.build_hooks(0.9, SCHEDULE, LAYOUT, capture)[0]
        outputs.append(hook(AttentionInputs(zeros, zeros, zeros))(zeros))
    assert 0.1 < outputs[0].max() < 0.5
    torch.testing.assert_close(*outputs)


class HostCopyCounter(TorchFunctionMode):
    """Counts the calls that would wait for a GPU."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += func.__name__ in ("cpu", "item", "tolist", "nonzero", "__bool__", "__float__")
        return func(*args, **kwargs or {})


def test_votes_are_copied_to_the_host_once_per_step():
    (memory, capture), inputs = build_two_character_memory(), build_twin_inputs()
    memory.build_hooks(0.95, [0.95, 0.9], LAYOUT, capture)[0](inputs)
    with HostCopyCounter() as counter:
        for sigma, _ in pairwise(SCHEDULE):
            for _prompt in ("positive", "negative"):
                memory.build_hooks(sigma, SCHEDULE, LAYOUT, capture)[0](inputs)
    assert counter.count == len(SCHEDULE) - 1
