"""FreeInit's settings."""

from dataclasses import dataclass, field, replace
from typing import Literal, Self

from .filters import FrequencyFilter

DraftSchedule = Literal["front-loaded", "linear"]
BatchAxis = Literal["auto", "frames", "pictures"]


@dataclass(frozen=True)
class FreeInitSettings:
    """`passes` includes the first. `batch_axis` tells a backend how to read image latents."""

    filter: FrequencyFilter = field(default_factory=FrequencyFilter)
    passes: int = 3
    coarse_to_fine: bool = True
    drafts: DraftSchedule = "front-loaded"
    # The fraction of the steps that each front-loaded draft takes.
    draft_steps: float = 0.25
    # The highest flow sigma at which a later pass starts.
    max_start_sigma: float = 0.97
    preserve_variance: bool = True
    limit_contrast: bool = True
    # The result is re-noised in every band, and the filter acts on the noise alone.
    whole_signal: bool = True
    batch_axis: BatchAxis = "auto"

    def with_published_renoising(self) -> Self:
        """Return a copy that re-noises as the paper does."""
        return replace(self, preserve_variance=False, limit_contrast=False, whole_signal=False)

    def __post_init__(self) -> None:
        if self.passes < 1:
            raise ValueError(f"passes is {self.passes}, but must be at least 1.")
        if not 0 < self.draft_steps <= 1:
            raise ValueError(f"draft_steps is {self.draft_steps}, but must be in (0, 1].")
        if not 0 < self.max_start_sigma < 1:
            raise ValueError(f"reentry is {self.max_start_sigma}, but must be in (0, 1).")
