"""One character's report: verdicts, mean metrics, the worst frames, and charts like Fig. 2."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..identity.detection import Detection
from ..identity.encoder import Identity, IdentityEncoder
from ..identity.matching import Gallery
from ..identity.preview import highlight_masks
from ..identity.verdict import StretchVerdict, Verdict, compute_mean, summarize_verdicts
from ..image_ops import add_caption, letterbox_image
from ..plots import Band, Series, plot_lines
from .metrics import DEFAULT_SAMPLE_RATE, FrameMetrics, ScoredFrame, score_frames
from .shot_list import ShotList
from .worst_frames import WORST_FRAME_COUNT, FramePreview, WorstFrameSelector, select_spaced_indices

VERSION = 1
# The JSON keys are public, and independent of the field names.
REPORT_KEYS: dict[str, Callable[[FrameMetrics], float | None]] = {
    "seconds": lambda metrics: metrics.seconds,
    "face_sim": lambda metrics: metrics.face_sim,
    "likeness": lambda metrics: metrics.likeness,
    "clip_i": lambda metrics: metrics.clip_i,
    "vcd": lambda metrics: metrics.vcd,
    "subject_consistency": lambda metrics: metrics.subject_consistency,
    "motion": lambda metrics: metrics.motion,
}
LABELS = {
    "face_sim": "Face-Sim",
    "likeness": "Likeness",
    "clip_i": "CLIP-I",
    "subject_consistency": "Subject consistency",
    "vcd": "VCD",
    "motion": "Motion",
}
PLOT_WIDTH = 768
PREVIEW_HEIGHT, PREVIEW_WIDTH = 192, PLOT_WIDTH // WORST_FRAME_COUNT
VERDICT_COLORS = {
    Verdict.PRESENT: "#eaf6f0",
    Verdict.ABSENT: "#c8c8c8",
    Verdict.SOMEONE_ELSE: "#f9c9a6",
}


class Stretch(NamedTuple):
    """Consecutive samples of one shot with one verdict, up to the next sample or the last frame."""

    start_seconds: float
    end_seconds: float
    verdict: Verdict
    identity: float | None
    shot_number: int | None


@dataclass(frozen=True)
class Report:
    """`samples` cover the whole video. `name` is empty for a single identity."""

    name: str
    identity: Identity
    samples: tuple[FrameMetrics, ...]
    worst_frames: tuple[FramePreview, ...]

    @staticmethod
    def from_frames(
        identity: Identity,
        frames: Iterable[tuple[float, Tensor]],
        sample_rate: float = DEFAULT_SAMPLE_RATE,
        written: Sequence[Detection] = (),
    ) -> "Report":
        """Return the report of a cast of one. `written` are its bank's written anchors."""
        galleries = {"": Gallery(identity.references, written)}
        return build_reports(identity.encoder, galleries, frames, sample_rate)[0]

    @property
    def judged_samples(self) -> list[FrameMetrics]:
        return [sample for sample in self.samples if sample.is_judged]

    @property
    def identity_key(self) -> str:
        """The key of the metric that is reported as identity."""
        return "face_sim" if any(x.face for x in self.identity.references) else "likeness"

    @property
    def verdict(self) -> StretchVerdict:
        """The verdict on the whole video."""
        return summarize_verdicts([sample.verdict for sample in self.judged_samples])

    @property
    def stretches(self) -> list[Stretch]:
        groups = itertools.groupby(self.samples, lambda x: (x.shot_number, x.verdict.verdict))
        runs = [list(run) for _, run in groups]
        ends = [*(run[0].seconds for run in runs[1:]), self.samples[-1].last_frame_seconds]
        stretches = []
        for run, end in zip(runs, ends, strict=True):
            if (first := run[0]).is_judged:
                score = compute_mean(map(self.get_identity_score, run))
                verdict = first.verdict.verdict
                stretches.append(Stretch(first.seconds, end, verdict, score, first.shot_number))
        return stretches

    @property
    def verdict_fractions(self) -> dict[Verdict, float]:
        verdicts = [sample.verdict.verdict for sample in self.judged_samples]
        return {verdict: verdicts.count(verdict) / len(verdicts) for verdict in Verdict}

    def get_identity_score(self, sample: FrameMetrics) -> float | None:
        return REPORT_KEYS[self.identity_key](sample)

    def get_values(self, name: str) -> list[float | None]:
        return [REPORT_KEYS[name](sample) for sample in self.samples]

    @property
    def missing_metrics(self) -> dict[str, str]:
        """For each metric that has no value, the reason."""
        encoder, reasons = self.identity.encoder, {"likeness": "no subject was found"}
        if encoder.faces is None:
            reasons["face_sim"] = "no face model"
        else:
            source = "video" if self.identity_key == "face_sim" else "reference"
            reasons["face_sim"] = f"no face was found in the {source}"
        if encoder.clip is None:
            reasons["clip_i"] = reasons["vcd"] = "no CLIP model"
        missing = (name for name in LABELS if compute_mean(self.get_values(name)) is None)
        return {name: reasons.get(name, "the video is too short") for name in missing}

    @property
    def lowest_scoring_samples(self) -> list[FrameMetrics]:
        """The samples with the lowest identity score, lowest first, whatever their verdict."""
        scored = [(x, i) for i, x in enumerate(self.get_values(self.identity_key)) if x is not None]
        ranked = [self.samples[index] for _, index in sorted(scored)]
        return [ranked[i] for i in select_spaced_indices([x.seconds for x in ranked])]

    def get_coverage(self, name: str) -> float:
        """Return the fraction of the judged samples in which a metric has a value."""
        values = list(map(REPORT_KEYS[name], self.judged_samples))
        return 1 - values.count(None) / len(values)

    def format_score(self, name: str) -> str | None:
        """Format a metric's mean, with its coverage if it skips samples."""
        if (average := compute_mean(self.get_values(name))) is None:
            return None
        is_partial = name in ("face_sim", "likeness")
        return f"{average:.3f}" + (
            f" in {self.get_coverage(name):.0%} of samples" if is_partial else ""
        )

    def format_summary(self) -> str:
        """Format the verdict, each stretch, each metric and the worst frames, one on a line."""
        fractions = (f"{name} {x:.0%}" for name, x in self.verdict_fractions.items())
        rows = [("Character", f"@{self.name}")] if self.name else []
        rows.append(("Verdict", f"{self.verdict.verdict} (samples: {', '.join(fractions)})"))
        for start, end, verdict, score, shot_number in self.stretches:
            suffix = f" in shot {shot_number}" if shot_number else ""
            rows.append((f"  {start:.1f} to {end:.1f} s", _format_verdict(verdict, score) + suffix))
        missing_metrics = self.missing_metrics
        for name, label in LABELS.items():
            rows.append((label, self.format_score(name) or f"no value: {missing_metrics[name]}"))
        rows.append(("Worst frames", "; ".join(map(self._format_caption, self.worst_frames))))
        return "\n".join(format_row(label, text) for label, text in rows)

    def _format_caption(self, frame: FramePreview) -> str:
        sample = frame.metrics
        verdict = _format_verdict(sample.verdict.verdict, self.get_identity_score(sample))
        return f"{sample.seconds:.1f} s: {verdict}"

    def to_dict(self) -> dict[str, object]:
        means = {name: _round_metric(compute_mean(self.get_values(name))) for name in LABELS}
        encoder = self.identity.encoder

        def serialize_sample(sample: FrameMetrics) -> dict[str, float | None]:
            return {
                "seconds": _round_metric(sample.seconds),
                "identity": _round_metric(self.get_identity_score(sample)),
            }

        return {
            "version": VERSION,
            "identity": means[self.identity_key],
            "basis": self.identity_key,
            **means,
            "face_detection_rate": _round_metric(
                self.get_coverage("face_sim") if self.identity_key == "face_sim" else None
            ),
            "presence": _round_metric(self.get_coverage("likeness")),
            "absent": self.missing_metrics,
            "worst_moments": list(map(serialize_sample, self.lowest_scoring_samples)),
            "verdict": self.verdict.verdict.value,
            "verdict_fractions": {
                verdict.value: _round_metric(x) for verdict, x in self.verdict_fractions.items()
            },
            "stretches": [
                {
                    "start_seconds": _round_metric(stretch.start_seconds),
                    "end_seconds": _round_metric(stretch.end_seconds),
                    "verdict": stretch.verdict.value,
                    "identity": _round_metric(stretch.identity),
                    **({"shot": stretch.shot_number} if stretch.shot_number else {}),
                }
                for stretch in self.stretches
            ],
            "worst_frames": [
                {**serialize_sample(sample), "verdict": sample.verdict.verdict.value}
                for sample, _ in self.worst_frames
            ],
            "models": {
                "semantic": encoder.semantic.name,
                "face": encoder.faces and encoder.faces.name,
                "clip": encoder.clip and encoder.clip.name,
            },
            "over_time": {
                name: list(map(_round_metric, self.get_values(name))) for name in REPORT_KEYS
            },
        }

    def plot_identity(self) -> Tensor:
        label = f"Identity of @{self.name}" if self.name else "Identity"
        return plot_lines(
            self._build_series("face_sim", "likeness", "clip_i", "subject_consistency"),
            f"{label}: {self.verdict.verdict}",
            "seconds",
            "similarity",
            x_range=self._time_range,
            y_range=(0, 1),
            bands=self._build_bands(),
            size=(PLOT_WIDTH, 432),
        )

    def plot_motion(self, *, is_shaded: bool) -> Tensor:
        """Plot the whole video's motion. If `is_shaded`, show this character's verdicts."""
        series = self._build_series("motion", "vcd")
        max_change = max([0.01, *(y for line in series for y in line.y if y > 0)])
        return plot_lines(
            series,
            "Motion",
            "seconds",
            "",
            x_range=self._time_range,
            y_range=(0, 1.05 * max_change),
            bands=self._build_bands() if is_shaded else (),
            size=(PLOT_WIDTH, 260),
        )

    def render_worst_frames(self) -> Tensor:
        label = f"@{self.name}" if self.name else "Worst"
        tiles = [
            add_caption(x.image, f"{label} at {self._format_caption(x)}") for x in self.worst_frames
        ]
        margin = (WORST_FRAME_COUNT - len(tiles)) * PREVIEW_WIDTH // 2
        return F.pad(torch.cat(tiles, dim=1), (0, 0, margin, margin), value=1.0)

    @property
    def _time_range(self) -> tuple[float, float]:
        return self.samples[0].seconds, self.samples[-1].last_frame_seconds

    def _build_series(self, *names: str) -> list[Series]:
        times = [sample.seconds for sample in self.samples]
        worst_indices = [times.index(frame.metrics.seconds) for frame in self.worst_frames]
        return [
            Series(
                f"{LABELS[name]} {score}",
                times,
                [math.nan if x is None else x for x in self.get_values(name)],
                worst_indices if name == self.identity_key else (),
            )
            for name in names
            if (score := self.format_score(name))
        ]

    def _build_bands(self) -> list[Band]:
        return [
            Band(x.verdict.value, x.start_seconds, x.end_seconds, VERDICT_COLORS[x.verdict])
            for x in self.stretches
        ]


def build_reports(
    encoder: IdentityEncoder,
    galleries: Mapping[str, Gallery],
    frames: Iterable[tuple[float, Tensor]],
    sample_rate: float,
    shot_list: ShotList | None = None,
) -> tuple[Report, ...]:
    """Return a report for each character that any sample judges. Only a few frames are buffered.

    A gallery's written anchors help to identify its subject, but no metric compares with them.
    """
    samples = {name: list[FrameMetrics]() for name in galleries}
    selectors = {name: WorstFrameSelector() for name in galleries}
    for sample in score_frames(encoder, galleries, frames, sample_rate, shot_list):
        for name, frame in sample.items():
            samples[name].append(frame.metrics)
            if frame.metrics.is_judged:
                selectors[name].add_frame(FramePreview(frame.metrics, _render_preview(frame)))
    reports = []
    for name, gallery in galleries.items():
        if worst_frames := selectors[name].select_frames():
            identity = Identity(encoder, tuple(gallery.references))
            reports.append(Report(name, identity, tuple(samples[name]), tuple(worst_frames)))
    if not reports:
        raise ValueError("The video has no frames to measure.")
    return tuple(reports)


def _render_preview(frame: ScoredFrame) -> Tensor:
    image = letterbox_image(frame.image, PREVIEW_HEIGHT, PREVIEW_WIDTH)
    if frame.mask is not None:
        image = highlight_masks(image, letterbox_image(frame.mask, PREVIEW_HEIGHT, PREVIEW_WIDTH))
    return image.clamp(0, 1)


def format_row(label: str, text: str) -> str:
    return f"{label:20} {text}"


def _format_verdict(verdict: Verdict, score: float | None) -> str:
    return verdict.value if score is None else f"{verdict} ({score:.2f})"


def _round_metric(value: float | None) -> float | None:
    # Adding zero turns -0.0 into 0.0.
    return None if value is None else round(value, 4) + 0.0
