"""The shots of a sampler's plan, as a report needs them: their times, cuts and characters."""

import json
from collections.abc import Collection
from typing import NamedTuple, Self

PLAN_VERSION = 1
# In seconds. A container's duration includes its audio, and interpolation drops the last frames.
DURATION_TOLERANCE = 0.5


class PlannedShot(NamedTuple):
    """`start_seconds` counts from the video's first frame. An empty name is a sampler's `bank`."""

    number: int
    start_seconds: float
    is_cut: bool
    names: frozenset[str]

    def has_character(self, name: str) -> bool:
        return name in self.names or "" in self.names


class ShotList(NamedTuple):
    shots: tuple[PlannedShot, ...]
    duration: float

    @classmethod
    def from_plan(cls, text: str | bytes, source: str = "plan") -> Self:
        """Parse the sampler's `plan` output. `source` names it in errors."""
        try:
            plan = json.loads(text)
            if plan["version"] != PLAN_VERSION:
                raise ValueError(f"its version is {plan['version']!r}, and not {PLAN_VERSION}")
            fps, first_frame = plan["fps"], plan["start_frame"]
            shots = [
                PlannedShot(
                    int(shot["shot"]),
                    (shot["start_frame"] - first_frame) / fps,
                    bool(shot["cut"]),
                    frozenset(map(str, shot["characters"])),
                )
                for shot in plan["shots"]
            ]
            return cls(tuple(shots), (plan["end_frame"] - first_frame) / fps)
        except (ValueError, KeyError, TypeError, ZeroDivisionError) as error:
            cause = f"it has no {error} key" if isinstance(error, KeyError) else error
            raise ValueError(f"{source} is not a sampler's plan output: {cause}.") from error

    def find_shot(self, seconds: float) -> PlannedShot | None:
        """Return the shot at that time, or None in footage that precedes the first."""
        return next((x for x in reversed(self.shots) if x.start_seconds <= seconds), None)

    def check_inputs(self, names: Collection[str], duration: float | None) -> None:
        """Raise ValueError for another cast's `names`, or another video's known `duration`."""
        if duration and abs(duration - self.duration) > DURATION_TOLERANCE:
            raise ValueError(
                f"The video lasts {duration:.2f} s, but the plan's lasts {self.duration:.2f} s. "
                "Use the sampler's whole video, untrimmed and at its own frame rate."
            )
        if any(shot.has_character(name) for shot in self.shots for name in names):
            return
        planned = sorted({f"@{name}" for shot in self.shots for name in shot.names})
        if not planned:
            raise ValueError("No shot of the plan has a character. Report without the plan.")
        reported = ", ".join(f"@{name}" if name else "an unnamed character" for name in names)
        raise ValueError(
            f"The plan's shots have {', '.join(planned)}, but the report has {reported}. "
            "Give it the cast that the sampler had."
        )
