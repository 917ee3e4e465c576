"""Where, when and how strongly a model reads the memory."""

from dataclasses import dataclass, replace
from statistics import fmean
from typing import Literal, Self, get_args

Capture = Literal["faint", "clean", "noised"]

# Steps above this sigma decide the layout. At full weight, the subject could not leave the frame.
LAYOUT_SIGMA, LAYOUT_WEIGHT = 0.9, 0.5
# A written anchor may be wrong, so it has this fraction of a reference's weight.
WRITTEN_WEIGHT = 2 / 3
# Exponents of sigma. A written anchor has the model's own artifacts, which copying would compound.
REFERENCE_FADE, WRITTEN_FADE = 4, 16
# The own-frame estimate of the window's log-sum-exp is too high, which weakens the memory. This
# factor restores the identity error of the exact read.
ESTIMATE_GAIN = 1.5
# A step does not read anchors of a lower weight.
MIN_WEIGHT = 0.01
INTEGRATION_POINTS = 200
# In one of MODEL_FIELDS, this value selects the default of the model's family.
AUTO = -1.0
MODEL_FIELDS = "first_block", "last_block", "spread", "age"


@dataclass(frozen=True)
class MemorySettings:
    """Block positions are fractions of the model's depth, so that settings suit any model."""

    capture: Capture = "faint"
    # 0 reads every token, on a fused kernel.
    top_k: int = 0
    # Earlier blocks carry the pose: reading there locks the subject to the anchor's pose.
    first_block: float = 0.6
    last_block: float = 1.0
    # The noisiest steps decide whether the subject is in the shot at all.
    highest_sigma: float = 0.965
    lowest_sigma: float = 0.0
    # The token budget, as a fraction of the window's token count.
    token_share: float = 0.035
    cache_gigabytes: float = 3.0
    # Multiplies the strength, so that calibrated settings can include one.
    gain: float = 1.0
    # The fraction of each horizontal RoPE offset that is removed. At 0, the memory acts only near
    # the anchor's own position, and pulls the subject there.
    spread: float = 0.75
    # The memory's temporal RoPE offset in latent frames. At 1 an anchor acts as the previous frame,
    # whose pose is then continued.
    age: float = 3.0
    # Steps below this sigma draw edges, which an anchor in another pose would roughen.
    fade_sigma: float = 0.8

    def __post_init__(self) -> None:
        if self.capture not in (modes := get_args(Capture)):
            raise ValueError(f"capture is {self.capture!r}, but must be one of {', '.join(modes)}.")
        if not self.gain > 0:
            raise ValueError(f"gain is {self.gain:g}, but must be above 0.")
        for name in ("first_block", "last_block", "spread", "fade_sigma"):
            value = getattr(self, name)
            if not (0 <= value <= 1 or (value == AUTO and name in MODEL_FIELDS)):
                raise ValueError(f"{name} is {value:g}, but must be from 0 to 1.")
        if not (self.age >= 0 or self.age == AUTO):
            raise ValueError(f"age is {self.age:g}, but must be 0 or more.")
        if self.top_k < 0:
            raise ValueError(f"top_k is {self.top_k}, but must be positive, or 0 for all tokens.")
        for low, high in (("first_block", "last_block"), ("lowest_sigma", "highest_sigma")):
            values = getattr(self, low), getattr(self, high)
            if AUTO not in values and not 0 <= values[0] < values[1] <= 1:
                raise ValueError(
                    f"{low} is {getattr(self, low):g} and {high} is {getattr(self, high):g}, so "
                    f"the memory would never be read. Keep 0 <= {low} < {high} <= 1."
                )

    def resolve(self, defaults: Self) -> Self:
        """Return these settings with each AUTO taken from `defaults`."""
        names = (name for name in MODEL_FIELDS if getattr(self, name) == AUTO)
        return replace(self, **{name: getattr(defaults, name) for name in names})

    def get_block_range(self, block_count: int) -> range:
        first = min(round(self.first_block * block_count), block_count - 1)
        return range(first, max(round(self.last_block * block_count), first + 1))

    def get_capture_sigma(self, sigma: float) -> float:
        """Return the sigma at which the anchors are captured for a step at `sigma`."""
        return {"faint": 0.5, "clean": 0.0, "noised": sigma}[self.capture]

    def compute_step_weight(self, sigma: float, next_sigma: float, *, is_reference: bool) -> float:
        """Return an anchor's weight in the step from `sigma` to `next_sigma`, or 0 if negligible.

        It is the mean over that interval, so a long step that starts above `highest_sigma` reads.
        It is at least the weight at `sigma`: a long last step is evaluated there, so the fade
        below `sigma` does not apply to it.
        """
        fractions = ((index + 0.5) / INTEGRATION_POINTS for index in range(INTEGRATION_POINTS))
        sigmas = (min(sigma + fraction * (next_sigma - sigma), 1.0) for fraction in fractions)
        weight = fmean(self._get_weight(point, is_reference=is_reference) for point in sigmas)
        weight = max(weight, self._get_weight(min(sigma, 1.0), is_reference=is_reference))
        return ESTIMATE_GAIN * weight if weight >= MIN_WEIGHT else 0.0

    def _get_weight(self, sigma: float, *, is_reference: bool) -> float:
        if not self.lowest_sigma <= sigma <= self.highest_sigma:
            return 0.0
        scale, exponent = (1.0, REFERENCE_FADE) if is_reference else (WRITTEN_WEIGHT, WRITTEN_FADE)
        weight = (sigma / self.fade_sigma) ** exponent if sigma < self.fade_sigma else 1.0
        return scale * (min(weight, LAYOUT_WEIGHT) if sigma > LAYOUT_SIGMA else weight)


AUTO_SETTINGS = MemorySettings(first_block=AUTO, last_block=AUTO, spread=AUTO, age=AUTO)
