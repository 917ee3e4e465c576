import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from temporal_id.core.identity.detection import Detection
from temporal_id.core.identity.encoder import Identity
from temporal_id.core.image_ops import Box
from temporal_id.core.memory.bank import Subject
from temporal_id.core.memory.cast import CharacterAnchors
from temporal_id.core.memory.selection import (
    MIN_DISTANCE_RATIO,
    AnchorSelector,
    compute_token_budget,
    crop_anchor_to_frame,
    rank_anchors,
)
from temporal_id.core.memory.settings import MemorySettings
from temporal_id.core.memory.write import WriteReason, drop_anchors, insert_anchors, merge_banks

ENCODER = SimpleNamespace(name="cosine", distance_scale=1.0)


def make_detection(embedding, mask=None):
    mask = torch.ones(32, 32, dtype=torch.bool) if mask is None else mask
    pixels = torch.randint(256, (*mask.shape, 3), dtype=torch.uint8)
    return Detection(pixels, mask, F.normalize(embedding, dim=0), None)


def make_detection_at(degrees):
    return make_detection(
        torch.tensor([math.cos(math.radians(degrees)), math.sin(math.radians(degrees))])
    )


def build_bank(*detections, **options):
    return Subject.from_identity(Identity(ENCODER, detections), **options).bank


def insert_all(bank, detections):
    return insert_anchors(bank, dict(enumerate(detections))).bank


def rank_detections(bank):
    return [anchor.detection for anchor in rank_anchors(bank)]


def test_entropy_is_cosine_distance_from_centroid():
    assert build_bank(make_detection_at(0), make_detection_at(60)).compute_entropy(
        make_detection_at(90)
    ) == pytest.approx(0.5)


def test_written_view_is_far_from_centroid_and_every_anchor():
    bank = build_bank(make_detection_at(0), make_detection_at(120))
    at_centroid, near_anchor, new = (
        make_detection_at(60),
        make_detection_at(125),
        make_detection_at(240),
    )
    assert insert_all(bank, [at_centroid, near_anchor]).anchors == bank.anchors
    assert insert_all(bank, [new]).detections[-1] is new
    assert insert_all(bank, [new]).anchors[-1].entropy == pytest.approx(2)


def test_earliest_view_of_new_pose_is_written():
    barely_new, first, changed = (
        make_detection_at(45),
        make_detection_at(80),
        make_detection_at(100),
    )
    assert insert_all(build_bank(make_detection_at(0)), [barely_new, first, changed]).detections[
        1:
    ] == [first]


def test_most_redundant_anchor_is_evicted():
    first, redundant, last = make_detection_at(0), make_detection_at(40), make_detection_at(200)
    assert insert_all(insert_all(build_bank(first, budget=2), [redundant]), [last]).detections == [
        first,
        last,
    ]


@given(seed=st.integers(0, 999), reference_count=st.integers(1, 3), free_slots=st.integers(0, 5))
def test_insertion_preserves_references_budget_and_spacing(seed, reference_count, free_slots):
    torch.manual_seed(seed)
    references = [make_detection(torch.randn(4)) for _ in range(reference_count)]
    start = build_bank(*references, budget=reference_count + free_slots)
    bank = insert_all(start, [make_detection(torch.randn(4)) for _ in range(20)])
    assert start.detections == references == bank.detections[:reference_count]
    assert min(free_slots, 1) <= len(bank.anchors) - reference_count <= free_slots
    distances = bank.compute_pairwise_distances().fill_diagonal_(9)
    assert (distances[reference_count:] > bank.threshold).all()


@given(seed=st.integers(0, 999), threshold=st.floats(0.01, 1.5))
def test_insertion_is_idempotent_below_budget(seed, threshold):
    torch.manual_seed(seed)
    start = build_bank(make_detection(torch.randn(4)), threshold=threshold)
    candidates = [make_detection(torch.randn(4)) for _ in range(10)]
    bank = insert_all(start, candidates)
    assert insert_all(start, candidates * 2).detections == bank.detections
    assert insert_all(bank, bank.detections).anchors == bank.anchors
    for count, (written, entropy) in enumerate(bank.anchors[1:], 1):
        assert entropy == build_bank(*bank.detections[:count]).compute_entropy(written) > threshold


def test_every_candidate_gets_a_reason():
    near, side, back = (make_detection_at(degrees) for degrees in (5, 90, 180))
    flat = replace(side, pixels=torch.zeros_like(side.pixels))
    candidates = {3: near, 7: side, 8: flat, 9: back}
    bank = build_bank(make_detection_at(0), budget=2)
    assert dict(insert_anchors(bank, candidates).decisions) == {
        3: WriteReason.REDUNDANT,
        7: WriteReason.OVER_BUDGET,
        8: WriteReason.BLURRED,
        9: WriteReason.WRITTEN,
    }
    frozen = replace(bank, budget=1)
    assert insert_anchors(frozen, {9: back}) == (frozen, ((9, WriteReason.FROZEN),))


def test_drop_anchors_keeps_a_reference():
    first, second, written = map(make_detection_at, (0, 60, 180))
    bank = insert_all(build_bank(first, second), [written])
    assert drop_anchors(bank, [0, 2]).detections == [second]
    with pytest.raises(ValueError, match="Every reference image would be dropped"):
        drop_anchors(bank, [0, 1])
    with pytest.raises(ValueError, match="index 3 is not from 0 to 2"):
        drop_anchors(bank, [3])


def test_merge_banks_removes_duplicates_and_keeps_the_budget():
    first, second, near, far = map(make_detection_at, (0, 90, 130, 240))
    bank = insert_all(build_bank(first, budget=3), [second])
    other = insert_all(build_bank(second), [near, far])
    merged = merge_banks(bank, other)
    assert (merged.references, merged.detections) == ((first, second), [first, second, far])
    assert merge_banks(bank, bank).anchors == bank.anchors
    with pytest.raises(ValueError, match=r"budget is 1.*2 images"):
        merge_banks(build_bank(first, budget=1), other)
    with pytest.raises(ValueError, match="different encoders"):
        merge_banks(bank, replace(other, encoder_name="other"))


def test_reference_count_above_budget_is_an_error():
    with pytest.raises(ValueError, match=r"budget is 1.*2 images"):
        build_bank(make_detection_at(0), make_detection_at(90), budget=1)


def test_ranking_puts_references_first_then_farthest():
    first, second, near, far = (
        make_detection_at(0),
        make_detection_at(10),
        make_detection_at(70),
        make_detection_at(180),
    )
    bank = insert_all(insert_all(build_bank(first, second), [near]), [far])
    assert rank_detections(bank) == [first, second, far, near]


def test_ranking_prefers_older_anchor_to_drifted_copy():
    image, back, side, drifted = (
        make_detection_at(0),
        make_detection_at(180),
        make_detection_at(60),
        make_detection_at(95),
    )
    bank = build_bank(image)
    for later in (back, side, drifted):
        bank = insert_all(bank, [later])
    assert rank_detections(bank) == [image, back, side, drifted]


@given(seed=st.integers(0, 999), reference_count=st.integers(1, 4))
def test_ranking_respects_min_distance_ratio(seed, reference_count):
    torch.manual_seed(seed)
    references = [make_detection(torch.randn(4)) for _ in range(reference_count)]
    bank = insert_all(
        build_bank(*references, references[0]), [make_detection(torch.randn(4)) for _ in range(20)]
    )
    order = rank_detections(bank)
    assert len(order) == len(bank.detections)
    assert set(order) == set(bank.detections)
    assert set(order[: reference_count + 1]) == set(references)
    for count in range(reference_count + 1, len(order)):
        distances = list(map(build_bank(*order[:count]).compute_novelty, order[count:]))
        assert distances[0] >= MIN_DISTANCE_RATIO * max(distances) - 1e-5


@pytest.mark.parametrize("anchors", [1, 2, 32])
def test_selection_respects_token_budget_and_encodes_each_anchor_once(anchors):
    bank, encoded = build_bank(*(make_detection(torch.randn(8)) for _ in range(anchors))), []
    selector = AnchorSelector(lambda image: encoded.append(image.shape), 8)
    characters = [CharacterAnchors("", bank.anchors)]
    for _ in range(2):
        selected = selector.select_tokens(characters, torch.Size([1, 16, 21, 60, 104]), 0.035)
    assert sum(map(len, selected.values())) <= compute_token_budget(32760, 0.035) == 1147
    assert encoded == [(1, 480, 832, 3)] * min(anchors, 3)


@pytest.mark.parametrize("character_count", [2, 4, 6])
def test_characters_have_equal_shares_of_one_token_budget(character_count):
    """They have the same anchors here, as when one bank is given two names."""
    bank = build_bank(*(make_detection(torch.randn(8)) for _ in range(3)))
    characters = [CharacterAnchors(str(index), bank.anchors) for index in range(character_count)]
    selected = AnchorSelector(torch.clone, 8).select_tokens(characters, (21, 30, 52), 0.14)
    shares = [0] * character_count
    for anchor, indices in selected.items():
        shares[anchor.character_index] += len(indices)
    assert len(set(shares)) == 1
    assert 0.98 * 1147 < sum(shares) <= compute_token_budget(8190, 0.14) == 1147


@given(
    size=st.tuples(st.integers(60, 400), st.integers(60, 400)),
    frame=st.sampled_from([(80, 128), (208, 120)]),
    side=st.integers(20, 60),
    position=st.tuples(st.floats(0, 1), st.floats(0, 1)),
)
def test_anchor_crop_preserves_subject_aspect_ratio(size, frame, side, position):
    mask = torch.zeros(size, dtype=torch.bool)
    top, left = (round(p * (n - side)) for p, n in zip(position, size, strict=True))
    mask[top : top + side, left : left + side] = True
    image, coverage = crop_anchor_to_frame(make_detection(torch.ones(2), mask), *frame)
    box = Box.from_mask(coverage > 0.5)
    assert image.shape == (*frame, 3)
    assert abs(box.height - box.width) <= 2 + 0.04 * box.height
    assert box.height >= min(frame) / 3 - 2


@given(block_count=st.integers(1, 60), first=st.floats(0, 0.98))
def test_block_range_is_never_empty(block_count, first):
    blocks = MemorySettings(first_block=first, last_block=first + 0.01).get_block_range(block_count)
    assert 0 <= blocks.start < blocks.stop <= block_count


def test_empty_sigma_range_is_an_error():
    with pytest.raises(ValueError, match=r"lowest_sigma is 0\.8 and highest_sigma is 0\.5"):
        MemorySettings(lowest_sigma=0.8, highest_sigma=0.5)
