"""A video's report for a cast: one `Report` for each character, from one pass over the frames."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ..identity.encoder import IdentityEncoder
from ..identity.matching import Gallery
from ..identity.verdict import compute_mean
from .metrics import DEFAULT_SAMPLE_RATE
from .report import Report, build_reports
from .shot_list import ShotList
from .worst_frames import VERDICTS_WORST_FIRST


@dataclass(frozen=True)
class CastReport:
    """`reports` are in the cast's order. A single identity is a cast of one, with an empty name."""

    reports: tuple[Report, ...]

    @classmethod
    def from_frames(
        cls,
        encoder: IdentityEncoder,
        galleries: Mapping[str, Gallery],
        frames: Iterable[tuple[float, Tensor]],
        sample_rate: float = DEFAULT_SAMPLE_RATE,
        shot_list: ShotList | None = None,
    ) -> Self:
        return cls(build_reports(encoder, galleries, frames, sample_rate, shot_list))

    @property
    def worst(self) -> Report:
        """The report with the worst verdict, and then the lowest identity score."""

        def get_rank(report: Report) -> tuple[int, float]:
            score = compute_mean(report.get_values(report.identity_key))
            verdict_rank = VERDICTS_WORST_FIRST.index(report.verdict.verdict)
            return verdict_rank, -math.inf if score is None else score

        return min(self.reports, key=get_rank)

    def format_summary(self) -> str:
        return "\n\n".join(report.format_summary() for report in self.reports)

    def to_dict(self) -> dict[str, object]:
        """The top-level keys are the worst character's, so that any reader of format 1 ranks it."""
        worst = self.worst
        if not worst.name:
            return worst.to_dict()
        characters = {report.name: report.to_dict() for report in self.reports}
        return {**characters[worst.name], "character": worst.name, "characters": characters}

    def to_json(self) -> str:
        """Put each key on one line, so that the long lists do not hide the scores."""
        lines = (f"  {json.dumps(key)}: {json.dumps(x)}" for key, x in self.to_dict().items())
        return "{\n" + ",\n".join(lines) + "\n}"

    def plot(self) -> Tensor:
        """Stack each character's identity chart, the motion chart, and the worst frames."""
        return torch.cat(
            [
                *(report.plot_identity() for report in self.reports),
                self.reports[0].plot_motion(is_shaded=len(self.reports) == 1),
                *(report.render_worst_frames() for report in self.reports),
            ]
        )
