import torch
from PIL import ImageColor

from temporal_id.core.evaluation.calibration import MAX_TRIALS, TrialMetrics, search_settings
from temporal_id.core.memory.kv_cache import NeverReadError
from temporal_id.core.memory.settings import MemorySettings
from temporal_id.core.plots import SERIES_COLORS


def evaluate_stub(settings):
    """A model that needs early blocks and noised anchors, and whose video freezes at high gain."""
    if settings is None:
        return TrialMetrics(0.1, 1.0)
    if settings.highest_sigma < 0.5:
        raise NeverReadError
    similarity = 0.3 * (settings.first_block == 0) + 0.2 * (settings.capture == "noised")
    return TrialMetrics(0.2 + similarity + 0.05 * settings.gain, 0.2 if settings.gain > 2 else 0.9)


def test_calibration_finds_best_settings_that_keep_motion():
    result = search_settings(
        evaluate_stub, MemorySettings(highest_sigma=0.1), MemorySettings(), min_motion_ratio=0.6
    )
    assert result.best.settings == MemorySettings("noised", first_block=0.0, last_block=0.4)
    assert len({trial.settings for trial in result.trials}) == len(result.trials) < MAX_TRIALS
    assert result.format_table().count("<- chosen") == 1
    assert (
        search_settings(
            evaluate_stub, MemorySettings(), MemorySettings(), min_motion_ratio=0
        ).best.settings.gain
        == 4
    )


def test_each_parameter_has_its_own_color():
    result = search_settings(
        evaluate_stub, MemorySettings(), MemorySettings(), min_motion_ratio=0.6
    )
    series_count = 1 + len({trial.parameter for trial in result.trials})
    legend = (255 * result.plot()[-40:]).round()
    colors = (torch.tensor(ImageColor.getrgb(color)) for color in set(SERIES_COLORS))
    assert sum((legend == color).all(-1).sum() > 20 for color in colors) == series_count == 9
