from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode

from temporal_id.core.attention.layout import AttentionInputs
from temporal_id.core.memory.kv_cache import (
    AnchorKVCache,
    NeverReadError,
    WindowMemory,
    check_schedule_reads,
    find_step,
)
from temporal_id.core.memory.selection import AnchorLatent
from temporal_id.core.memory.settings import AUTO, MemorySettings
from temporal_id.core.wan import build_wan_layout

TOKEN_COUNT, HEAD_DIM = 4, 12
LAYOUT = build_wan_layout((1, 16, 1, 4, 4), HEAD_DIM)
ZEROS = torch.zeros(1, 1, TOKEN_COUNT, HEAD_DIM)
LTX_DISTILLED_SIGMAS = [1, 0.994, 0.988, 0.981, 0.975, 0.909, 0.725, 0.422, 0]


def build_anchor(value, is_reference=True):
    return AnchorLatent(torch.tensor(value), torch.arange(TOKEN_COUNT), is_reference)


def build_memory(anchors, strength=1e6, device="cpu", **settings):
    kv_cache = AnchorKVCache(MemorySettings(**settings), strength, 1)
    return WindowMemory(kv_cache, dict.fromkeys(anchors, torch.arange(TOKEN_COUNT)), device)


def capture_values(_latent, clean_latent, _sigma, build_hooks):
    build_hooks(LAYOUT)[0](AttentionInputs(ZEROS, ZEROS, ZEROS + clean_latent))


def read_memory(anchors, sigmas=(0.9,), **settings):
    """Return a zero window's mean output, and the capture sigmas. Values equal the latent."""
    memory, capture_sigmas = build_memory(anchors, **settings), []

    def run_capture_pass(latent, clean_latent, sigma, build_hooks):
        capture_sigmas.append(sigma)
        capture_values(latent, clean_latent, sigma, build_hooks)

    for sigma in sigmas:
        hooks = memory.build_hooks(sigma, [sigma, sigma], LAYOUT, run_capture_pass)
    output = hooks[0](AttentionInputs(ZEROS, ZEROS, ZEROS))(ZEROS) if hooks else ZEROS
    return float(output.mean()), capture_sigmas


def test_written_anchor_has_two_thirds_of_reference_weight():
    anchors = [build_anchor(1.0), build_anchor(0.0, False)]
    assert read_memory(anchors)[0] == pytest.approx(0.6, abs=1e-4)


def test_written_anchors_fade_before_references():
    anchors = [build_anchor(1.0), build_anchor(0.0, False)]
    assert read_memory(anchors, (0.55,))[0] > 0.99
    assert read_memory(anchors, (0.55,), fade_sigma=0)[0] == pytest.approx(read_memory(anchors)[0])


@pytest.mark.parametrize("is_reference", [True, False])
def test_anchor_weight_is_independent_of_non_matching_anchors(is_reference):
    def capture_keys(_latent, clean_latent, _sigma, build_hooks):
        build_hooks(LAYOUT)[0](AttentionInputs(ZEROS, *[ZEROS + clean_latent] * 2))

    def read_with_distractors(distractor_count):
        anchors = [build_anchor(x, is_reference) for x in [1.0, *[-30.0] * distractor_count]]
        memory = build_memory(anchors, 1.0, age=0, spread=0)
        hooks = memory.build_hooks(0.9, [0.9, 0.9], LAYOUT, capture_keys)
        return hooks[0](AttentionInputs(ZEROS + 1, ZEROS, ZEROS))(ZEROS)

    alone = read_with_distractors(0)
    assert alone.min() > 0.5
    torch.testing.assert_close(read_with_distractors(6), alone)


@pytest.mark.parametrize(
    ("capture", "expected"), [("faint", [0.5]), ("clean", [0.0]), ("noised", [0.9, 0.3])]
)
def test_only_noised_capture_runs_at_every_sigma(capture, expected):
    assert read_memory([build_anchor(1.0)], (0.9, 0.3, 0.9), capture=capture)[1] == expected


@pytest.mark.parametrize(("capture", "mean", "std"), [("faint", 1, 0), ("noised", 0.2, 0.9)])
def test_only_noised_capture_adds_noise(capture, mean, std):
    anchor, statistics = AnchorLatent(torch.full((4000,), 2.0), torch.arange(TOKEN_COUNT)), []

    def run_capture_pass(latent, _clean_latent, sigma, build_hooks):
        statistics.extend(torch.std_mean(latent))
        capture_values(latent, 0.0, sigma, build_hooks)

    build_memory([anchor], capture=capture).build_hooks(0.9, [0.9, 0.8], LAYOUT, run_capture_pass)
    assert statistics == pytest.approx([std, mean], abs=0.05)


def test_memory_fades_below_fade_sigma_and_stops_when_negligible():
    sigmas, anchors = (0.88, 0.8, 0.5, 0.3, 0.2), [build_anchor(1.0)]
    faded, constant = (
        [read_memory(anchors, (sigma,), gain=1e-6, **settings)[0] for sigma in sigmas]
        for settings in ({}, {"fade_sigma": 0})
    )
    assert faded[0] == faded[1] > faded[2] > faded[3] > faded[4] == 0
    assert set(constant) == {faded[0]}
    assert read_memory(anchors, (0.2,))[1] == []


def test_memory_has_half_weight_above_layout_sigma():
    early, halved, late = (
        read_memory([build_anchor(1.0)], (sigma,), gain=gain)[0]
        for sigma, gain in ((0.95, 1e-6), (0.88, 5e-7), (0.88, 1e-6))
    )
    assert early == halved < late


def test_distilled_steps_are_weighed_by_their_intervals():
    steps, settings = pairwise(LTX_DISTILLED_SIGMAS), MemorySettings()
    weights = [settings.compute_step_weight(*step, is_reference=True) for step in steps]
    assert weights == pytest.approx([0, 0, 0, 0, 0.636, 1.359, 1.012, 0.116], abs=0.005)


@given(st.lists(st.floats(0.8, 0.96), min_size=1, max_size=6))
def test_total_weight_above_fade_sigma_is_independent_of_the_schedule(inner_sigmas):
    def integrate_weight(sigmas):
        return sum(
            (start - end) * MemorySettings().compute_step_weight(start, end, is_reference=True)
            for start, end in pairwise(sigmas)
        )

    schedule = [0.96, *sorted(inner_sigmas, reverse=True), 0.8]
    assert integrate_weight(schedule) == pytest.approx(integrate_weight([0.96, 0.8]), abs=0.001)


@given(st.floats(0.65, 0.9), st.floats(0, 0.64), st.booleans())
def test_long_final_step_has_the_weight_of_a_short_one(sigma, next_sigma, is_reference):
    long_weight, short_weight = (
        MemorySettings().compute_step_weight(sigma, end, is_reference=is_reference)
        for end in (next_sigma, sigma - 1e-6)
    )
    assert long_weight == pytest.approx(short_weight, rel=1e-3)
    assert long_weight > 0


@pytest.mark.parametrize(
    ("sigma", "expected"),
    [(1, (1, 0.994)), (0.9091, (0.909, 0.725)), (0.8, (0.909, 0.725)), (0, (0.422, 0))],
)
def test_model_call_is_assigned_to_its_step(sigma, expected):
    assert find_step(LTX_DISTILLED_SIGMAS, sigma) == expected


def test_schedule_without_weight_is_refused():
    check_schedule_reads(MemorySettings(), [[1.0, 0.0]])
    with pytest.raises(NeverReadError, match=r"fade_sigma at 0\.8"):
        check_schedule_reads(MemorySettings(), [[1.0, 0.97], [0.2, 0.1, 0.0]])


def test_auto_fields_take_the_models_defaults():
    defaults = MemorySettings(first_block=0.2, last_block=0.4, age=0.0, top_k=3)
    settings = MemorySettings(first_block=AUTO, last_block=0.3, age=AUTO)
    assert settings.resolve(defaults) == MemorySettings(first_block=0.2, last_block=0.3, age=0.0)
    with pytest.raises(ValueError, match=r"first_block is 0\.2 and last_block is 0\.1"):
        MemorySettings(first_block=AUTO, last_block=0.1).resolve(defaults)


class HostTensorRecorder(TorchFunctionMode):
    """Records each operation that takes or returns a CPU tensor."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if any(torch.is_tensor(x) and x.is_cpu for x in (*args, result)):
            self.operations.append(func)
        return result


@pytest.mark.parametrize("top_k", [0, 2])
def test_only_the_first_step_of_a_window_moves_data_to_the_device(top_k):
    """A meta tensor has no values, so reading one on the host would raise."""
    memory = build_memory([build_anchor(1.0), build_anchor(2.0, False)], device="meta", top_k=top_k)
    zeros, schedule = ZEROS.to("meta"), [0.95, 0.85, 0.7, 0.5, 0.0]
    with HostTensorRecorder() as first_step:
        hooks = memory.build_hooks(schedule[0], schedule, LAYOUT, capture_values)
    with HostTensorRecorder() as later_calls:
        for sigma in schedule[1:-1]:
            assert hooks[0](AttentionInputs(zeros, zeros, zeros))(zeros).is_meta
            hooks = memory.build_hooks(sigma, schedule, LAYOUT, capture_values)
    assert first_step.operations
    assert later_calls.operations == []


def test_least_recently_used_capture_is_evicted():
    capture_gigabytes = 2 * TOKEN_COUNT * HEAD_DIM * 4 / 1e9
    sigmas = 0.9, 0.8, 0.9, 0.7, 0.9, 0.8
    _, capture_sigmas = read_memory(
        [build_anchor(1.0)], sigmas, capture="noised", cache_gigabytes=2.5 * capture_gigabytes
    )
    assert capture_sigmas == [0.9, 0.8, 0.7, 0.8]
