"""Finds the memory settings that suit a model, by coordinate search on short clips."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, get_args

from torch import Tensor

from ..memory.kv_cache import NeverReadError
from ..memory.settings import Capture, MemorySettings
from ..plots import Series, plot_lines

# Each entry is varied in turn, starting from the best settings so far.
SEARCH_SPACE: dict[str, list[dict[str, Any]]] = {
    "blocks": [
        {"first_block": first, "last_block": last}
        for first, last in [(0.0, 0.4), (0.3, 0.7), (0.6, 1.0), (0.3, 1.0), (0.0, 1.0)]
    ],
    "capture": [{"capture": capture} for capture in get_args(Capture)],
    "gain": [{"gain": gain} for gain in (0.25, 1.0, 4.0)],
    "spread": [{"spread": spread} for spread in (0.0, 0.75)],
    "age": [{"age": age} for age in (1.0, 3.0)],
    "sigma": [{"lowest_sigma": 0.0, "highest_sigma": highest} for highest in (0.9, 0.965, 1.0)],
    "fade": [{"fade_sigma": sigma} for sigma in (0.0, 0.8)],
}
MAX_TRIALS = 3 + sum(map(len, SEARCH_SPACE.values()))
# A few clips cannot resolve a smaller gain in identity similarity.
MIN_IMPROVEMENT = 0.01


class TrialMetrics(NamedTuple):
    similarity: float
    motion: float


class Trial(NamedTuple):
    parameter: str
    settings: MemorySettings
    metrics: TrialMetrics


@dataclass(frozen=True)
class Calibration:
    baseline: TrialMetrics
    trials: list[Trial]
    best: Trial

    def format_table(self) -> str:
        rows = ["  likeness  motion  settings", _format_row(self.baseline, format_settings(None))]
        for trial in self.trials:
            is_best = trial is self.best
            label = format_settings(trial.settings) + ("  <- chosen" if is_best else "")
            rows.append(_format_row(trial.metrics, label, is_best=is_best))
        return "\n".join(rows)

    def plot(self) -> Tensor:
        """Plot identity similarity against motion, with one line for each parameter."""
        series = [Series("no memory", [self.baseline.motion], [self.baseline.similarity])]
        for parameter in dict.fromkeys(trial.parameter for trial in self.trials):
            trials = [trial for trial in self.trials if trial.parameter == parameter]
            trials.sort(key=lambda trial: trial.metrics.motion)
            similarity, motion = zip(*(trial.metrics for trial in trials), strict=True)
            marker_indices = [i for i, trial in enumerate(trials) if trial is self.best]
            series.append(Series(parameter, motion, similarity, marker_indices))
        title = "Trials, with a large dot on the chosen one"
        return plot_lines(series, title, "motion", "likeness")


def _format_row(metrics: TrialMetrics, label: str, *, is_best: bool = False) -> str:
    return f"{'*' if is_best else ' '}{metrics.similarity:9.3f} {metrics.motion:7.3f}  {label}"


def format_settings(settings: MemorySettings | None) -> str:
    if settings is None:
        return "no memory"
    return (
        f"{settings.capture}, blocks {settings.first_block:g}-{settings.last_block:g}, "
        f"sigma {settings.lowest_sigma:g}-{settings.highest_sigma:g}, gain {settings.gain:g}, "
        f"spread {settings.spread:g}, age {settings.age:g}, fade {settings.fade_sigma:g}"
    )


def search_settings(
    evaluate: Callable[[MemorySettings | None], TrialMetrics],
    initial: MemorySettings,
    defaults: MemorySettings,
    min_motion_ratio: float,
) -> Calibration:
    """`evaluate` measures the same clips with the given settings, or with no memory for None.

    A static video has the highest similarity, so a trial is penalized by the amount that its
    motion, relative to no memory, falls below `min_motion_ratio`.
    """
    baseline = evaluate(None)
    trials: list[Trial] = []
    best, tried = None, set()

    def compute_score(trial: Trial) -> float:
        motion_ratio = trial.metrics.motion / baseline.motion if baseline.motion else 1.0
        return trial.metrics.similarity - max(0.0, min_motion_ratio - motion_ratio)

    def generate_candidates() -> Iterator[tuple[str, MemorySettings]]:
        yield "start", initial
        yield "start", replace(defaults, cache_gigabytes=initial.cache_gigabytes)
        for parameter, changes in SEARCH_SPACE.items():
            base = best.settings if best else initial
            yield from ((parameter, replace(base, **change)) for change in changes)

    for parameter, settings in generate_candidates():
        if settings in tried:
            continue
        tried.add(settings)
        try:
            trials.append(Trial(parameter, settings, evaluate(settings)))
        except NeverReadError:
            continue
        if best is None or compute_score(trials[-1]) > compute_score(best) + MIN_IMPROVEMENT:
            best = trials[-1]
    assert best is not None, "a range that reaches 1 is always read"
    return Calibration(baseline, trials, best)
