"""The two-totem world's renderer and metrics."""

import pytest
import torch

from temporal_id.benchmarks.identity.metrics import pool_metric
from temporal_id.benchmarks.totems.pair_metrics import PairCharacter, score_cast
from temporal_id.benchmarks.totems.pairs import render_pairs
from temporal_id.benchmarks.totems.world import HEAD_Y

CAST = [PairCharacter.from_seed(seed) for seed in (0, 1)]
FIRST, SECOND = (character.colors for character in CAST)
HYBRID = torch.cat([FIRST[:1], SECOND[1:2], (FIRST[2:] + SECOND[2:]) / 2])


def score_figures(colors, second_x=36):
    """Score two frames, in which both figures move two cells."""
    poses = torch.tensor([[[x + dx, HEAD_Y, 0.1] for dx in (0, 2)] for x in (10, second_x)])
    metrics = score_cast(render_pairs(torch.stack(colors)[None], poses[None])[0], CAST)
    return {name: pool_metric([metrics], name) for name in metrics}


@pytest.mark.parametrize(
    ("colors", "hybrids", "twins"), [((SECOND, FIRST), 0, 0), ((FIRST, FIRST), 0, 1)]
)
def test_twins_have_an_error_and_exchanged_sides_have_none(colors, hybrids, twins):
    scores = score_figures(colors)
    assert (scores["hybrids"], scores["twins"], scores["motion"]) == (hybrids, twins, 0.5)
    assert (scores["error"] > 0.1) == bool(twins)


def test_mixed_figure_is_a_hybrid():
    assert score_figures((FIRST, HYBRID))["hybrids"] == 0.5


def test_overlapping_figures_are_not_scored():
    assert score_figures((FIRST, SECOND), second_x=18)["scored"] == 0
